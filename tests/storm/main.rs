//! Three server processes under retrying clients and real faults. See `docs/guarantees.md`.
//!
//! `scripts/storm` makes a full run, through `STORM_REQUESTS` and `STORM_FAULTS`.
#![cfg(all(feature = "axum", feature = "redis-sentinel", feature = "mysql", feature = "postgres"))]

mod backend;
mod clients;
mod fleet;
mod server;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use crate::backend::{Backend, Mode};
use crate::clients::{Clients, Heard};
use crate::fleet::Fleet;

/// What an allocator may add to a server's memory without anything having leaked.
const MEMORY_SLACK_KIB: u64 = 4096;
/// Each storm can keep a small machine busy by itself.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_effect_twice_on_redis() {
    storm(Mode::Redis, "no_effect_twice_on_redis").await;
}

#[tokio::test]
#[ignore = "needs mariadbd"]
async fn exactly_once_on_mariadb() {
    storm(Mode::MariaDb, "exactly_once_on_mariadb").await;
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn exactly_once_on_postgres() {
    storm(Mode::Postgres, "exactly_once_on_postgres").await;
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// A server is this program again, running the same `test` with a setup in its environment.
async fn storm(mode: Mode, test: &'static str) {
    if let Some(setup) = server::Setup::from_environment() {
        return server::serve(mode, setup).await;
    }
    let _turn = ONE_AT_A_TIME.lock().await;
    let (requests, faults) = (setting("STORM_REQUESTS", 3000), setting("STORM_FAULTS", 10));
    let directory = tempfile::tempdir().unwrap();
    let mut backend = Backend::start(mode, directory.path()).await;
    let mut fleet = Fleet::start(test, backend.urls(), directory.path()).await;
    let clients = Arc::new(Clients::new(fleet.ports()));
    let began = Instant::now();
    let load = tokio::spawn(Arc::clone(&clients).run());

    let mut memory = Vec::new();
    for fault in 0..=faults {
        // Each fault meets traffic, and they are spread over the whole run.
        let due = (requests * (fault + 1) / (faults + 1)).max(clients.requests.load(Relaxed) + 100);
        let served = clients.successes.load(Relaxed);
        while clients.requests.load(Relaxed) < due || clients.successes.load(Relaxed) < served + 20
        {
            assert!(!load.is_finished(), "the clients failed: {:?}", load.await.err());
            sleep(Duration::from_millis(10)).await;
        }
        memory.push(fleet.survivor_memory_kib());
        match fault % 10 {
            _ if fault == faults => {}
            0 | 5 => fleet.kill_one().await,
            1 | 6 => backend.cut_connections().await,
            2 => fleet.pause_one(server::LEASE + Duration::from_millis(300)).await,
            3 | 9 => clients.hang_up(),
            4 => backend.fail(fault / 10).await,
            7 => fleet.pause_one(Duration::from_millis(200)).await,
            _ => backend.stall().await,
        }
    }
    clients.stop();
    let heard = load.await.unwrap();
    let elapsed = began.elapsed();
    drop(fleet);

    println!("{mode:?}: {:?} requests and {faults} faults in {elapsed:.0?}", clients.requests);
    println!("answers: {:?}", clients.answers.lock());
    audit(mode, &heard, backend.effects().await);
    check_memory(&memory);
}

fn audit(mode: Mode, heard: &[Heard], effects: Vec<(i64, i64)>) {
    let mut ledger = HashMap::new();
    for (submit, receipt) in effects {
        assert_eq!(ledger.insert(submit, receipt), None, "submit {submit} took effect twice");
    }
    for Heard { submit, receipts } in heard {
        assert!(receipts.len() <= 1, "submit {submit} had different successes: {receipts:?}");
        if let Some(receipt) = receipts.first() {
            assert_eq!(ledger.get(submit), Some(receipt), "submit {submit} lacks its effect");
        }
    }
    let in_doubt: Vec<_> = heard.iter().filter(|heard| heard.receipts.is_empty()).collect();
    let took_effect = in_doubt.iter().filter(|heard| ledger.contains_key(&heard.submit)).count();
    let (submits, in_doubt) = (heard.len(), in_doubt.len());
    println!("{submits} submits, {} effects, none twice and none missing", ledger.len());
    println!("{in_doubt} ended in doubt, of which {took_effect} took effect");
    assert_eq!(ledger.len(), submits - in_doubt + took_effect, "an effect has no submit");
    assert!(mode == Mode::Redis || in_doubt == 0, "a transactional submit ended in doubt");
}

/// The first half of the run warms up, and the second must add next to nothing.
fn check_memory(samples: &[u64]) {
    let (early, late) = samples.split_at(samples.len().div_ceil(2));
    let early = *early.iter().max().unwrap();
    let late = late.iter().max().copied().unwrap_or(early);
    println!("server memory: at most {early} KiB in the first half, {late} KiB in the second");
    assert!(late <= early + MEMORY_SLACK_KIB, "the server's memory grows");
}
