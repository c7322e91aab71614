//! A store that outlives the runtime on which it was first used, or finds that one idle.

use testbed::Redis;
use tokio::runtime::{Builder, Runtime};
use tower_once::LockLayer;
use tower_once::store::{RedisStore, Store, Written};

use crate::groups::{new_claim, patient, remembers};
use crate::kit::{Handler, order, users};
use crate::support::PATIENT;

/// It runs only while it is blocked on.
pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// The first call on each runtime must succeed, with no retry.
fn works_on_other_runtimes(first: Runtime, store: &RedisStore) {
    let claim_anew = || async {
        let claim = new_claim();
        let written = tokio::time::timeout(PATIENT, store.insert(claim.clone())).await;
        assert_eq!(written.unwrap().unwrap(), Written::Applied);
        claim
    };
    let (claim, second) = (first.block_on(claim_anew()), runtime());
    second.block_on(claim_anew());
    first.block_on(claim_anew());
    drop((first, second));
    let third = runtime();
    third.block_on(claim_anew());
    third.block_on(remembers(store, &claim));
}

#[test]
#[ignore = "needs redis-server"]
fn one_server_is_reached_from_any_runtime_and_an_ended_one_leaves_no_connection() {
    let redis = runtime().block_on(Redis::start());
    let _replica = runtime().block_on(redis.replica());
    let first = runtime();
    let store = first.block_on(patient(1).connect(redis.url())).unwrap();
    works_on_other_runtimes(first, &store);
    let lazy = patient(0).connect_lazy(redis.url()).unwrap();
    works_on_other_runtimes(runtime(), &lazy);
    let is_alone = || async { (redis.info("connected_clients").await == "1").then_some(()) };
    runtime().block_on(testbed::eventually("the stores have no connection", is_alone));
}

#[test]
#[ignore = "needs redis-server"]
fn a_runtime_with_no_timers_gets_an_error() {
    let redis = runtime().block_on(Redis::start());
    let bare = Builder::new_current_thread().build().unwrap();
    let error = bare.block_on(RedisStore::connect(redis.url())).unwrap_err();
    assert!(error.to_string().contains("no timers"), "{error}");
}

#[test]
#[ignore = "needs redis-server"]
fn a_quorum_is_reached_from_any_runtime() {
    let servers = [(); 3].map(|()| runtime().block_on(Redis::start()));
    let (first, handler) = (runtime(), Handler::default());
    let quorum = first.block_on(patient(0).connect_quorum(servers.iter().map(Redis::url))).unwrap();
    let run = |user: &str| {
        let lock = LockLayer::builder(quorum.clone(), users()).store_timeout(PATIENT);
        runtime().block_on(async {
            order().user(user).send(&handler.router().layer(lock.build().unwrap())).await
        })
    };
    assert_eq!(run("ann"), "201 run 1");
    drop(first);
    assert_eq!(run("bob"), "201 run 2");
}

#[cfg(feature = "redis-sentinel")]
#[test]
#[ignore = "needs redis-server"]
fn a_sentinels_primary_is_reached_from_any_runtime() {
    let first = runtime();
    let group = first.block_on(testbed::Sentinel::start_with(0, 1));
    let store = first.block_on(patient(0).connect_sentinel(group.urls(), testbed::Sentinel::NAME));
    works_on_other_runtimes(first, &store.unwrap());
}

#[cfg(feature = "redis-cluster")]
#[test]
#[ignore = "needs redis-server"]
fn a_cluster_is_reached_from_any_runtime() {
    let first = runtime();
    let node = first.block_on(testbed::Cluster::node());
    first.block_on(testbed::Cluster::assign_all(&node));
    let store = first.block_on(patient(0).connect_cluster([node.url()]));
    works_on_other_runtimes(first, &store.unwrap());
}
