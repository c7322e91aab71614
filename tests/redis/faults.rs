//! One server that forgets, stalls, fills up or steps down, and a network that breaks.

use std::time::Duration;

use axum::Router;
use futures_util::future::join_all;
use testbed::{Proxy, Redis, eventually};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};
use tower_once::store::RedisStore;
use tower_once::{Identity, LockLayer, OnceLayer};

use crate::groups::RECOVERY;
use crate::kit::{Handler, SECOND, count, form, keyed, order, users};
use crate::support::{PATIENT, SLACK, connect, holds_keys, once, once_served};

const UNAVAILABLE: &str = "503 store-unavailable";
const LEASE: Duration = Duration::from_millis(600);

/// A layer with the default deadlines of a second, and a lease that a test can outwait.
async fn hasty(url: String, handler: &Handler) -> (OnceLayer, Router) {
    let store = RedisStore::connect(url).await.unwrap();
    let layer = OnceLayer::builder(store, users()).lease(LEASE).build().unwrap();
    (layer.clone(), handler.router().layer(layer))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn forgotten_scripts_are_loaded_again() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let app = handler.behind(once(connect(redis.url()).await));
    redis.run(&["SCRIPT", "FLUSH"]).await;
    let first = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    redis.run(&["SCRIPT", "FLUSH"]).await;
    assert_eq!(keyed().send(&app).await, "409 in-flight");
    handler.release();
    assert_eq!(first.await.unwrap(), "201 run 1");
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_run_is_settled_across_a_cut_or_silent_connection() {
    for (fault, limit) in
        [(Proxy::cut as fn(&Proxy), 2 * SECOND), (Proxy::silence, 2 * SECOND + SLACK)]
    {
        let (redis, handler) = (Redis::start().await, Handler::default());
        let proxy = Proxy::start(redis.port()).await;
        let (layer, app) = hasty(proxy.url(), &handler).await;
        let first = keyed().doing("hold").spawn(&app);
        handler.has_started(1).await;

        fault(&proxy);
        let broken = Instant::now();
        handler.release();
        assert_eq!(first.await.unwrap(), "201 run 1");
        assert_eq!(once_served(order().key("next"), &app).await, "201 run 2");
        assert!(broken.elapsed() < limit, "it took {:?}", broken.elapsed());
        layer.drain().await;
        assert_eq!(keyed().send(&app).await, "201 run 1 again");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn replays_within_two_seconds_of_a_restart_and_takes_new_submits_within_five() {
    let mut redis = Redis::start_with(&["--appendonly", "yes", "--appendfsync", "always"]).await;
    let handler = Handler::default();
    let app = handler.behind(once(connect(redis.url()).await));
    assert_eq!(keyed().send(&app).await, "201 run 1");
    redis.kill();
    // Long enough for a pause that doubles to have passed the limit.
    sleep(4 * SECOND).await;
    assert_eq!(keyed().send(&app).await, UNAVAILABLE);

    redis.restart().await;
    let back = Instant::now();
    assert_eq!(once_served(keyed(), &app).await, "201 run 1 again");
    assert!(back.elapsed() < 2 * SECOND, "it took {:?}", back.elapsed());
    assert_eq!(once_served(order().key("next"), &app).await, "201 run 2");
    assert!(back.elapsed() < RECOVERY, "it took {:?}", back.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_run_under_way_is_recorded_on_a_server_that_restarted_empty() {
    let (mut redis, handler) = (Redis::start().await, Handler::default());
    let layer = once(connect(redis.url()).await).build().unwrap();
    let app = handler.router().layer(layer.clone());
    let first = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    redis.restart().await;
    handler.release();
    assert_eq!(first.await.unwrap(), "201 run 1");
    layer.drain().await;
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_whose_reply_is_lost_is_refused_and_never_in_doubt() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let proxy = Proxy::start(redis.port()).await;
    let (layer, app) = hasty(proxy.url(), &handler).await;
    proxy.drop_replies();
    assert_eq!(keyed().send(&app).await, UNAVAILABLE);
    holds_keys(&redis, 1).await;
    layer.drain().await;
    sleep(LEASE).await;
    assert_eq!(handler.runs(), 0);
    assert_eq!(once_served(keyed(), &app).await, "201 run 1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_that_lands_late_is_never_in_doubt() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let proxy = Proxy::start(redis.port()).await;
    let (layer, app) = hasty(proxy.url(), &handler).await;
    proxy.hold();
    assert_eq!(keyed().send(&app).await, UNAVAILABLE);
    eventually("it has hung up", || async { (proxy.connections() > 1).then_some(()) }).await;
    proxy.release();
    layer.drain().await;
    sleep(LEASE).await;
    assert_eq!(once_served(keyed(), &app).await, "201 run 1");
}

/// Sends 200 requests at once, each with a key of its own, and expects them refused in time.
async fn wave_is_refused(app: &Router, wave: usize) {
    let started = Instant::now();
    let send = |number| async move { order().key(format!("{wave}-{number}")).send(app).await };
    assert_eq!(count(&join_all((0..200).map(send)).await, UNAVAILABLE), 200);
    assert!(started.elapsed() < SECOND + SLACK, "it took {:?}", started.elapsed());
}

fn tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_dead_server_is_refused_in_time_and_nothing_piles_up() {
    let (mut redis, handler) = (Redis::start().await, Handler::default());
    let (layer, app) = hasty(redis.url(), &handler).await;
    redis.kill();
    // Time to notice, since a claim that meets the end of the connection has to be withdrawn.
    sleep(SECOND / 5).await;
    let before = tasks();
    for wave in 0..5 {
        wave_is_refused(&app, wave).await;
    }
    assert!(tasks() <= before, "{} tasks, from {before}", tasks());
    timeout(SECOND, layer.drain()).await.unwrap();
    assert_eq!(handler.runs(), 0);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_frozen_server_is_refused_in_time_and_nothing_piles_up() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let (layer, app) = hasty(redis.url(), &handler).await;
    redis.freeze();
    wave_is_refused(&app, 0).await;
    // By now the connection is given up, and only the claims that it carried are being withdrawn.
    sleep(SECOND + SLACK).await;
    let before = tasks();
    for wave in 1..5 {
        wave_is_refused(&app, wave).await;
    }
    assert!(tasks() <= before, "{} tasks, from {before}", tasks());

    redis.thaw();
    timeout(PATIENT, layer.drain()).await.unwrap();
    assert_eq!(handler.runs(), 0);
    for number in 0..200 {
        assert_eq!(once_served(order().key(format!("0-{number}")), &app).await.status, 201);
    }
    assert_eq!(handler.runs(), 200);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_full_server_refuses_new_work_settles_the_old_and_replays() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let store = connect(redis.url()).await;
    let app = handler.behind(once(store.clone()).lease(3 * SECOND));
    let tokens = once(store.clone()).identity(Identity::Token).build().unwrap();
    let lock = LockLayer::builder(store, users()).store_timeout(PATIENT).build().unwrap();
    let (forms, locked) = (handler.router().layer(tokens.clone()), handler.router().layer(lock));
    let token = tokens.issue_token(&order().head()).await.unwrap();
    assert_eq!(keyed().send(&app).await, "201 run 1");
    let running = order().key("running").doing("hold").spawn(&app);
    handler.has_started(2).await;
    let holder = order().doing("hold").spawn(&locked);
    handler.has_started(3).await;

    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(order().key("new").send(&app).await, UNAVAILABLE);
    assert_eq!(order().user("bob").send(&locked).await, UNAVAILABLE);
    assert_eq!(form(&token, "tea").send(&forms).await, UNAVAILABLE);
    tokens.issue_token(&order().head()).await.unwrap_err();
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    sleep(3 * SECOND).await;
    assert_eq!(order().key("running").send(&app).await, "409 in-flight");
    handler.release();
    assert_eq!(running.await.unwrap(), "201 run 2");
    assert_eq!(holder.await.unwrap(), "201 run 3");
    let latecomer = handler.behind(once(connect(redis.url()).await));
    assert_eq!(order().key("running").send(&latecomer).await, "201 run 2 again");

    redis.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
    assert_eq!(order().key("new").send(&app).await, "201 run 4");
    assert_eq!(order().send(&locked).await, "201 run 5");
    assert_eq!(form(&token, "tea").send(&forms).await, "201 run 6");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_demoted_server_is_left_for_the_one_that_its_name_leads_to() {
    let (old, handler) = (Redis::start().await, Handler::default());
    let (new, name) = (old.replica().await, Proxy::start(old.port()).await);
    let layer = once(connect(name.url()).await).build().unwrap();
    let app = handler.router().layer(layer.clone());
    let first = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    new.caught_up_with(&old).await;

    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    old.run(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]).await;
    assert_eq!(order().key("next").send(&app).await, UNAVAILABLE);
    handler.release();
    assert_eq!(first.await.unwrap(), "201 run 1");
    assert_eq!(keyed().send(&app).await, UNAVAILABLE);

    name.point_to(new.port());
    layer.drain().await;
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    assert_eq!(once_served(order().key("next"), &app).await, "201 run 2");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_short_of_its_replicas_is_refused_and_its_key_stays_usable() {
    let (primary, handler) = (Redis::start().await, Handler::default());
    let replicas = [primary.replica().await, primary.replica().await];
    let builder = RedisStore::builder().response_timeout(PATIENT).replica_acks(2);
    let store = builder.replica_timeout(SECOND).connect(primary.url()).await.unwrap();
    let layer = once(store).lease(LEASE).build().unwrap();
    let app = handler.router().layer(layer.clone());
    assert_eq!(once_served(order().key("early"), &app).await, "201 run 1");

    replicas[0].freeze();
    // The second claim replaces the withdrawn first, and must wait for the replicas as well.
    for _ in 0..2 {
        assert_eq!(keyed().send(&app).await, UNAVAILABLE);
        layer.drain().await;
    }
    assert_eq!(order().key("early").send(&app).await, "201 run 1 again");
    sleep(LEASE).await;

    replicas[0].thaw();
    assert_eq!(once_served(keyed(), &app).await, "201 run 2");
    assert_eq!(keyed().send(&app).await, "201 run 2 again");
}
