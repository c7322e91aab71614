//! One request at a time on one thread, with the memory stores and no sockets.

use std::time::{Duration, Instant};

use axum::extract::Request;
use tower::Layer;
use tower::layer::util::Identity;
use tower_once::store::MemoryStore;

use crate::rivals::{self, BARE, OURS, PEER};
use crate::samples::{Table, rotated};
use crate::workload::{fresh, keyed, request, runs, send, shop};

const ROUNDS: usize = 41;
const REQUESTS: u64 = 4_000;
/// Requests are made off the clock, a few at a time so that they are still in the cache.
const BATCH: u64 = 8;
const EMPTY: &str = "an empty Router::layer";
const AS_AXUM: &str = "tower-once, axum()";
const AROUND: &str = "tower-once, around the router";

/// Microseconds for each request, of which `runs_each` must reach the handler.
async fn time<S, B>(app: &mut S, runs_each: u64, next: impl Fn(u64) -> Request) -> f64
where
    S: tower::Service<Request, Response = axum::http::Response<B>, Error: std::fmt::Debug>,
    B: axum::body::HttpBody<Error: std::fmt::Debug>,
{
    let (runs_before, mut elapsed, mut batch) = (runs(), Duration::ZERO, Vec::new());
    for first in (0..REQUESTS).step_by(BATCH as usize) {
        batch.extend((first..first + BATCH).map(&next));
        let start = Instant::now();
        for request in batch.drain(..) {
            send(app, request).await;
        }
        elapsed += start.elapsed();
    }
    assert_eq!(runs() - runs_before, REQUESTS * runs_each);
    elapsed.as_secs_f64() * 1e6 / REQUESTS as f64
}

pub fn run() -> [Table; 2] {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // In a task, as a server's requests are.
    runtime.block_on(runtime.spawn(compare())).unwrap()
}

async fn compare() -> [Table; 2] {
    let peer = rivals::peer(idempotent::memory::MemoryStore::builder().try_build().unwrap());
    let mut apps = [(BARE, rivals::bare()), (PEER, peer), (OURS, rivals::ours(MemoryStore::new()))];
    let layer = rivals::our_layer(MemoryStore::new());
    let mut passing = [
        (BARE, rivals::bare()),
        (EMPTY, shop().layer(Identity::new()).with_state(())),
        (OURS, shop().layer(layer.clone()).with_state(())),
        (AS_AXUM, shop().layer(layer.axum()).with_state(())),
    ];
    let mut around = layer.layer(rivals::bare());

    let mut first = Table::new("In process: a first request, µs", 2);
    let mut replay = Table::new("In process: a replay, µs", 2);
    let mut untouched = Table::new("In process: a request that passes untouched, µs", 3);
    for round in 0..ROUNDS {
        for (name, app) in rotated(&mut apps, round) {
            let first_key = fresh() + 1;
            first.add(name, time(app, 1, |_| keyed(fresh())).await);
            if *name != BARE {
                replay.add(name, time(app, 0, |number| keyed(first_key + number)).await);
            }
        }
        for (name, app) in rotated(&mut passing, round) {
            untouched.add(name, time(app, 1, |_| request(None)).await);
        }
        untouched.add(AROUND, time(&mut around, 1, |_| request(None)).await);
    }

    first.print();
    let added = |rival| first.median(rival) - first.median(BARE);
    println!("  added time: {:.2} of the peer's", added(OURS) / added(PEER));
    replay.print();
    println!("  whole time: {:.2} of the peer's", replay.ratio(OURS, PEER));
    untouched.print();
    for rival in [EMPTY, OURS, AS_AXUM, AROUND] {
        println!("  {rival}: {:.3} of bare", untouched.ratio(rival, BARE));
    }
    [first, replay]
}
