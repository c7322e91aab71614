//! A replica that takes writes is never taken for the primary.

use testbed::{Redis, eventually};
use tokio::time::sleep;
use tower_once::LockLayer;
use tower_once::store::{RedisQuorum, RedisStore, Store, StoreErrorKind};

use crate::groups::{RECORDS, allow, holds, new_claim, patient, serves_from, with_login};
use crate::host::{Host, Treatment};
use crate::kit::{Handler, SECOND, order, users};
use crate::support::{PATIENT, connect, manager, own_connection};

async fn demote(server: &Redis, primary: &Redis) {
    server.run(&["CONFIG", "SET", "replica-read-only", "no"]).await;
    server.run(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]).await;
}

async fn is_refused_as_a_replica(store: &RedisStore, server: &Redis) {
    let claim = new_claim();
    let error = store.insert(claim.clone()).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
    assert!(error.to_string().contains("is a replica"), "{store:?}: {error}");
    assert!(!holds(server, &claim).await);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_writable_replica_is_refused_at_connect() {
    let primary = Redis::start().await;
    let replica = primary.replica().await;
    demote(&replica, &primary).await;
    allow(&replica, "once", "x", RECORDS).await;
    let without_hello = Host::start(replica.port(), |words| match words[0].as_str() {
        "HELLO" => Treatment::Refuse("ERR unknown command 'HELLO'"),
        _ => Treatment::Pass,
    })
    .await;
    let resp3 = format!("{}?protocol=resp3", replica.url());
    for url in [with_login(&replica.url(), "once:x"), resp3, without_hello.url()] {
        let own = RedisStore::from_connection(manager(&url).await).await;
        for error in [patient(0).connect(&url).await.unwrap_err(), own.unwrap_err()] {
            assert!(error.to_string().contains("is a replica"), "{url}: {error}");
        }
    }
    allow(&replica, "once", "x", &format!("{RECORDS} -info")).await;
    let without_info =
        patient(0).skip_eviction_check().connect(with_login(&replica.url(), "once:x"));
    assert!(without_info.await.unwrap_err().to_string().contains("is a replica"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_demoted_server_is_refused_within_five_seconds_and_used_again_once_promoted() {
    let (server, successor) = (Redis::start().await, Redis::start().await);
    allow(&server, "once", "x", RECORDS).await;
    let url = with_login(&server.url(), "once:x");
    #[allow(unused_mut, reason = "a feature adds to it")]
    let mut stores = vec![connect(&url).await, own_connection(&url).await];
    // This Sentinel needs a second vote, so it goes on naming the server.
    #[cfg(feature = "redis-sentinel")]
    let sentinel = testbed::Sentinel::watcher(server.port(), 2, "").await;
    #[cfg(feature = "redis-sentinel")]
    stores.push(
        patient(0).connect_sentinel([sentinel.url()], testbed::Sentinel::NAME).await.unwrap(),
    );

    demote(&server, &successor).await;
    // A connection that is kept busy must be asked as well.
    let traffic = async {
        loop {
            let _ = stores[0].insert(new_claim()).await;
            sleep(SECOND / 20).await;
        }
    };
    let _ = tokio::time::timeout(5 * SECOND, traffic).await;
    for store in &stores {
        is_refused_as_a_replica(store, &server).await;
    }
    server.run(&["REPLICAOF", "NO", "ONE"]).await;
    for store in &stores {
        serves_from(store, &server).await;
    }
}

#[test]
#[ignore = "needs redis-server"]
fn a_demotion_that_an_idle_runtime_slept_through_is_noticed_by_the_first_call() {
    let runtime = crate::runtimes::runtime();
    let (server, successor) =
        runtime.block_on(async { (Redis::start().await, Redis::start().await) });
    let store = runtime.block_on(connect(server.url()));
    crate::runtimes::runtime().block_on(demote(&server, &successor));
    std::thread::sleep(5 * SECOND);
    let claim = new_claim();
    let error = runtime.block_on(store.insert(claim.clone())).unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
    assert!(!runtime.block_on(holds(&server, &claim)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writable_replicas_have_no_vote_in_a_quorum() {
    let servers = [Redis::start().await, Redis::start().await, Redis::start().await];
    let (urls, handler) = (servers.each_ref().map(Redis::url), Handler::default());
    let quorum = patient(0).connect_quorum(&urls).await.unwrap();
    let lock = LockLayer::builder(quorum, users())
        .store_timeout(PATIENT)
        .lease(3 * SECOND)
        .build()
        .unwrap();
    let app = handler.router().layer(lock);
    demote(&servers[1], &servers[0]).await;
    demote(&servers[2], &servers[0]).await;
    sleep(5 * SECOND).await;
    assert_eq!(order().send(&app).await, "503 store-unavailable");
    let error = RedisQuorum::connect(&urls).await.unwrap_err();
    assert!(error.to_string().contains("is a replica"), "{error}");
    servers[1].run(&["REPLICAOF", "NO", "ONE"]).await;
    eventually("it serves", || async { (order().send(&app).await == "201 run 1").then_some(()) })
        .await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_clusters_writable_replica_sends_writes_on_to_its_primary() {
    let mut cluster = testbed::Cluster::start().await;
    for node in cluster.nodes() {
        node.run(&["CONFIG", "SET", "replica-read-only", "no"]).await;
    }
    let store = patient(0).connect_cluster(cluster.urls()).await.unwrap();
    cluster.fail_over(0).await;
    let other = patient(0).connect_cluster(cluster.urls()).await.unwrap();
    for _ in 0..30 {
        let claim = eventually("the hold on the new primary is over", || async {
            let claim = new_claim();
            store.insert(claim.clone()).await.ok().map(|_| claim)
        })
        .await;
        crate::groups::remembers(&other, &claim).await;
    }
}
