//! One server in good health: connecting to it, and what a request costs.

use redis::aio::ConnectionManager;
use redis::{AsyncConnectionConfig, Client};
use testbed::{Redis, free_port};
use tower_once::store::{RedisQuorum, RedisStore, conformance};
use tower_once::{Identity, LockLayer};

use crate::kit::{Handler, form, keyed, order, users};
use crate::support::{PATIENT, connect, everything_about, once, once_served};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn passes_the_conformance_suite() {
    let redis = Redis::start().await;
    conformance::run(connect(redis.url()).await).await;
}

/// The command that claims. Redis before 7.0 lacks `SET NX GET`, and takes a script instead.
async fn claim_command(redis: &Redis) -> &'static str {
    if redis.info("redis_version").await.starts_with(['5', '6']) { "EVALSHA" } else { "SET" }
}

/// The command that settles. Redis before 8.4 lacks `SET IFEQ`, and takes a script instead.
async fn settle_command(redis: &Redis) -> &'static str {
    if redis.try_run(&["SET", "k", "v", "IFEQ", "w"]).await.is_ok() { "SET" } else { "EVALSHA" }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_first_request_costs_two_commands_and_a_replay_one() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let app = handler.behind(once(connect(redis.url()).await));
    let (claim, settle) = (claim_command(&redis).await, settle_command(&redis).await);
    let mut monitor = redis.monitor().await;
    for (run, submit) in [(1, keyed()), (2, order())] {
        assert_eq!(submit.send(&app).await.summary(), format!("201 run {run}"));
        assert_eq!(monitor.commands().await, [claim, settle]);
        submit.send(&app).await;
        assert_eq!(monitor.commands().await, [claim]);
    }
    assert_eq!(handler.runs(), 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_uncontended_lock_costs_two_commands() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let lock = LockLayer::builder(connect(redis.url()).await, users()).store_timeout(PATIENT);
    let (claim, settle) = (claim_command(&redis).await, settle_command(&redis).await);
    let mut monitor = redis.monitor().await;
    let (waiting, cooling) = (lock.clone().wait(PATIENT), lock.clone().cooldown(PATIENT));
    for (lock, release) in [(lock, "EVALSHA"), (waiting, "EVALSHA"), (cooling, settle)] {
        assert_eq!(order().send(&handler.router().layer(lock.build().unwrap())).await.status, 201);
        assert_eq!(monitor.commands().await, [claim, release]);
    }
    assert_eq!(handler.runs(), 3);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn issuing_a_token_costs_one_command() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let layer = once(connect(redis.url()).await).identity(Identity::Token).build().unwrap();
    let (claim, mut monitor) = (claim_command(&redis).await, redis.monitor().await);
    let token = layer.issue_token(&order().head()).await.unwrap();
    assert_eq!(monitor.commands().await, [claim]);
    assert_eq!(form(&token, "tea").send(&handler.router().layer(layer)).await, "201 run 1");
}

async fn runs_once(store: RedisStore) {
    let app = Handler::default().behind(once(store));
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_url_names_the_user_the_password_and_the_database() {
    let redis = Redis::start().await;
    redis.run(&["ACL", "SETUSER", "shop", "on", ">p@ss/w#rd", "~*", "+@all"]).await;
    let url = format!("redis://shop:p%40ss%2Fw%23rd@127.0.0.1:{}/5", redis.port());
    let store = connect(url).await;
    runs_once(store.clone()).await;
    assert!(redis.run(&["CLIENT", "LIST"]).await.contains("user=shop"));
    assert!(redis.info("db5").await.starts_with("keys=2,expires=2,"), "a record and a canary");
    assert_eq!(redis.info("db0").await, "");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_on_a_multiplexed_connection_in_either_protocol() {
    for protocol in ["resp2", "resp3"] {
        let redis = Redis::start().await;
        let client = Client::open(format!("{}?protocol={protocol}", redis.url())).unwrap();
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(PATIENT))
            .set_response_timeout(Some(PATIENT));
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        let store = RedisStore::from_connection(connection.unwrap()).await.unwrap();
        conformance::run(store.clone()).await;
        redis.run(&["SCRIPT", "FLUSH"]).await;
        runs_once(store).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_on_a_connection_manager_across_a_restart() {
    let mut redis = Redis::start().await;
    let config = redis::aio::ConnectionManagerConfig::new().set_response_timeout(Some(PATIENT));
    let manager = ConnectionManager::new_with_config(Client::open(redis.url()).unwrap(), config);
    let store = RedisStore::from_connection(manager.await.unwrap()).await.unwrap();
    conformance::run(store.clone()).await;
    redis.restart().await;
    let app = Handler::default().behind(once(store));
    assert_eq!(once_served(keyed(), &app).await, "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_on_a_cluster_connection() {
    let args = ["--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"];
    let redis = Redis::start_with(&args).await;
    let slots: Vec<_> = (0..16_384).map(|slot| slot.to_string()).collect();
    let words = ["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str));
    redis.run(&words.collect::<Vec<_>>()).await;
    testbed::eventually("the cluster is up", || async {
        redis.run(&["CLUSTER", "INFO"]).await.contains("cluster_state:ok").then_some(())
    })
    .await;
    let client = redis::cluster::ClusterClient::new([redis.url()]).unwrap();
    let connection = client.get_async_connection().await.unwrap();
    let store = RedisStore::from_connection(connection).await.unwrap();
    conformance::run(store.clone()).await;
    redis.run(&["SCRIPT", "FLUSH"]).await;
    runs_once(store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn errors_and_debug_never_show_the_password() {
    let (redis, closed) = (Redis::start().await, free_port());
    redis.run(&["ACL", "SETUSER", "shop", "on", ">sesame", "~*", "+@all"]).await;
    redis.run(&["ACL", "SETUSER", "idle", "on", ">sesame"]).await;
    let old = Redis::start_from("rename-command AUTH \"\"\nrename-command HELLO \"\"\n", &[]).await;
    let (port, old_port, folder) = (redis.port(), old.port(), redis.dir().display());
    for url in [
        format!("redis://shop:sesame@127.0.0.1:{closed}"),
        format!("redis://shop:sesame2@127.0.0.1:{port}"),
        format!("redis://shop:sesame2@127.0.0.1:{port}?protocol=resp3"),
        format!("redis://:sesame@127.0.0.1:{port}"),
        format!("redis://idle:sesame@127.0.0.1:{port}"),
        format!("redis://shop:sesame@127.0.0.1:{port}/99"),
        format!("redis://shop:sesame@127.0.0.1:{port}/first"),
        format!("redis://shop:sesame@127.0.0.1:{port}?protocol=9"),
        // A server that does not know a command quotes its arguments.
        format!("redis://shop:sesame@127.0.0.1:{old_port}"),
        format!("redis://shop:sesame@127.0.0.1:{old_port}?protocol=resp3"),
        format!("redis://shop:sesame/sesame@127.0.0.1:{port}"),
        format!("redis://shop:sesame#sesame@127.0.0.1:{port}"),
        format!("redis://shop:sesame%ff@127.0.0.1:{port}"),
        format!("rediss://shop:sesame@127.0.0.1:{closed}"),
        format!("http://shop:sesame@127.0.0.1:{port}"),
        format!("shop:sesame@127.0.0.1:{port}"),
        format!("unix://{folder}/none.sock?user=shop&pass=sesame"),
    ] {
        let shown = everything_about(&RedisStore::connect(&url).await.unwrap_err());
        assert!(!shown.contains("sesame"), "{url} shows as {shown}");
    }

    let url = |port| format!("redis://shop:sesame@127.0.0.1:{port}");
    let store = connect(url(port)).await;
    assert_eq!(format!("{store:?}"), format!("RedisStore(127.0.0.1:{port})"));
    let quorum = RedisQuorum::connect([url(port), url(closed), url(old_port)]).await;
    assert!(!everything_about(&quorum.unwrap_err()).contains("sesame"));
    let open = Redis::start().await;
    let quorum = RedisQuorum::connect([url(port), url(closed), open.url()]).await.unwrap();
    assert!(!format!("{quorum:?}").contains("sesame"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_missing_permission_or_a_replica_fails_at_connect() {
    let redis = Redis::start().await;
    // Another instance has loaded the scripts.
    connect(redis.url()).await;
    for command in ["set", "get", "getex", "del", "pttl", "eval", "evalsha", "wait"] {
        let denied = format!("-{command}");
        redis.run(&["ACL", "SETUSER", "shop", "reset", "on", ">x", "~*", "+@all", &denied]).await;
        let url = format!("redis://shop:x@127.0.0.1:{}", redis.port());
        let error = RedisStore::builder().replica_acks(1).connect(url).await.expect_err(command);
        assert!(error.to_string().contains("lacks a permission"), "{command}: {error}");
    }
    let replica = redis.replica().await;
    let error = RedisStore::connect(replica.url()).await.unwrap_err();
    assert!(error.to_string().contains("is a replica"), "{error}");
}
