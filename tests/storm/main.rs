//! Three server processes under retrying clients and real faults. See `docs/guarantees.md`.
//!
//! `scripts/storm` makes a full run, through `STORM_REQUESTS` and `STORM_FAULTS`.
#![cfg(all(feature = "axum", feature = "encryption", feature = "mysql", feature = "postgres"))]
#![cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]

mod audit;
mod backend;
mod charges;
mod child;
mod clients;
mod faults;
mod fleet;
mod forgetting;
mod ledger;
mod limit;
mod payments;
mod provider;
mod server;
mod transactions;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep};

use crate::audit::Effects;
use crate::backend::{Backend, Store};
use crate::clients::{Clients, Heard};
use crate::faults::Scene;
use crate::fleet::Fleet;
use crate::forgetting::Topology;
use crate::provider::Provider;

/// A storm spends about half its time waiting, so two can keep a small machine busy.
static TURNS: Semaphore = Semaphore::const_new(2);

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
    /// `Plain` on a store with `journal_bytes(0)`.
    Unjournaled,
    /// One row, in the handler's own transaction.
    Completing,
    Reconciled,
    Steps,
    PausedTooLong,
}

impl Handler {
    fn has_reconciler(self) -> bool {
        matches!(self, Self::Reconciled | Self::Steps | Self::PausedTooLong)
    }
}

macro_rules! storms {
    ($($test:ident: $handler:ident on $store:ident $(($topology:ident))?, $needs:literal;)*) => {$(
        #[tokio::test]
        #[ignore = $needs]
        async fn $test() {
            let (handler, store) = (Handler::$handler, Store::$store$((Topology::$topology))?);
            run(Storm { test: stringify!($test), handler, store }).await;
        }
    )*};
}

storms! {
    no_effect_twice_on_redis: Plain on Redis, "needs redis-server";
    exactly_once_on_mariadb: Plain on MariaDb, "needs mariadbd";
    exactly_once_on_postgres: Plain on Postgres, "needs postgres";
    completions_commit_once_on_mariadb: Completing on MariaDb, "needs mariadbd";
    completions_commit_once_on_postgres: Completing on Postgres, "needs postgres";
    doubts_settle_themselves_on_redis: Reconciled on Redis, "needs redis-server";
    steps_finish_on_redis: Steps on Redis, "needs redis-server";
    steps_finish_on_mariadb: Steps on MariaDb, "needs mariadbd";
    steps_finish_on_postgres: Steps on Postgres, "needs postgres";
    lost_records_are_restored_on_single: Plain on Forgetful(Single), "needs redis-server";
    lost_records_are_restored_on_sentinel: Plain on Forgetful(Sentinel), "needs redis-server";
    lost_records_are_restored_on_cluster: Plain on Forgetful(Cluster), "needs redis-server";
    lost_records_run_twice_with_no_journal: Unjournaled on Forgetful(Single), "needs redis-server";
    a_pause_past_the_grace_repeats_an_effect: PausedTooLong on Redis, "needs redis-server";
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a whole number"))
}

fn requests() -> u64 {
    setting("STORM_REQUESTS").unwrap_or(1200)
}

/// Takes a moment, in which a fault can strike.
async fn work() {
    sleep(Duration::from_millis(rand::random_range(0..2))).await;
}

async fn run(storm: Storm) {
    if let Some(setup) = child::Setup::from_environment() {
        return setup.serve(storm).await;
    }
    let turn = TURNS.acquire().await.unwrap();
    let directory = tempfile::tempdir().unwrap();
    let backend = Backend::start(storm.store).await;
    let fleet = Fleet::start(storm, backend.urls(), directory.path()).await;
    let clients = Arc::new(Clients::new(fleet.ports(), storm));
    if storm.handler == Handler::PausedTooLong {
        drop(turn);
        return limit::show(&fleet, &clients).await;
    }

    let (began, faults) = (Instant::now(), setting("STORM_FAULTS").unwrap_or(10));
    let mut load = tokio::spawn(Arc::clone(&clients).run());
    let mut scene = Scene { backend, fleet, clients: Arc::clone(&clients), extras: JoinSet::new() };
    let mut memory = Vec::new();
    for fault in 0..=faults {
        // Each fault meets traffic, and they are spread over the whole run.
        traffic(&clients, &mut load, requests() * (fault + 1) / (faults + 1)).await;
        if storm.handler == Handler::Steps
            && let Some(release) = faults::release_due(fault, faults)
        {
            scene.deploy(release).await;
            traffic(&clients, &mut load, 0).await;
            memory.clear();
        }
        memory.push(scene.fleet.survivor_memory_kib());
        if fault < faults {
            scene.strike(fault).await;
        }
    }
    clients.stop();
    // What remains is mostly waiting for leases and the grace.
    drop(turn);
    let Scene { backend, fleet, extras, .. } = scene;
    let mut heard = load.await.unwrap();
    heard.extend(extras.join_all().await);

    let (test, elapsed) = (storm.test, began.elapsed());
    println!("{test}: {:?} requests and {faults} faults in {elapsed:.0?}", clients.requests);
    println!("answers: {:?}", clients.answers.lock());
    if storm.handler.has_reconciler() {
        println!("longest `Retry-After` of a retried doubt: {:?} s", clients.longest_pause);
        audit_recovery(storm, &backend, fleet, &heard).await;
    } else {
        drop(fleet);
        let effects = backend.effects(directory.path()).await;
        if storm.handler == Handler::Unjournaled {
            return audit::unjournaled(&effects);
        }
        audit::plain(storm.store, &heard, &Effects::checked(effects, &heard));
    }
    audit::memory(storm.store, &memory);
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
    audit::settle(&mut fleet, &observer).await;
    let counts = Provider::at(fleet.setup.provider_port).report().await;
    println!("provider: {counts:?}");
    let effects = Effects::checked(backend.effects(&fleet.setup.directory).await, heard);
    if storm.handler == Handler::Steps {
        audit::steps(&observer, heard, &effects).await;
        for event in payments::DEPLOY_EVENTS {
            assert!(counts.contains_key(event), "it never happened that {event}");
        }
    } else {
        audit::reconciled(&observer, heard, &effects).await;
    }
    let settled = [charges::FOUND, payments::FINISHED, payments::UNDONE];
    assert!(settled.iter().any(|event| counts.contains_key(*event)), "no doubt was reconciled");
}
