//! What the tests that call a store directly share.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use testbed::{Redis, eventually};
use tower_once::RecordId;
use tower_once::store::{RedisStore, RedisStoreBuilder, Store, StoreErrorKind, Write, Written};

/// How soon after a promotion or a restart the store must take new submits again.
pub const RECOVERY: Duration = Duration::from_secs(5);
/// The ACL rules that one server needs, as `docs/redis.md` gives them.
pub const RECORDS: &str =
    "~once:* +set +get +getex +del +pttl +eval +evalsha +info +scan +getrange";

/// Has timeouts that a loaded machine does not reach.
pub fn patient(replica_acks: u16) -> RedisStoreBuilder {
    let timeout = Duration::from_secs(20);
    let builder = RedisStore::builder().replica_acks(replica_acks);
    builder.response_timeout(timeout).replica_timeout(timeout)
}

/// A claim on a record that no other call has named.
pub fn new_claim() -> Write {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    let mut id = [7; 32];
    id[..4].copy_from_slice(&NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes());
    Write::claim(RecordId::from_bytes(id), "first".into(), Duration::from_mins(10))
}

pub fn key_of(write: &Write) -> String {
    format!("once:{}", hex::encode(write.id.as_bytes()))
}

pub async fn holds(server: &Redis, write: &Write) -> bool {
    server.try_run(&["EXISTS", &key_of(write)]).await.is_ok_and(|count| count == "1")
}

/// Waits until a new claim of the store lands on this server. Gives the claim and the time taken.
pub async fn serves_from(store: &RedisStore, server: &Redis) -> (Write, Duration) {
    let start = Instant::now();
    let claim = eventually("a claim lands on the server", || async {
        let claim = new_claim();
        store.insert(claim.clone()).await.ok()?;
        holds(server, &claim).await.then_some(claim)
    });
    (claim.await, start.elapsed())
}

/// Checks the time to serve again, and prints it for `docs/redis-failover.md`.
pub async fn recovers(event: &str, store: &RedisStore, promoted: &Redis) {
    let (_, took) = serves_from(store, promoted).await;
    println!("{event}: serving {} ms after the promotion", took.as_millis());
    assert!(took < RECOVERY, "{event}: took {took:?}");
}

/// Waits until a new claim is refused with these words.
pub async fn is_refused_for(cause: &str, store: &RedisStore) {
    eventually(&format!("the refusal says {cause}"), || async {
        let error = store.insert(new_claim()).await.err()?;
        (error.kind() == StoreErrorKind::Refused && error.to_string().contains(cause)).then_some(())
    })
    .await;
}

pub async fn remembers(store: &RedisStore, claim: &Write) {
    let second = Write::claim(claim.id, "second".into(), claim.ttl);
    let insert = || async { store.insert(second.clone()).await.ok() };
    assert_eq!(eventually("the store serves", insert).await, Written::Found(claim.value.clone()));
}

/// Gives a user these rules and no others.
pub async fn allow(server: &Redis, user: &str, password: &str, rules: &str) {
    let command = format!("ACL SETUSER {user} reset on >{password} {rules}");
    server.run(&command.split(' ').collect::<Vec<_>>()).await;
}

pub fn with_login(url: &str, login: &str) -> String {
    url.replacen("://", &format!("://{login}@"), 1)
}

pub async fn let_evict(server: &Redis) {
    server.run(&["CONFIG", "SET", "maxmemory", "1gb"]).await;
    server.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]).await;
}
