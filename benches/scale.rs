//! The memory store as it grows and expires, a second thread, and a crowd of waiting duplicates.
//! Needs Linux.

#[path = "common/workload.rs"]
mod workload;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use tokio::runtime::Builder;
use tokio::sync::Notify;
use tokio::task::{JoinSet, yield_now};
use tower_once::store::MemoryStore;
use tower_once::{OnceLayer, Scope};
use workload::{fresh, keyed, runs, send, shop};

const ROUNDS: usize = 11;
const ROUND: u32 = 2_000;
const THREAD_ROUND: u64 = 30_000;
const WAITERS: usize = 10_000;
const RETENTION: Duration = Duration::from_hours(24);

fn main() {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    second_thread();
    runtime.block_on(growth_and_expiry());
    let mut wakes =
        Vec::from_iter((0..5).map(|_| tokio::runtime::Runtime::new().unwrap().block_on(crowd())));
    wakes.sort();
    println!(
        "{WAITERS} waiters all answered after the settle: {:.1?} (worst of 5: {:.1?})",
        wakes[2], wakes[4]
    );
}

/// What a second thread adds. Layers that share nothing show how much the machine has to give.
fn second_thread() {
    let layer = || OnceLayer::builder(MemoryStore::new(), Scope::header("x-user")).build().unwrap();
    let rate = |layers: &[OnceLayer]| {
        let (runs_before, start) = (runs(), Instant::now());
        std::thread::scope(|threads| {
            for (layer, thread) in layers.iter().zip(0_u64..) {
                threads.spawn(move || {
                    let mut app = shop().layer(layer.clone()).with_state(());
                    Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
                        for number in 0..THREAD_ROUND {
                            send(&mut app, keyed(thread << 32 | number)).await;
                        }
                    });
                });
            }
        });
        assert_eq!(runs() - runs_before, layers.len() as u64 * THREAD_ROUND);
        layers.len() as f64 / start.elapsed().as_secs_f64()
    };
    let (mut shared, mut apart) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let (alone, both) = (rate(&[layer()]), layer());
        shared.push(rate(&[both.clone(), both]) / alone);
        apart.push(rate(&[layer(), layer()]) / alone);
    }
    let [shared, apart] = [shared, apart].map(|mut gains| {
        gains.sort_by(f64::total_cmp);
        gains[ROUNDS / 2]
    });
    println!("two threads against one: {shared:.2} x on one layer, {apart:.2} x on one each");
}

async fn filled(records: u32) -> (MemoryStore, Router) {
    let store = MemoryStore::with_max_bytes(4 << 30);
    let layer = OnceLayer::builder(store.clone(), Scope::header("x-user")).retention(RETENTION);
    let mut app = shop().layer(layer.build().unwrap()).with_state(());
    first_requests(&mut app, records).await;
    (store, app)
}

/// The time that each took.
async fn first_requests(app: &mut Router, count: u32) -> Duration {
    let (runs_before, start) = (runs(), Instant::now());
    for _ in 0..count {
        send(app, keyed(fresh())).await;
    }
    assert_eq!(runs() - runs_before, u64::from(count));
    start.elapsed() / count
}

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

async fn growth_and_expiry() {
    let mut stores = Vec::new();
    for records in [100_000, 1_000_000] {
        let before = resident_bytes();
        let (store, app) = filled(records).await;
        let counted = store.used_bytes() as f64;
        let ratio = (resident_bytes() - before) / counted;
        println!(
            "{records} records: {:.0} bytes each counted, resident {ratio:.2} x that",
            counted / f64::from(records)
        );
        stores.push((store, app, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (_, app, times) in &mut stores {
            times.push(first_requests(app, ROUND).await);
        }
    }
    let [small, large] = [0, 1].map(|index| {
        stores[index].2.sort();
        stores[index].2[ROUNDS / 2]
    });
    println!(
        "a first request: {small:.2?} at 100,000, {large:.2?} at 1,000,000: {:.2} x",
        large.div_duration_f64(small)
    );

    // Everything expires at once, on the thread that would be serving requests.
    tokio::time::pause();
    tokio::time::advance(2 * RETENTION).await;
    tokio::time::resume();
    let (store, _, _) = stores.swap_remove(1);
    let mut longest = Duration::ZERO;
    let start = Instant::now();
    while store.used_bytes() > 0 {
        let turn = Instant::now();
        yield_now().await;
        longest = longest.max(turn.elapsed());
    }
    println!("all expired in {:.0?}; longest pause {longest:.2?}", start.elapsed());
}

/// The time from the first request's release until the last duplicate has its response.
async fn crowd() -> Duration {
    let release = Arc::new(Notify::new());
    let held = Arc::clone(&release);
    let hold = from_fn(move |request: Request, next: Next| {
        let held = Arc::clone(&held);
        async move {
            held.notified().await;
            next.run(request).await
        }
    });
    let layer = OnceLayer::builder(MemoryStore::new(), Scope::header("x-user"))
        .wait(Duration::from_secs(60));
    let app: Router = shop().layer(hold).layer(layer.build().unwrap()).with_state(());
    let (key, runs_before) = (fresh(), runs());
    let copy = |_| {
        let mut app = app.clone();
        async move {
            send(&mut app, keyed(key)).await;
            Instant::now()
        }
    };
    let copies: JoinSet<_> = (0..=WAITERS).map(copy).collect();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let released = Instant::now();
    release.notify_one();
    let last = copies.join_all().await.into_iter().max().unwrap();
    assert_eq!(runs() - runs_before, 1);
    last - released
}
