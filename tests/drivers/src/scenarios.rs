//! What can happen to an order, with each driver.

use std::env;
use std::io::read_to_string;
use std::process::{Command, Stdio};
use std::time::Duration;

use sqlx::{AssertSqlSafe, Executor};
use testbed::Process;
use tokio::task::{JoinSet, block_in_place};
use tokio::time::{sleep, timeout};

use crate::client::{Reply, retry, submit};
use crate::shop::{Driver, Shop};
use crate::tap::{Caught, Tap};

macro_rules! for_each_driver {
    ($($name:ident),* $(,)?) => {
        for_each_driver!(tokio_postgres: TokioPostgres: $($name)*);
        for_each_driver!(diesel: Diesel: $($name)*);
        for_each_driver!(sea_orm: SeaOrm: $($name)*);
    };
    ($module:ident: $driver:ident: $($name:ident)*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread")]
            async fn $name() {
                super::run(super::Driver::$driver, super::$name).await;
            }
        )*}
    };
}

for_each_driver!(
    racing_duplicates_order_once,
    a_crash_before_the_commit_is_ordered_by_the_retry,
    a_crash_after_the_commit_is_replayed,
    a_lost_commit_reply_is_a_success,
    a_commit_that_never_arrives_frees_the_key,
    a_paused_run_that_was_taken_over_orders_nothing,
    a_pool_on_another_database_orders_nothing,
    a_slow_serializable_transaction_keeps_its_claim,
);

/// Holds the URLs of the store and the driver, in a process that is to be killed or paused.
const VICTIM: &str = "TOWER_ONCE_TEST_VICTIM";
/// Text in the completion's statement.
const COMPLETION: &str = "tower_once";

/// Runs the scenario. In the process that a scenario starts, it sends one order instead.
async fn run(driver: Driver, scenario: impl AsyncFnOnce(Driver)) {
    if let Ok(urls) = env::var(VICTIM) {
        let (store_url, driver_url) = urls.split_once(' ').unwrap();
        let reply = submit(&driver.app(store_url, driver_url).await, "tea").await;
        return println!("the victim got {reply:?}");
    }
    timeout(Duration::from_secs(180), scenario(driver)).await.expect("the scenario hangs");
}

/// Runs the current test again as a victim, up to its driver's first statement that holds `text`.
async fn start_victim(shop: &Shop, tap: &Tap, text: &'static str) -> (Process, Caught) {
    let caught = tap.catch(text);
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env(VICTIM, format!("{} {}", shop.url, tap.url)).stdout(Stdio::piped());
    (Process::start(&mut command), caught.await)
}

#[track_caller]
fn assert_ordered(reply: &Reply) {
    assert_eq!((reply.status.as_u16(), &*reply.body), (200, "ordered tea"), "{reply:?}");
}

/// Checks that a retry succeeds, and that there is one order after it. Gives whether it was replayed.
async fn retry_leaves_one_order(shop: &Shop, driver: Driver) -> bool {
    let reply = retry(&shop.app(driver).await, "tea").await;
    assert_ordered(&reply);
    assert_eq!(shop.orders().await, 1);
    reply.is_replay
}

async fn racing_duplicates_order_once(driver: Driver) {
    let shop = Shop::new().await;
    let apps = [shop.app(driver).await, shop.app(driver).await];
    let clients = apps.iter().cycle().take(20).cloned();
    let clients = clients.map(|app| async move { retry(&app, "tea").await });
    let replies = JoinSet::from_iter(clients).join_all().await;
    replies.iter().for_each(assert_ordered);
    assert_eq!(replies.iter().filter(|reply| !reply.is_replay).count(), 1);
    assert_eq!(shop.orders().await, 1);
}

async fn a_crash_before_the_commit_is_ordered_by_the_retry(driver: Driver) {
    let shop = Shop::new().await;
    let tap = Tap::before(&shop.url).await;
    let (mut victim, commit) = start_victim(&shop, &tap, "COMMIT").await;
    victim.kill();
    drop(commit);
    assert_eq!(shop.orders().await, 0);
    assert!(!retry_leaves_one_order(&shop, driver).await);
}

async fn a_crash_after_the_commit_is_replayed(driver: Driver) {
    let shop = Shop::new().await;
    let tap = Tap::before(&shop.url).await;
    let (mut victim, commit) = start_victim(&shop, &tap, "COMMIT").await;
    victim.kill();
    commit.lose_the_reply().await;
    assert!(retry_leaves_one_order(&shop, driver).await);
}

async fn a_lost_commit_reply_is_a_success(driver: Driver) {
    let shop = Shop::new().await;
    let tap = Tap::before(&shop.url).await;
    let (app, commit) = (driver.app(&shop.url, &tap.url).await, tap.catch("COMMIT"));
    let (reply, ()) =
        tokio::join!(submit(&app, "tea"), async { commit.await.lose_the_reply().await });
    assert_ordered(&reply);
    assert!(retry_leaves_one_order(&shop, driver).await);
}

async fn a_commit_that_never_arrives_frees_the_key(driver: Driver) {
    let shop = Shop::new().await;
    let tap = Tap::before(&shop.url).await;
    let (app, commit) = (driver.app(&shop.url, &tap.url).await, tap.catch("COMMIT"));
    let (reply, ()) = tokio::join!(submit(&app, "tea"), async { drop(commit.await) });
    assert_eq!((reply.status.as_u16(), shop.orders().await), (500, 0), "{reply:?}");
    assert_ordered(&submit(&app, "tea").await);
    assert_eq!(shop.orders().await, 1);
}

async fn a_paused_run_that_was_taken_over_orders_nothing(driver: Driver) {
    let shop = Shop::new().await;
    let tap = Tap::before(&shop.url).await;
    let (mut victim, completion) = start_victim(&shop, &tap, COMPLETION).await;
    victim.signal("STOP");
    assert!(!retry_leaves_one_order(&shop, driver).await);

    completion.release().await;
    victim.signal("CONT");
    let output = block_in_place(|| read_to_string(victim.child().stdout.take().unwrap())).unwrap();
    assert!(output.contains("this run has no claim"), "{output}");
    assert!(retry_leaves_one_order(&shop, driver).await);
}

async fn a_pool_on_another_database_orders_nothing(driver: Driver) {
    let (shop, other) = (Shop::new().await, Shop::new().await);
    let reply = submit(&driver.app(&shop.url, &other.url).await, "tea").await;
    assert!(reply.status == 500 && reply.body.contains("no claim in this database"), "{reply:?}");
    assert_eq!(other.orders().await, 0);
    assert!(!retry_leaves_one_order(&shop, driver).await);
}

async fn a_slow_serializable_transaction_keeps_its_claim(driver: Driver) {
    let shop = Shop::new().await;
    let name = shop.url.rsplit('/').next().unwrap();
    let setting = format!("ALTER DATABASE {name} SET default_transaction_isolation = serializable");
    shop.observer.execute(AssertSqlSafe(setting)).await.unwrap();
    let tap = Tap::before(&shop.url).await;
    let (app, completion) = (driver.app(&shop.url, &tap.url).await, tap.catch(COMPLETION));
    let first = tokio::spawn(submit(&app, "tea"));
    let completion = completion.await;

    // The lease lasts two seconds.
    sleep(Duration::from_secs(3)).await;
    submit(&shop.app(driver).await, "tea").await.assert_refused("in-flight");
    completion.release().await;
    assert_ordered(&first.await.unwrap());
    assert!(retry_leaves_one_order(&shop, driver).await);
}
