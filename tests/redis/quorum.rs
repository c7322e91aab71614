//! Locks on a majority of independent servers.

use std::time::Duration;

use axum::Router;
use futures_util::future::join_all;
use testbed::{Proxy, Redis, eventually};
use tokio::time::{Instant, sleep};
use tower_once::store::{RedisQuorum, RedisStore};
use tower_once::{LockBuilder, LockLayer};

use crate::kit::{Handler, SECOND, count, order, users};
use crate::overlap::counting_overlaps;
use crate::support::{PATIENT, SLACK, holds_keys, once_served};

async fn servers<const N: usize>() -> [Redis; N] {
    join_all([(); N].map(|()| Redis::start())).await.try_into().unwrap()
}

/// A lease that the servers of a test can outlive.
const LEASE: Duration = Duration::from_secs(5);

/// Servers that are older than [`LEASE`], so that a majority of them is enough.
async fn established<const N: usize>() -> [Redis; N] {
    let servers = servers().await;
    join_all(servers.iter().map(|server| server.is_older_than(LEASE))).await;
    servers
}

fn urls(servers: &[Redis]) -> Vec<String> {
    servers.iter().map(Redis::url).collect()
}

/// An instance with connections of its own. Its lease outlasts the test, so a vote that is left
/// behind shows.
async fn lock(urls: &[String]) -> LockBuilder {
    let quorum = RedisStore::builder().response_timeout(PATIENT).connect_quorum(urls).await;
    LockLayer::builder(quorum.unwrap(), users()).store_timeout(PATIENT).lease(600 * SECOND)
}

fn locked(handler: &Handler, lock: LockBuilder) -> Router {
    handler.router().layer(lock.build().unwrap())
}

/// Three instances, whose handlers say how many others they found inside.
struct Race {
    apps: Vec<Router>,
    runs: Handler,
}

impl Race {
    async fn on(urls: &[String], lease: Duration) -> Self {
        let (runs, mut apps) = (Handler::default(), Vec::new());
        let handler = counting_overlaps(&runs);
        for _ in 0..3 {
            apps.push(
                handler
                    .clone()
                    .layer(lock(urls).await.lease(lease).wait(60 * SECOND).build().unwrap()),
            );
        }
        Self { apps, runs }
    }

    async fn run(&self) {
        let before = self.runs.runs();
        let replies = order().copies(60, &self.apps).join_all().await;
        assert_eq!((count(&replies, "200 beside 0"), self.runs.runs() - before), (60, 60));
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn racing_holders_never_overlap_and_leave_nothing_behind() {
    let servers = servers::<3>().await;
    let race = Race::on(&urls(&servers), 600 * SECOND).await;
    race.run().await;
    for server in &servers {
        holds_keys(server, 0).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn excludes_and_serves_while_any_one_server_is_dead() {
    let groups = join_all([(); 3].map(|()| established::<3>())).await;
    for (victim, mut servers) in groups.into_iter().enumerate() {
        let race = Race::on(&urls(&servers), LEASE).await;
        tokio::join!(race.run(), async {
            race.runs.has_started(10).await;
            servers[victim].kill();
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn excludes_and_serves_while_any_one_server_is_frozen() {
    let servers = established::<3>().await;
    let race = Race::on(&urls(&servers), LEASE).await;
    for victim in &servers {
        victim.freeze();
        let started = Instant::now();
        race.run().await;
        assert!(started.elapsed() < PATIENT, "a request waited for the frozen server");
        victim.thaw();
        race.run().await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn five_servers_can_spare_two() {
    let mut servers = established::<5>().await;
    let race = Race::on(&urls(&servers), LEASE).await;
    servers[0].kill();
    servers[3].freeze();
    race.run().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn one_of_simultaneous_requests_wins_a_split_vote() {
    let (mut servers, handler) = (established::<3>().await, Handler::default());
    let mut apps = Vec::new();
    for _ in 0..3 {
        apps.push(locked(
            &handler,
            lock(&urls(&servers)).await.lease(LEASE).cooldown(600 * SECOND),
        ));
    }
    servers[1].kill();
    for user in 1..=20 {
        order().user(&user.to_string()).copies(3, &apps).join_all().await;
        assert_eq!(handler.runs(), user);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refuses_within_the_deadline_with_two_gone_and_then_recovers() {
    let (mut servers, handler) = (established::<3>().await, Handler::default());
    let lock = lock(&urls(&servers)).await.lease(LEASE).store_timeout(SECOND).build().unwrap();
    let app = handler.router().layer(lock.clone());
    let is_refused = async || {
        let started = Instant::now();
        assert_eq!(order().send(&app).await, "503 store-unavailable");
        assert!(started.elapsed() < SECOND + SLACK);
    };
    servers[0].kill();
    servers[1].freeze();
    is_refused().await;
    servers[1].kill();
    is_refused().await;
    holds_keys(&servers[2], 0).await;
    assert_eq!(handler.runs(), 0);

    servers[0].restart().await;
    lock.drain().await;
    eventually("it serves", || async { (order().send(&app).await == "201 run 1").then_some(()) })
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn cools_down_with_any_one_server_frozen() {
    let (servers, handler) = (established::<3>().await, Handler::default());
    let cooling =
        async || locked(&handler, lock(&urls(&servers)).await.lease(LEASE).cooldown(300 * SECOND));
    let (first, second) = (cooling().await, cooling().await);
    assert_eq!(order().doing("422").send(&first).await, "422 run 1");
    assert_eq!(order().send(&first).await, "201 run 2");
    // The slowest server can still hold the lock, and would make the refusal `busy`.
    for server in &servers {
        eventually("it has the cooldown", || async {
            let left = server.run(&["TTL", &server.run(&["RANDOMKEY"]).await]).await;
            (0..=300).contains(&left.parse().unwrap()).then_some(())
        })
        .await;
    }
    for victim in &servers {
        victim.freeze();
        let reply = order().send(&second).await;
        assert_eq!(reply, "429 cooling-down");
        let retry_after = reply.headers["retry-after"].to_str().unwrap().parse().unwrap();
        assert!((240..=300).contains(&retry_after));
        victim.thaw();
    }

    let brief = locked(
        &handler,
        lock(&urls(&servers)).await.lease(LEASE).name("brief").cooldown(SECOND / 5),
    );
    assert_eq!(order().send(&brief).await, "201 run 3");
    sleep(SECOND / 4).await;
    eventually("it ends", || async { (order().send(&brief).await == "201 run 4").then_some(()) })
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_renewal_and_a_cooldown_reach_a_server_that_lacks_them() {
    let (servers, handler) = (servers::<3>().await, Handler::default());
    let renewing = locked(&handler, lock(&urls(&servers)).await.lease(3 * SECOND));
    let cooling = locked(&handler, lock(&urls(&servers)).await.cooldown(300 * SECOND));
    let forget = async |server: &Redis| {
        holds_keys(server, 1).await;
        server.run(&["FLUSHALL"]).await;
    };

    let holder = order().doing("hold").spawn(&renewing);
    handler.has_started(1).await;
    for server in &servers {
        forget(server).await;
        holds_keys(server, 1).await;
    }
    assert_eq!(order().send(&cooling).await, "409 busy");
    assert!(!handler.attempt(1).is_lease_lost());
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    for server in &servers {
        holds_keys(server, 0).await;
    }

    let handler = Handler::default();
    let cooling = locked(&handler, lock(&urls(&servers)).await.cooldown(300 * SECOND));
    let holder = order().doing("hold").spawn(&cooling);
    forget(&servers[0]).await;
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    holds_keys(&servers[0], 1).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_holder_with_a_bare_majority_outlives_one_of_its_servers() {
    let (mut servers, handler) = (servers::<3>().await, Handler::default());
    let app = locked(&handler, lock(&urls(&servers)).await.lease(3 * SECOND));
    let holder = order().doing("hold").spawn(&app);
    handler.has_started(1).await;
    holds_keys(&servers[0], 1).await;
    servers[1].kill();
    servers[0].run(&["FLUSHALL"]).await;
    sleep(4 * SECOND).await;
    assert_eq!(order().send(&app).await, "409 busy");
    assert!(!handler.attempt(1).is_lease_lost());
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_holder_learns_that_a_majority_has_forgotten_it() {
    let (servers, handler) = (servers::<3>().await, Handler::default());
    let app = locked(&handler, lock(&urls(&servers)).await.lease(6 * SECOND));
    let _holder = order().doing("hold").spawn(&app);
    for server in &servers[..2] {
        holds_keys(server, 1).await;
        server.run(&["FLUSHALL"]).await;
    }
    handler.has_started(1).await;
    tokio::time::timeout(PATIENT, handler.attempt(1).lease_lost()).await.unwrap();
    assert_eq!(servers[0].run(&["DBSIZE"]).await, "0");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_release_stays_behind_its_claim_on_a_slow_server() {
    let (servers, handler) = (established::<3>().await, Handler::default());
    let slow = Proxy::start(servers[2].port()).await;
    let app = locked(
        &handler,
        lock(&[servers[0].url(), servers[1].url(), slow.url()]).await.lease(LEASE),
    );
    servers[2].run(&["SCRIPT", "FLUSH"]).await;
    servers[2].run(&["CONFIG", "RESETSTAT"]).await;
    slow.hold();
    for user in 0..20 {
        assert_eq!(order().user(&user.to_string()).send(&app).await.status, 201);
    }
    slow.release();
    let caught_up =
        || async { servers[2].info("cmdstat_eval").await.starts_with("calls=40,").then_some(()) };
    eventually("each lock has cost two commands", caught_up).await;
    assert_eq!(servers[2].run(&["DBSIZE"]).await, "0");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_waits_for_a_frozen_server_is_bounded() {
    let (servers, handler) = (established::<3>().await, Handler::default());
    // So patient that the connection is never given up, and only the queue's bound is left.
    let quorum = RedisStore::builder().response_timeout(600 * SECOND);
    let quorum = quorum.connect_quorum(urls(&servers)).await.unwrap();
    let app =
        locked(&handler, LockLayer::builder(quorum, users()).store_timeout(PATIENT).lease(LEASE));
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    let wave = async || {
        let app = &app;
        let send = |user: u32| async move { order().user(&user.to_string()).send(app).await };
        assert!(join_all((0..100).map(send)).await.iter().all(|reply| reply.status == 201));
    };
    wave().await;
    servers[2].freeze();
    let before = tasks();
    for _ in 0..30 {
        wave().await;
    }
    assert!(tasks() <= before, "{} tasks, from {before}", tasks());

    servers[2].thaw();
    let calls = async |server: &Redis| -> usize {
        server.info("cmdstat_eval").await.split(['=', ',']).nth(1).unwrap().parse().unwrap()
    };
    eventually("it catches up", || async { (calls(&servers[2]).await > 4096).then_some(()) }).await;
    sleep(SECOND / 2).await;
    assert!(calls(&servers[2]).await < 5000 && calls(&servers[0]).await > 6000);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn aborted_requests_leave_no_vote_behind() {
    let (servers, handler) = (servers::<3>().await, Handler::default());
    let lock = lock(&urls(&servers)).await.build().unwrap();
    let app = handler.router().layer(lock.clone());
    for step in 0..100 {
        let requests = order().copies(2, std::slice::from_ref(&app));
        sleep(Duration::from_micros(step * 30)).await;
        drop(requests);
    }
    lock.drain().await;
    assert!(handler.runs() > 0);
    for server in &servers {
        holds_keys(server, 0).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_release_that_a_broken_connection_lost_is_made_up_for() {
    let (servers, handler) = (servers::<3>().await, Handler::default());
    let flaky = Proxy::start(servers[2].port()).await;
    let app = locked(&handler, lock(&[servers[0].url(), servers[1].url(), flaky.url()]).await);
    let holder = order().doing("hold").spawn(&app);
    holds_keys(&servers[2], 1).await;
    flaky.silence();
    handler.release();
    assert_eq!(holder.await.unwrap(), "201 run 1");
    flaky.cut();
    eventually("the vote is gone", || async {
        order().user("bob").send(&app).await;
        (servers[2].run(&["DBSIZE"]).await == "0").then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn connects_while_a_minority_is_away_and_uses_it_later() {
    let (mut servers, handler) = (established::<3>().await, Handler::default());
    servers[0].freeze();
    RedisQuorum::connect(urls(&servers)).await.unwrap();
    servers[0].kill();
    let app = locked(&handler, lock(&urls(&servers)).await.lease(LEASE));
    assert_eq!(order().send(&app).await, "201 run 1");

    servers[1].kill();
    let error = RedisQuorum::connect(urls(&servers)).await.unwrap_err();
    assert!(error.to_string().starts_with("no majority"), "{error}");
    servers[0].restart().await;
    eventually("it serves", || async { (order().send(&app).await == "201 run 2").then_some(()) })
        .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn takes_only_three_or_five_different_servers() {
    let servers = servers::<4>().await;
    let (urls, alias) = (urls(&servers), Proxy::start(servers[0].port()).await);
    let connect = async |urls: &[String]| {
        let builder = RedisStore::builder().response_timeout(PATIENT);
        builder.connect_quorum(urls).await.unwrap_err().to_string()
    };
    for count in [0, 1, 2, 4] {
        assert!(connect(&urls[..count]).await.ends_with(&format!("five servers, not {count}")));
    }
    for twin in [urls[0].clone(), format!("{}/1", urls[0]), alias.url()] {
        assert!(connect(&[urls[0].clone(), urls[1].clone(), twin]).await.ends_with("the same one"));
    }
    let error = RedisStore::builder().replica_acks(1).connect_quorum(&urls[..3]).await.unwrap_err();
    assert!(error.to_string().starts_with("replica_acks"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn young_servers_count_only_if_all_agree_until_a_lease_has_passed() {
    let (mut servers, handler) = (servers::<3>().await, Handler::default());
    let long = locked(&handler, lock(&urls(&servers)).await);
    let short = locked(&handler, lock(&urls(&servers)).await.lease(2 * SECOND));
    assert_eq!(order().send(&long).await, "201 run 1");
    servers[0].kill();
    assert_eq!(order().user("bob").send(&long).await, "503 store-unavailable");
    assert_eq!(once_served(order().user("cyd"), &short).await, "201 run 2");
}

/// The holder cannot reach the servers, so nothing puts its lock back.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn servers_that_have_forgotten_a_lock_do_not_grant_it_again() {
    let (mut servers, handler) = (servers::<3>().await, Handler::default());
    let ways = join_all(servers.iter().map(|server| Proxy::start(server.port()))).await;
    let holder = locked(&handler, lock(&Vec::from_iter(ways.iter().map(Proxy::url))).await);
    let veteran = locked(&handler, lock(&urls(&servers)).await);
    let _holding = order().doing("hold").spawn(&holder);
    handler.has_started(1).await;
    ways.iter().for_each(Proxy::hold);
    let stays_out = async |app: &Router| {
        for _ in 0..10 {
            assert_ne!(order().send(app).await.status, 201);
            sleep(SECOND / 20).await;
        }
    };

    servers[0].restart().await;
    servers[1].restart().await;
    stays_out(&locked(&handler, lock(&urls(&servers)).await)).await;
    stays_out(&veteran).await;
    servers[2].restart().await;
    stays_out(&veteran).await;
    assert_eq!(handler.runs(), 1);
}
