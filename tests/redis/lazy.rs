//! Starting while Redis, or a part of it, is down.

use testbed::{Redis, eventually};
use tower_once::store::{RedisStore, Store, StoreErrorKind};

use crate::groups::{new_claim, patient};
use crate::kit::{Handler, keyed};
use crate::support::{once, once_served};

async fn is_refused_for(cause: &str, store: &RedisStore) {
    eventually(&format!("the refusal says {cause}"), || async {
        let error = store.insert(new_claim()).await.unwrap_err();
        assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
        error.to_string().contains(cause).then_some(())
    })
    .await;
}

async fn refuses_until_it_restarts(store: RedisStore, server: &mut Redis) {
    let handler = Handler::default();
    let app = handler.behind(once(store.clone()));
    is_refused_for("cannot connect", &store).await;
    assert_eq!(keyed().send(&app).await, "503 store-unavailable");
    server.restart().await;
    assert_eq!(once_served(keyed(), &app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[test]
fn a_bad_url_or_setting_is_an_error_at_once() {
    assert!(RedisStore::connect_lazy("nowhere").unwrap_err().to_string().contains("not valid"));
    let builder = RedisStore::builder().response_timeout(std::time::Duration::ZERO);
    let error = builder.connect_lazy("redis://127.0.0.1:1").unwrap_err();
    assert!(error.to_string().contains("response_timeout"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_server_is_refused_until_it_is_up() {
    let mut redis = Redis::start().await;
    redis.kill();
    refuses_until_it_restarts(RedisStore::connect_lazy(redis.url()).unwrap(), &mut redis).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_comes_up_must_pass_the_checks() {
    let mut redis = Redis::start_from("user default on nopass ~* +@all -evalsha\n", &[]).await;
    redis.kill();
    let store = patient(0).connect_lazy(redis.url()).unwrap();
    redis.restart().await;
    is_refused_for("allow +evalsha", &store).await;
    redis.run(&["ACL", "SETUSER", "default", "+evalsha"]).await;
    crate::groups::serves_from(&store, &redis).await;
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_primary_is_refused_until_a_sentinel_is_up() {
    let primary = Redis::start().await;
    let mut sentinel = testbed::Sentinel::watcher(primary.port(), 2, "").await;
    sentinel.kill();
    let store = patient(0).connect_sentinel_lazy([sentinel.url()], testbed::Sentinel::NAME);
    refuses_until_it_restarts(store.unwrap(), &mut sentinel).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_is_refused_until_it_is_up() {
    let mut node = testbed::Cluster::node().await;
    testbed::Cluster::assign_all(&node).await;
    node.kill();
    let store = patient(0).connect_cluster_lazy([node.url()]).unwrap();
    refuses_until_it_restarts(store, &mut node).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_connects_while_one_primary_is_down() {
    use crate::groups::serves_from;

    let cluster = testbed::Cluster::start().await;
    for node in cluster.nodes() {
        node.run(&["CONFIG", "SET", "cluster-require-full-coverage", "no"]).await;
    }
    cluster.replica(1).run(&["CONFIG", "SET", "cluster-replica-no-failover", "yes"]).await;
    let connect = || RedisStore::builder().connect_cluster([cluster.primary(0).url()]);
    cluster.primary(1).freeze();
    let store = connect().await.unwrap();
    serves_from(&store, cluster.primary(2)).await;
    cluster.primary(1).thaw();
    serves_from(&store, cluster.primary(1)).await;

    let _closed = cluster.primary(1).try_run(&["SHUTDOWN", "NOSAVE"]).await;
    let store = connect().await.unwrap();
    serves_from(&store, cluster.primary(2)).await;
    cluster.replica(1).run(&["CLUSTER", "FAILOVER", "TAKEOVER"]).await;
    serves_from(&store, cluster.replica(1)).await;

    cluster.primary(2).run(&["ACL", "SETUSER", "default", "-eval"]).await;
    let error = patient(0).connect_cluster([cluster.primary(0).url()]).await.unwrap_err();
    assert!(error.to_string().contains("allow +eval"), "{error}");
}
