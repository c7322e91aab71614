//! Three server processes under retrying clients and real faults. See `docs/guarantees.md`.
//!
//! `scripts/storm` makes a full run, through `STORM_REQUESTS` and `STORM_FAULTS`.
#![cfg(all(feature = "axum", feature = "redis-sentinel", feature = "mysql", feature = "postgres"))]

mod audit;
mod backend;
mod charges;
mod child;
mod clients;
mod fleet;
mod ledger;
mod limit;
mod payments;
mod provider;
mod server;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use crate::audit::Effects;
use crate::backend::{Backend, Store};
use crate::clients::{Clients, Heard};
use crate::fleet::Fleet;
use crate::provider::Provider;

/// Each storm can keep a small machine busy by itself.
static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());

#[derive(Clone, Copy)]
struct Storm {
    test: &'static str,
    handler: Handler,
    store: Store,
}

#[derive(Clone, Copy, PartialEq)]
enum Handler {
    /// One effect and no reconciler. On SQL it is transactional.
    Plain,
    Reconciled,
    Steps,
    PausedTooLong,
}

macro_rules! storms {
    ($($test:ident: $handler:ident on $store:ident, $needs:literal;)*) => {$(
        #[tokio::test]
        #[ignore = $needs]
        async fn $test() {
            let (handler, store) = (Handler::$handler, Store::$store);
            run(Storm { test: stringify!($test), handler, store }).await;
        }
    )*};
}

storms! {
    no_effect_twice_on_redis: Plain on Redis, "needs redis-server";
    exactly_once_on_mariadb: Plain on MariaDb, "needs mariadbd";
    exactly_once_on_postgres: Plain on Postgres, "needs postgres";
    doubts_settle_themselves_on_redis: Reconciled on Redis, "needs redis-server";
    steps_finish_on_redis: Steps on Redis, "needs redis-server";
    steps_finish_on_mariadb: Steps on MariaDb, "needs mariadbd";
    steps_finish_on_postgres: Steps on Postgres, "needs postgres";
    a_pause_past_the_grace_repeats_an_effect: PausedTooLong on Redis, "needs redis-server";
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

fn requests() -> u64 {
    setting("STORM_REQUESTS", 3000)
}

async fn run(storm: Storm) {
    if let Some(setup) = child::Setup::from_environment() {
        return setup.serve(storm).await;
    }
    let turn = ONE_AT_A_TIME.lock().await;
    let directory = tempfile::tempdir().unwrap();
    let mut backend = Backend::start(storm.store).await;
    let mut fleet = Fleet::start(storm, backend.urls(), directory.path()).await;
    let clients = Arc::new(Clients::new(fleet.ports(), storm.handler));
    if storm.handler == Handler::PausedTooLong {
        drop(turn);
        return limit::show(&fleet, &clients).await;
    }

    let (began, faults) = (Instant::now(), setting("STORM_FAULTS", 10));
    let mut load = tokio::spawn(Arc::clone(&clients).run());
    let mut memory = Vec::new();
    for fault in 0..=faults {
        // Each fault meets traffic, and they are spread over the whole run.
        traffic(&clients, &mut load, requests() * (fault + 1) / (faults + 1)).await;
        // Early enough that the last release has most of the run in which to show a leak.
        for release in [payments::ADDS_A_STEP, payments::RENAMES_A_STEP] {
            if storm.handler == Handler::Steps && fault == faults * release / 5 {
                clients.during_deploy(fleet.deploy()).await;
                traffic(&clients, &mut load, 0).await;
                memory.clear();
            }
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
    // What remains is mostly waiting for leases and the grace.
    drop(turn);
    let heard = load.await.unwrap();

    let (test, elapsed) = (storm.test, began.elapsed());
    println!("{test}: {:?} requests and {faults} faults in {elapsed:.0?}", clients.requests);
    println!("answers: {:?}", clients.answers.lock());
    if storm.handler == Handler::Plain {
        drop(fleet);
        let effects = Effects::checked(backend.effects(directory.path()).await, &heard);
        audit::plain(storm.store, &heard, &effects);
    } else {
        println!("longest `Retry-After` of a retried doubt: {:?} s", clients.longest_pause);
        audit_recovery(storm, &backend, fleet, &heard).await;
    }
    audit::memory(&memory);
}

/// Waits until `requests` have been sent in all, and some more have been served.
async fn traffic(clients: &Clients, load: &mut JoinHandle<Vec<Heard>>, requests: u64) {
    let due = requests.max(clients.requests.load(Relaxed) + 100);
    let served = clients.successes.load(Relaxed);
    while clients.requests.load(Relaxed) < due || clients.successes.load(Relaxed) < served + 20 {
        assert!(!load.is_finished(), "the clients failed: {:?}", load.await.err());
        sleep(Duration::from_millis(10)).await;
    }
}

async fn audit_recovery(storm: Storm, backend: &Backend, mut fleet: Fleet, heard: &[Heard]) {
    let observer = server::observer(storm.store, &backend.urls()).await;
    let renamed = audit::settle(&mut fleet, &observer).await;
    let counts = Provider::at(fleet.setup.provider_port).report().await;
    println!("provider: {counts:?}");
    let effects = Effects::checked(backend.effects(&fleet.setup.directory).await, heard);
    if storm.handler == Handler::Steps {
        audit::steps(&observer, heard, &effects, &renamed).await;
    } else {
        audit::reconciled(&observer, heard, &effects).await;
    }
    let settled = [charges::FOUND, payments::FINISHED, payments::UNDONE];
    assert!(settled.iter().any(|event| counts.contains_key(*event)), "no doubt was reconciled");
}
