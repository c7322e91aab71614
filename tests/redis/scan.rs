//! Listing the records that are not settled.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use testbed::{Proxy, Redis, eventually};
use tower_once::RecordId;
use tower_once::store::{Page, RedisStore, Scan, Store, StoreErrorKind, Write, Written};

use crate::groups::patient;
use crate::support::{calls, connect, own_connection};

const HOUR: Duration = Duration::from_secs(3600);
const PENDING: u8 = 0;
const DONE: u8 = 1;
const FREE: u8 = 2;

fn id(number: u32) -> RecordId {
    let mut id = [0xab; 32];
    id[..4].copy_from_slice(&number.to_be_bytes());
    RecordId::from_bytes(id)
}

fn value(state: u8, length: usize) -> Bytes {
    let mut value = vec![1; length];
    value[18] = state;
    value.into()
}

async fn fill(store: &RedisStore, numbers: Range<u32>, value: Bytes) -> BTreeSet<RecordId> {
    let insert = |number| store.insert(Write::new(id(number), value.clone(), HOUR));
    for written in join_all(numbers.clone().map(insert)).await {
        assert_eq!(written.unwrap(), Written::Applied);
    }
    numbers.map(id).collect()
}

/// Fills the store with several pages of settled records, and gives the others among them.
pub async fn haystack(store: &RedisStore) -> BTreeSet<RecordId> {
    fill(store, 0..4000, value(DONE, 60)).await;
    fill(store, 4000..4500, value(FREE, 19)).await;
    let mut wanted = fill(store, 5000..5200, value(PENDING, 60)).await;
    wanted.extend(fill(store, 6000..6002, "unreadable".into()).await);
    wanted
}

async fn page(store: &RedisStore, cursor: Option<Bytes>) -> Page {
    let ask = || async { store.scan(Scan::new(cursor.clone())).await.ok() };
    eventually("the store gives a page", ask).await
}

/// Lists every record, with `event` after the page of this number.
pub async fn listed_across(
    store: &RedisStore,
    pages: usize,
    event: impl Future<Output = ()>,
) -> BTreeSet<RecordId> {
    let (mut found, mut cursor, mut event) = (BTreeSet::new(), None, Some(event));
    for number in 1..1000 {
        let page = page(store, cursor).await;
        found.extend(page.records.iter().map(|(id, _)| *id));
        cursor = page.next;
        if cursor.is_none() {
            assert!(event.is_none(), "the scan ended before the event");
            return found;
        }
        if let Some(event) = event.take_if(|_| number == pages) {
            event.await;
        }
    }
    panic!("the scan does not end");
}

pub async fn listed(store: &RedisStore) -> BTreeSet<RecordId> {
    listed_across(store, 1, async {}).await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn lists_only_unsettled_records_and_reads_no_other_whole() {
    let redis = Redis::start().await;
    let store = connect(redis.url()).await;
    let wanted = haystack(&store).await;
    let upper = format!("once:{}", id(7000).to_string().to_uppercase());
    for key in ["other", "once:short", &upper, &format!("twice:{}", id(7001))] {
        redis.run(&["SET", key, "x"]).await;
    }
    redis.run(&["LPUSH", &format!("once:{}", id(7002)), "x"]).await;

    for store in [store, own_connection(redis.url()).await] {
        redis.run(&["CONFIG", "RESETSTAT"]).await;
        assert_eq!(listed(&store).await, wanted);
        assert_eq!(calls(&redis, "pttl").await, wanted.len());
        // The script looks at every head, and the store only at those that it lets through.
        assert_eq!(calls(&redis, "getrange").await, 4703 + wanted.len() + 1);
        assert!(calls(&redis, "scan").await >= 4);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_page_is_bounded_in_bytes_and_holds_whole_values() {
    let redis = Redis::start().await;
    let store = connect(redis.url()).await;
    let large = value(PENDING, 400_000);
    let mut wanted = fill(&store, 0..10, large.clone()).await;
    let mut cursor = None;
    loop {
        let page = store.scan(Scan::new(cursor)).await.unwrap();
        assert!(page.records.len() <= 3, "{page:?}");
        for (id, entry) in page.records {
            assert!(wanted.remove(&id) && entry.value == large);
            assert!(entry.ttl > HOUR / 2 && entry.ttl <= HOUR);
        }
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
    }
    assert_eq!(wanted, BTreeSet::new());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_scan_survives_a_failover_behind_one_name_with_or_without_info() {
    for rules in ["+@all", "-info"] {
        let old = Redis::start().await;
        let (new, name) = (old.replica().await, Proxy::start(old.port()).await);
        let store = patient(0).skip_eviction_check().connect(name.url()).await.unwrap();
        let wanted = haystack(&store).await;
        new.caught_up_with(&old).await;
        new.run(&["REPLICAOF", "NO", "ONE"]).await;
        for server in [&old, &new] {
            server.run(&["ACL", "SETUSER", "default", rules]).await;
        }
        let failover = async {
            name.point_to(new.port());
            name.cut();
        };
        assert_eq!(listed_across(&store, 2, failover).await, wanted, "{rules}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_missing_permission_or_a_foreign_cursor_is_named() {
    let redis = Redis::start().await;
    let (store, own) = (connect(redis.url()).await, own_connection(redis.url()).await);
    fill(&store, 0..3, value(DONE, 60)).await;
    let error = store.scan(Scan::new(Some("page two".into()))).await.unwrap_err();
    assert!(error.to_string().contains("cursor"), "{error}");
    for (store, command) in [(&store, "scan"), (&store, "getrange"), (&own, "info")] {
        redis.run(&["ACL", "SETUSER", "default", "+@all", &format!("-{command}")]).await;
        let error = store.scan(Scan::default()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Unsupported, "{error}");
        assert!(error.to_string().contains(&format!("+{command}")), "{error}");
    }
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_scan_survives_a_sentinel_failover() {
    let mut group = testbed::Sentinel::start_with(1, 1).await;
    let store = patient(0).connect_sentinel(group.urls(), testbed::Sentinel::NAME);
    let store = store.await.unwrap();
    let wanted = haystack(&store).await;
    group.servers()[1].caught_up_with(group.primary()).await;
    assert_eq!(listed_across(&store, 2, group.crash()).await, wanted);
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_scan_covers_every_primary_through_a_migration_and_a_failover() {
    let mut cluster = testbed::Cluster::start().await;
    let store = patient(0).connect_cluster(cluster.urls()).await.unwrap();
    let wanted = haystack(&store).await;
    let client = redis::cluster::ClusterClient::new(cluster.urls()).unwrap();
    let own = RedisStore::from_connection(client.get_async_connection().await.unwrap()).await;
    assert_eq!(listed(&own.unwrap()).await, wanted);

    // Records move from the last primary to the first, which the scan has left by then.
    let migration = async {
        let migration = cluster.migrate(16_000..16_384, 2, 0).await;
        assert!(migration.move_keys().await > 0);
        assert_eq!(listed(&store).await, wanted);
        migration.finish().await;
    };
    assert_eq!(listed_across(&store, 3, migration).await, wanted);
    assert_eq!(listed_across(&store, 1, cluster.fail_over(0)).await, wanted);
}
