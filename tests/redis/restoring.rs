//! Redis forgets, the instances write their records back, and nothing runs twice.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use futures_util::future::join_all;
use testbed::{Proxy, Redis, eventually};
use tokio::time::{Instant, sleep};
use tower_once::store::RedisStore;
use tower_once::{
    AnyFailure, Attempt, Identity, Jobs, LockLayer, OnceLayer, RecordId, RecordState, Resolution,
};

use crate::groups::{RECOVERY, patient};
use crate::kit::{Handler, SECOND, Submit, form, keyed, order, users};
use crate::support::{PATIENT, connect, holds_keys, once, once_served, own_connection};

const DUPLICATE: &str = "409 duplicate";
const IN_DOUBT: &str = "500 in-doubt";

fn numbered(number: usize) -> Submit {
    order().key(number.to_string())
}

fn id_of(number: usize, layer: &OnceLayer) -> RecordId {
    layer.record_id(&["ann"], &http::Method::POST, "/orders", &number.to_string()).unwrap()
}

async fn submit_all(numbers: std::ops::Range<usize>, app: &Router) {
    for number in numbers {
        assert_eq!(once_served(numbered(number), app).await.status, 201);
    }
}

/// Retries each submit on an instance that did not run it, and gives how many were only a status.
async fn duplicates(numbers: std::ops::Range<usize>, app: &Router) -> usize {
    let replies = join_all(numbers.map(|number| once_served(numbered(number), app))).await;
    replies.iter().filter(|reply| **reply == DUPLICATE).count()
}

/// Waits until the store has noticed the loss, and then until its hold is over.
async fn is_restored(layer: &OnceLayer) {
    eventually("new submits are held", || async { layer.check().await.err() }).await;
    eventually("new submits are taken", || async { layer.check().await.ok() }).await;
}

fn instance(handler: &Handler, store: RedisStore) -> (OnceLayer, Router) {
    let layer = once(store).build().unwrap();
    (layer.clone(), handler.router().layer(layer))
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_an_empty_restart_or_a_restart_from_an_old_snapshot() {
    for saved in [0, 20] {
        let (mut redis, handler) = (Redis::start().await, Handler::default());
        let (_, first) = instance(&handler, connect(redis.url()).await);
        let (_, second) = instance(&handler, own_connection(redis.url()).await);
        submit_all(0..saved, &first).await;
        redis.run(&["SAVE"]).await;
        submit_all(saved..50, &first).await;
        submit_all(50..100, &second).await;

        redis.restart().await;
        let back = Instant::now();
        let (ours, theirs) = tokio::join!(duplicates(0..50, &second), duplicates(50..100, &first));
        assert_eq!((ours + theirs, handler.runs()), (100 - saved, 100));
        let other_payload = numbered(99).body("text/plain", "coffee");
        assert_eq!(other_payload.send(&first).await, "422 key-reused");
        assert_eq!(once_served(keyed(), &first).await, "201 run 101");
        assert!(back.elapsed() < RECOVERY, "it took {:?}", back.elapsed());
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_a_flush_and_records_keep_their_expiry() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let first = handler.behind(once(connect(redis.url()).await).retention(100 * SECOND));
    let (layer, second) = instance(&handler, connect(redis.url()).await);
    submit_all(0..50, &first).await;
    sleep(2 * SECOND).await;
    redis.run(&["FLUSHALL"]).await;
    // The instance that ran a submit does not need to have noticed.
    assert_eq!(once_served(numbered(0), &first).await, DUPLICATE);
    is_restored(&layer).await;
    assert_eq!((duplicates(0..50, &second).await, handler.runs()), (50, 50));
    let id = id_of(7, &layer);
    let left: u64 = redis.run(&["TTL", &format!("once:{id}")]).await.parse().unwrap();
    assert!((30..97).contains(&left), "{left} s are left");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_a_second_flush_that_follows_the_restore_at_once() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let (_, first) = instance(&handler, connect(redis.url()).await);
    let (layer, second) = instance(&handler, connect(redis.url()).await);
    submit_all(0..5, &first).await;
    redis.run(&["FLUSHALL"]).await;
    holds_keys(&redis, 5).await;
    redis.run(&["FLUSHALL"]).await;
    is_restored(&layer).await;
    assert_eq!((duplicates(0..5, &second).await, handler.runs()), (5, 5));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn only_what_fits_in_the_journal_is_restored() {
    for (journal_bytes, restored) in [(0, 0..1), (20_000, 40..150)] {
        let (mut redis, handler) = (Redis::start().await, Handler::default());
        let store = patient(0).journal_bytes(journal_bytes).connect(redis.url()).await.unwrap();
        let (_, app) = instance(&handler, store);
        submit_all(0..300, &app).await;
        redis.restart().await;
        once_served(keyed(), &app).await;
        assert!(restored.contains(&(redis.records().await - 1)), "{}", redis.records().await);
        assert_eq!(numbered(299).send(&app).await == DUPLICATE, journal_bytes > 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_run_and_a_lock_keep_their_claims_and_what_was_freed_stays_free() {
    let (mut redis, handler) = (Redis::start().await, Handler::default());
    let mut instances = Vec::new();
    for _ in 0..2 {
        let store = connect(redis.url()).await;
        let lock = LockLayer::builder(store.clone(), users()).store_timeout(PATIENT);
        let layer = once(store).lease(6 * SECOND).build().unwrap();
        let locked = handler.router().layer(lock.lease(6 * SECOND).build().unwrap());
        instances.push((handler.router().layer(layer.clone()), locked, layer));
    }
    let [(app, locked, _), (other_app, other_locked, other)] = &instances[..] else { panic!() };
    assert_eq!(numbered(0).doing("failed").send(app).await, "201 run 1");
    assert_eq!(order().user("bob").send(locked).await, "201 run 2");
    let running = keyed().doing("hold").spawn(app);
    handler.has_started(3).await;
    let holder = order().doing("hold").spawn(locked);
    handler.has_started(4).await;

    redis.restart().await;
    is_restored(other).await;
    assert_eq!(redis.records().await, 2);
    assert_eq!(keyed().send(other_app).await, "409 in-flight");
    assert_eq!(order().send(other_locked).await, "409 busy");
    assert!(!handler.attempt(3).is_lease_lost() && !handler.attempt(4).is_lease_lost());
    handler.release();
    assert_eq!(running.await.unwrap(), "201 run 3");
    assert_eq!(holder.await.unwrap(), "201 run 4");
    assert_eq!(keyed().send(other_app).await, "201 run 3 again");
    assert_eq!(numbered(0).send(other_app).await, "201 run 5");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_spent_token_does_not_come_back_with_a_snapshot() {
    let (mut redis, handler) = (Redis::start().await, Handler::default());
    let forms =
        async || once(connect(redis.url()).await).identity(Identity::Token).build().unwrap();
    let (first, second) = (forms().await, forms().await);
    let token = first.issue_token(&order().head()).await.unwrap();
    redis.run(&["SAVE"]).await;
    assert_eq!(form(&token, "tea").send(&handler.router().layer(first.clone())).await, "201 run 1");
    redis.restart().await;
    assert_eq!(once_served(form(&token, "tea"), &handler.router().layer(second)).await, DUPLICATE);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_doubt_comes_back_unless_it_was_settled_and_an_erased_response_never_does() {
    let args = ["--appendonly", "yes", "--appendfsync", "always"];
    let (mut redis, handler) = (Redis::start_with(&args).await, Handler::default());
    let app = handler.behind(once(connect(redis.url()).await).grace(SECOND / 100));
    let operator = patient(0).journal_bytes(0).connect(redis.url()).await.unwrap();
    let (operator, other) = instance(&handler, operator);
    let id = |number: usize| id_of(number, &operator);
    for number in 0..3 {
        numbered(number).doing("unknown").send(&app).await;
    }
    assert_eq!(numbered(3).send(&app).await, "201 run 4");
    sleep(SECOND / 10).await;
    operator.erase(&id(3)).await.unwrap();
    operator.resolve(&id(1), Resolution::NoEffect).await.unwrap();
    let done = http::Response::new("by hand".into());
    operator.resolve(&id(2), Resolution::Done(done)).await.unwrap();
    let states = async || {
        let state = |number| {
            let (id, operator) = (id(number), &operator);
            async move { operator.inspect(&id).await.unwrap().state }
        };
        join_all((0..4).map(state)).await
    };
    use RecordState::{Absent, Done, Free, InDoubt};

    redis.restart().await;
    once_served(keyed(), &app).await;
    assert_eq!(states().await, [InDoubt, Free, Done, Done]);

    // By now the instance has seen what became of its doubts.
    sleep(13 * SECOND).await;
    redis.run(&["FLUSHALL"]).await;
    holds_keys(&redis, 4).await;
    assert_eq!(states().await, [InDoubt, Absent, Done, Done]);
    assert_eq!(numbered(0).send(&other).await, IN_DOUBT);
    assert_eq!(duplicates(2..4, &other).await, 2);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_restored_doubt_with_steps_is_never_resumed_until_an_operator_frees_it() {
    let mut redis = Redis::start().await;
    let jobs = Jobs::builder(connect(redis.url()).await).store_timeout(PATIENT).resumable();
    let jobs = jobs.grace(SECOND / 10).build().unwrap();
    let charges = Arc::new(AtomicUsize::new(0));
    let pay = |is_cut_off: bool| {
        let charges = Arc::clone(&charges);
        jobs.try_run("payments", "m1", async move |attempt: Attempt| -> Result<(), AnyFailure> {
            let charge = async move |_| {
                charges.fetch_add(1, SeqCst);
                if is_cut_off { Err(io::Error::other("cut off")) } else { Ok(()) }
            };
            Ok(attempt.steps().step("charge").repeatable().run(charge).await?)
        })
    };
    pay(true).await.unwrap_err();
    redis.restart().await;
    holds_keys(&redis, 1).await;
    eventually("new jobs are taken", || async { jobs.check().await.ok() }).await;
    pay(false).await.unwrap_err();
    assert_eq!(charges.load(SeqCst), 1);

    jobs.resolve(&jobs.record_id("payments", "m1"), Resolution::NoEffect).await.unwrap();
    pay(false).await.unwrap();
    assert_eq!(charges.load(SeqCst), 2);
}

#[cfg(feature = "encryption")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn encrypted_records_are_restored_encrypted() {
    let (mut redis, handler) = (Redis::start().await, Handler::default());
    let app = async || {
        let keyring = tower_once::Keyring::new([7; 32]);
        handler.behind(once(connect(redis.url()).await).encrypt(keyring))
    };
    let (first, second) = (app().await, app().await);
    submit_all(0..10, &first).await;
    order().key("secret-key").doing("unknown").send(&first).await;
    redis.restart().await;
    assert_eq!(duplicates(0..10, &second).await, 10);
    assert_eq!(once_served(order().key("secret-key"), &second).await, IN_DOUBT);
    for key in redis.run(&["KEYS", "once:*"]).await.lines() {
        assert!(!redis.run(&["GET", key]).await.contains("/orders"));
    }
}

/// Makes the replica follow its primary through a proxy, which can then keep it behind.
async fn lagging(replica: &Redis, primary: &Redis) -> Proxy {
    let way = Proxy::start(primary.port()).await;
    replica.run(&["REPLICAOF", "127.0.0.1", &way.port().to_string()]).await;
    replica.caught_up_with(primary).await;
    way
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_a_host_name_moves_to_a_replica_that_was_behind() {
    let (mut old, new, handler) = (Redis::start().await, Redis::start().await, Handler::default());
    let (way, name) = (lagging(&new, &old).await, Proxy::start(old.port()).await);
    let (_, first) = instance(&handler, connect(name.url()).await);
    let (_, second) = instance(&handler, connect(name.url()).await);
    submit_all(0..20, &first).await;
    new.caught_up_with(&old).await;
    way.hold();
    submit_all(20..50, &first).await;
    new.run(&["REPLICAOF", "NO", "ONE"]).await;
    name.point_to(new.port());
    old.kill();
    assert_eq!((duplicates(0..50, &second).await, handler.runs()), (30, 50));
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_sentinel_promotes_a_replica_that_was_behind() {
    let (mut group, handler) = (testbed::Sentinel::start_with(1, 1).await, Handler::default());
    let connect = || RedisStore::builder().connect_sentinel(group.urls(), testbed::Sentinel::NAME);
    let (_, first) = instance(&handler, connect().await.unwrap());
    let (_, second) = instance(&handler, connect().await.unwrap());
    submit_all(0..20, &first).await;
    group.servers()[1].caught_up_with(group.primary()).await;
    group.primary().cut_off_replicas().await;
    submit_all(20..50, &first).await;
    group.crash().await;
    assert_eq!((duplicates(0..50, &second).await, handler.runs()), (30, 50));
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_a_cluster_promotes_a_replica_that_was_behind() {
    let (mut cluster, handler) = (testbed::Cluster::start().await, Handler::default());
    let connect = || RedisStore::builder().connect_cluster(cluster.urls());
    let (_, first) = instance(&handler, connect().await.unwrap());
    let (_, second) = instance(&handler, connect().await.unwrap());
    cluster.primary(1).cut_off_replicas().await;
    submit_all(0..60, &first).await;
    let lost = cluster.primary(1).records().await;
    assert!(lost > 0 && cluster.replica(1).records().await == 0);
    cluster.crash(1).await;
    assert_eq!((duplicates(0..60, &second).await, handler.runs()), (lost, 60));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_quorums_holder_keeps_its_lock_while_every_server_restarts_empty() {
    let mut servers = [Redis::start().await, Redis::start().await, Redis::start().await];
    let (urls, handler) = (servers.each_ref().map(Redis::url), Handler::default());
    let instance = async || {
        let quorum = patient(0).connect_quorum(&urls).await.unwrap();
        // No renewal comes in time to put the lock back.
        let lock = LockLayer::builder(quorum, users()).store_timeout(PATIENT).lease(600 * SECOND);
        handler.router().layer(lock.build().unwrap())
    };
    let (app, rival) = (instance().await, instance().await);
    let holder = order().doing("hold").spawn(&app);
    handler.has_started(1).await;
    holds_keys(&servers[2], 1).await;
    let key = servers[2].run(&["RANDOMKEY"]).await;
    let lock = servers[2].run(&["GET", &key]).await;
    for server in &mut servers {
        server.restart().await;
        assert_ne!(order().send(&rival).await.status, 201);
        let is_back = || async { (server.run(&["GET", &key]).await == lock).then_some(()) };
        eventually("the holder has put its lock back", is_back).await;
    }
    assert_eq!(order().send(&instance().await).await, "409 busy");
    assert!(!handler.attempt(1).is_lease_lost());
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    assert_eq!(once_served(order(), &instance().await).await, "201 run 2");
}
