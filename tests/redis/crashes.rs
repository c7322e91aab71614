//! An instance that gets `kill -9` in the middle of a run.

use std::process::Command;
use std::{env, thread};

use axum::Router;
use testbed::{Process, Redis, eventually};
use tokio::time::{Instant, sleep};
use tower_once::LockLayer;

use crate::kit::{Handler, SECOND, keyed, users};
use crate::support::{PATIENT, SLACK, connect, once, once_served};

const LEASE: std::time::Duration = std::time::Duration::from_secs(2);
/// Tells a copy of the test that it is the instance to be killed, and where Redis is.
const DOOMED: &str = "DOOMED_INSTANCE_REDIS_URL";

/// Starts a second process that runs this test, and waits until its handler has outlived a lease.
///
/// In that process it serves one request, which never ends, and does not return.
async fn doomed_instance(app: impl AsyncFn(&Handler, String) -> Router) -> (Redis, Process) {
    if let Ok(url) = env::var(DOOMED) {
        let handler = Handler::default();
        keyed().doing("hang").spawn(&app(&handler, url.clone()).await);
        handler.has_started(1).await;
        sleep(LEASE).await;
        let mut redis = redis::Client::open(url).unwrap().get_connection().unwrap();
        redis::cmd("INCR").arg("runs").exec(&mut redis).unwrap();
        sleep(3 * PATIENT).await;
        panic!("nobody killed this instance");
    }
    let redis = Redis::start().await;
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--include-ignored", "--exact", thread::current().name().unwrap()]);
    let instance =
        Process::start(command.env(DOOMED, redis.url()).stdout(std::process::Stdio::null()));
    let is_running = || async { (redis.run(&["GET", "runs"]).await == "1").then_some(()) };
    eventually("its handler runs", is_running).await;
    (redis, instance)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_lock_is_free_one_lease_after_its_holder_is_killed() {
    let build = async |handler: &Handler, url| {
        let lock = LockLayer::builder(connect(url).await, users()).store_timeout(PATIENT);
        handler.router().layer(lock.lease(LEASE).cooldown(600 * SECOND).build().unwrap())
    };
    let (redis, mut instance) = doomed_instance(build).await;
    let app = build(&Handler::default(), redis.url()).await;
    assert_eq!(keyed().send(&app).await, "409 busy");

    instance.kill();
    let killed = Instant::now();
    assert_eq!(once_served(keyed(), &app).await, "201 run 1");
    assert!(killed.elapsed() < LEASE + SLACK, "it took {:?}", killed.elapsed());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_keyed_run_is_in_doubt_after_a_kill_and_does_not_run_again() {
    let build =
        async |handler: &Handler, url| handler.behind(once(connect(url).await).lease(LEASE));
    let (redis, mut instance) = doomed_instance(build).await;
    let handler = Handler::default();
    let app = build(&handler, redis.url()).await;
    assert_eq!(keyed().send(&app).await, "409 in-flight");

    instance.kill();
    assert_eq!(once_served(keyed(), &app).await, "500 in-doubt");
    sleep(LEASE).await;
    assert_eq!(keyed().send(&app).await, "500 in-doubt");
    assert_eq!(handler.runs(), 0);
}
