//! A primary that Sentinels name, called directly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use testbed::{Proxy, Redis, Sentinel, eventually, free_port};
use tokio::time::sleep;
use tower_once::store::{RedisStore, Store, StoreErrorKind, conformance};

use crate::groups::{
    RECORDS, allow, holds, new_claim, patient, recovers, remembers, serves_from, with_login,
};
use crate::host::{Host, Treatment};

const NAME: &str = Sentinel::NAME;

async fn connect(urls: impl IntoIterator<Item = String>) -> RedisStore {
    RedisStore::builder().connect_sentinel(urls, NAME).await.unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn passes_the_conformance_suite_with_the_least_permissions() {
    let mut group = Sentinel::start_with(1, 1).await;
    allow(&group.sentinels()[0], "watch", "one", "+sentinel +ping").await;
    let sentinels = [with_login(&group.urls()[0], "watch:one")];
    for (acks, rules) in [(0, RECORDS.to_owned()), (1, format!("{RECORDS} +wait"))] {
        allow(group.primary(), "once", "two", &format!("{rules} +select")).await;
        let primary = format!("redis://once:two@{NAME}/{}", acks + 1);
        conformance::run(patient(acks).connect_sentinel(&sentinels, primary).await.unwrap()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn follows_a_planned_failover_while_the_old_primary_takes_writes() {
    let mut group = Sentinel::start_with(1, 1).await;
    for server in group.servers() {
        allow(server, "once", "two", RECORDS).await;
    }
    allow(&group.sentinels()[0], "watch", "one", "+sentinel +ping").await;
    let sentinels = [with_login(&group.urls()[0], "watch:one") + "?protocol=resp3"];
    let primary = format!("redis://once:two@{NAME}");
    let store = RedisStore::builder().connect_sentinel(sentinels, primary).await.unwrap();
    let (before, _) = serves_from(&store, group.primary()).await;
    group.servers()[1].caught_up_with(group.primary()).await;

    group.promote().await;
    recovers("Sentinel, planned", &store, group.primary()).await;
    assert_eq!(group.servers()[0].run(&["SET", "still", "writable"]).await, "OK");
    remembers(&store, &before).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keeps_confirmed_claims_through_one_failover_after_another() {
    let mut group = Sentinel::start().await;
    let plain = connect(group.urls()).await;
    let store = patient(1).connect_sentinel(group.urls(), NAME).await.unwrap();
    for is_planned in [false, true, false] {
        let (claim, _) = serves_from(&store, group.primary()).await;
        if is_planned {
            group.fail_over().await;
        } else {
            group.crash().await;
            recovers("Sentinel, killed", &plain, group.primary()).await;
            group.heal().await;
        }
        remembers(&store, &claim).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn confirms_claims_again_as_soon_as_another_replica_has_moved() {
    let mut group = Sentinel::start_with(2, 1).await;
    let builder = RedisStore::builder().replica_acks(1);
    let store = builder.connect_sentinel(group.urls(), NAME).await.unwrap();
    group.crash().await;
    recovers("Sentinel, killed, 1 of 2 replicas confirms", &store, group.primary()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_live_sentinel_is_enough_to_connect_and_to_follow() {
    let mut group = Sentinel::start().await;
    let earlier = connect(group.urls()).await;
    group.sentinels()[0].kill();
    group.sentinels()[1].freeze();
    let later = connect(group.urls()).await;
    group.promote().await;
    recovers("Sentinel, planned, one Sentinel left", &earlier, group.primary()).await;
    recovers("Sentinel, planned, one Sentinel left", &later, group.primary()).await;

    group.sentinels()[2].kill();
    sleep(Duration::from_millis(500)).await;
    serves_from(&later, group.primary()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_out_of_date_sentinel_is_not_trusted_even_when_it_is_quickest_or_alone() {
    let (old, new) = (Redis::start().await, Redis::start().await);
    let stale = Sentinel::watcher(old.port(), 2, &format!("sentinel config-epoch {NAME} 1")).await;
    let mut fresh =
        Sentinel::watcher(new.port(), 2, &format!("sentinel config-epoch {NAME} 2")).await;
    let slow = Proxy::start(fresh.port()).await;
    slow.hold();
    let urls = [stale.url(), slow.url(), stale.url()];
    let (store, ()) = tokio::join!(patient(0).connect_sentinel(urls, NAME), async {
        sleep(Duration::from_millis(300)).await;
        slow.release();
    });
    let store = store.unwrap();
    for round in 0..10 {
        let claim = new_claim();
        store.insert(claim.clone()).await.unwrap();
        assert!(holds(&new, &claim).await, "round {round}");
        fresh.kill();
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(old.records().await, 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_address_that_now_leads_to_an_out_of_date_sentinel_is_not_trusted() {
    let (old, new) = (Redis::start().await, Redis::start().await);
    let stale = Sentinel::watcher(old.port(), 2, &format!("sentinel config-epoch {NAME} 1")).await;
    let fresh = Sentinel::watcher(new.port(), 2, &format!("sentinel config-epoch {NAME} 2")).await;
    let answers = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&answers);
    let stale = Host::start(stale.port(), move |words| {
        counted.fetch_add((words[0] == "SENTINEL").into(), SeqCst);
        Treatment::Pass
    })
    .await;
    let address = Proxy::start(fresh.port()).await;
    let store = patient(0).connect_sentinel([address.url()], NAME).await.unwrap();
    address.point_to(stale.port());
    address.cut();
    eventually("it has answered", || async { (answers.load(SeqCst) > 3).then_some(()) }).await;
    let claim = new_claim();
    store.insert(claim.clone()).await.unwrap();
    assert!(holds(&new, &claim).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_failover_that_is_stuck_keeps_calls_from_the_primary_only_briefly() {
    let mut group = Sentinel::start_with(1, 1).await;
    // Sentinel then gives its order in words that the replica does not know.
    let sentinel = &group.sentinels()[0];
    sentinel.run(&["SENTINEL", "SET", NAME, "rename-command", "SLAVEOF", "NOTHING"]).await;
    sentinel.run(&["SENTINEL", "SET", NAME, "rename-command", "REPLICAOF", "NOTHING"]).await;
    sentinel.run(&["SENTINEL", "SET", NAME, "failover-timeout", "600000"]).await;
    let store = patient(0).connect_sentinel([sentinel.url()], NAME).await.unwrap();
    let order = || async { sentinel.try_run(&["SENTINEL", "FAILOVER", NAME]).await.ok() };
    eventually("the failover starts", order).await;

    let (claim, error) = eventually("a call is refused", || async {
        let claim = new_claim();
        store.insert(claim.clone()).await.err().map(|error| (claim, error))
    })
    .await;
    assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
    serves_from(&store, group.primary()).await;
    assert!(!holds(group.primary(), &claim).await);
    let record = group.sentinels()[0].run(&["SENTINEL", "MASTER", NAME]).await;
    assert!(record.contains("failover_in_progress"), "{record}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_kind_of_server_gets_its_own_login_and_a_mistake_is_named() {
    let primary = Redis::start().await;
    let sentinel = Sentinel::watcher(primary.port(), 2, "").await;
    allow(&primary, "once", "s3cret-two", &format!("{RECORDS} +select")).await;
    allow(&sentinel, "watch", "s3cret-one", "+sentinel +ping").await;
    allow(&sentinel, "idle", "s3cret-one", "+ping").await;
    let login = |login| vec![with_login(&sentinel.url(), login)];
    let (watch, named) = (login("watch:s3cret-one"), format!("redis://once:s3cret-two@{NAME}/3"));

    let store = patient(0).connect_sentinel(&watch, &named).await.unwrap();
    store.insert(new_claim()).await.unwrap();
    assert!(primary.info("db3").await.starts_with("keys=2,"));
    assert!(!format!("{store:?}").contains("s3cret"));

    for (sentinels, name, cause) in [
        (vec![], NAME, "no Sentinel was given"),
        (vec![format!("redis://127.0.0.1:{}", free_port())], NAME, "cannot connect"),
        (vec![primary.url()], NAME, "does not name the primary"),
        (login("once:s3cret-two"), &named, "rejected the user"),
        (login("idle:s3cret-one"), &named, "does not name the primary"),
        (watch.clone(), &format!("redis://watch:s3cret-one@{NAME}"), "rejected the user"),
        (watch.clone(), "other", "No such master"),
        (watch.clone(), &primary.url(), "its name as the host"),
    ] {
        let error = patient(0).connect_sentinel(sentinels, name).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{cause}: {error}");
        assert!(!format!("{error:?}").contains("s3cret"), "{error:?}");
    }
}

#[cfg(feature = "redis-tls")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn sentinels_and_data_servers_each_speak_tls_or_not() {
    let authority = testbed::Authority::generate();
    let primary = testbed::TlsRedis::start(&authority, "127.0.0.1", &[]).await;
    let tls_port = primary.url.rsplit_once(':').unwrap().1.parse().unwrap();
    let mut certificates = String::new();
    for file in ["tls-ca-cert-file", "tls-cert-file", "tls-key-file"] {
        certificates += &primary.redis.run(&["CONFIG", "GET", file]).await.replace('\n', " ");
        certificates += "\n";
    }
    let (chain, key) = authority.issue("client");
    let builder = patient(0).tls_ca(authority.pem()).tls_identity(chain, key);

    for (port, scheme, replication) in
        [(tls_port, "rediss", "yes"), (primary.redis.port(), "redis", "no")]
    {
        let own_port = free_port();
        let config = format!("{certificates}tls-port {own_port}\ntls-replication {replication}");
        let sentinel = Sentinel::watcher(port, 2, &config).await;
        let connect = |url| builder.clone().connect_sentinel([url], format!("{scheme}://{NAME}"));
        let store = connect(format!("rediss://127.0.0.1:{own_port}")).await.unwrap();
        serves_from(&store, &primary.redis).await;
        match connect(sentinel.url()).await {
            Ok(store) if scheme == "rediss" => drop(serves_from(&store, &primary.redis).await),
            Err(error) if scheme == "redis" => assert!(error.to_string().contains("need a rediss")),
            other => panic!("{scheme}: {other:?}"),
        }
    }
}
