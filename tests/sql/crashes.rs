//! `kill -9` of the application, which is this test binary run again.

use std::env;
use std::future::pending;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use sqlx::{Executor, Pool};
use testbed::Process;
use tokio::task::block_in_place;

use super::SqlStore;
use super::ledger::{Ledger, just_book, once, routes};
use crate::client::{retry, submit};

scenarios!(
    a_kill_before_the_commit_is_booked_by_the_retry,
    a_kill_after_the_commit_is_replayed,
    kills_at_any_moment_book_each_request_once,
);

const PLAN: &str = "TOWER_ONCE_TEST_PLAN";
const URL: &str = "TOWER_ONCE_TEST_URL";
const READY: &str = "ready for the kill";

/// Starts the application. The scenario that it runs turns into [`play_the_victim`].
pub fn start_victim(url: &str, plan: &str) -> Process {
    let module = module_path!().split_once("::").unwrap().1;
    let test = format!("{module}::test::a_kill_before_the_commit_is_booked_by_the_retry");
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", &test, "--include-ignored", "--nocapture"]);
    Process::start(command.env(PLAN, plan).env(URL, url).stdout(Stdio::piped()))
}

fn wait_until_ready(victim: &mut Process) {
    let mut lines = BufReader::new(victim.child().stdout.as_mut().unwrap()).lines();
    assert!(block_in_place(|| lines.any(|line| line.unwrap().contains(READY))), "it ended early");
}

/// Starts the application, and kills it once it has got as far as `plan` says.
pub fn kill_when_ready(url: &str, plan: &str) {
    let mut victim = start_victim(url, plan);
    wait_until_ready(&mut victim);
    victim.kill();
}

async fn play_the_victim(plan: &str) {
    let store = SqlStore::new(Pool::connect(&env::var(URL).unwrap()).await.unwrap());
    let layer = once(&store).build().unwrap();
    match plan {
        "before" | "by hand" => {
            let commits = plan == "by hand";
            let app = routes(move |run| async move {
                run.book().await;
                if commits {
                    run.tx.lock().await.unwrap().execute("COMMIT").await.unwrap();
                }
                println!("{READY}");
                pending::<()>().await
            });
            submit(&app.layer(layer), "a").await;
        }
        "after" => {
            submit(&routes(just_book).layer(layer), "a").await.assert_booked("a");
            println!("{READY}");
        }
        prefix => {
            let app = routes(just_book).layer(layer);
            for number in 0..STREAM {
                submit(&app, &format!("{prefix}-{number}")).await;
                if number == 1 {
                    println!("{READY}");
                }
            }
        }
    }
    pending().await
}

async fn a_kill_before_the_commit_is_booked_by_the_retry() {
    if let Ok(plan) = env::var(PLAN) {
        return play_the_victim(&plan).await;
    }
    kill_and_retry("before", 0).await;
}

async fn a_kill_after_the_commit_is_replayed() {
    kill_and_retry("after", 1).await;
}

async fn kill_and_retry(plan: &str, committed: i64) {
    let ledger = Ledger::new(2).await;
    kill_when_ready(&ledger.database.url, plan);
    assert_eq!(ledger.bookings().await, committed);

    let reply = retry(&ledger.app(just_book), "a").await;
    reply.assert_booked("a");
    assert_eq!((reply.is_replay, ledger.bookings().await), (committed == 1, 1));
}

const STREAM: i64 = 20;

/// Most of a request's time goes to its commits, so that is where most of these kills fall.
async fn kills_at_any_moment_book_each_request_once() {
    const KILLS: i64 = 12;
    let ledger = Ledger::new(2).await;
    for kill in 0..KILLS {
        let mut victim = start_victim(&ledger.database.url, &kill.to_string());
        wait_until_ready(&mut victim);
        block_in_place(|| std::thread::sleep(Duration::from_micros(350) * kill as u32));
        victim.kill();
    }
    let app = ledger.app(just_book);
    for key in (0..KILLS).flat_map(|kill| (0..STREAM).map(move |n| format!("{kill}-{n}"))) {
        retry(&app, &key).await.assert_booked(&key);
    }
    assert_eq!(ledger.bookings().await, KILLS * STREAM);
    let distinct = "(SELECT DISTINCT request FROM bookings) AS requests";
    assert_eq!(ledger.database.count(distinct).await, KILLS * STREAM);
}
