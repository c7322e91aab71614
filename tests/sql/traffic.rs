//! What a request sends to a server, counted exactly.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::{join_all, try_join_all};
use sqlx::Pool;
use sqlx::pool::{PoolConnection, PoolOptions};
use tokio::runtime::Builder;
use tokio::task::{spawn_blocking, yield_now};
use tower_once::store::{Store, Written};

use super::ledger::{Gate, Ledger, just_book, once, routes};
use super::sharing::before_booking;
use super::stores::{HOUR, claim};
use super::{CLAIM_TRIPS, Db, SqlStore, TRANSACTION_TRIPS};
use crate::client::{retry, submit};
use crate::tap::Tap;

scenarios!(
    the_claim_hands_its_connection_on_to_the_transaction,
    calls_in_a_row_share_a_connection_and_give_it_back_in_time,
    a_request_makes_its_round_trips_and_binds_every_value,
    claims_that_are_ready_together_share_a_statement,
    each_claim_in_a_batch_gets_its_own_answer,
    a_batch_whose_reply_is_lost_runs_nothing_twice,
);

/// Runs `work` on one thread, with a clock that stands still. So tasks take their turns in one
/// order, and no renewal or purge comes between them.
pub async fn frozen<F: Future<Output: Send>>(work: impl FnOnce() -> F + Send + 'static) -> F::Output
where
    F::Output: 'static,
{
    let run = || {
        let runtime = Builder::new_current_thread().enable_all().start_paused(true).build();
        runtime.unwrap().block_on(async {
            // A paused clock does not skip ahead while a blocking task runs.
            let (_running, ended) = std::sync::mpsc::channel::<()>();
            spawn_blocking(move || ended.recv());
            work().await
        })
    };
    spawn_blocking(run).await.unwrap()
}

async fn the_claim_hands_its_connection_on_to_the_transaction() {
    let ledger = Ledger::new(1).await;
    let (url, loans) = (ledger.database.url.clone(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&loans);
    let options = PoolOptions::new().max_connections(1).before_acquire(move |_, _| {
        counter.fetch_add(1, SeqCst);
        Box::pin(async { Ok(true) })
    });
    frozen(async move || {
        let app = routes(just_book);
        let app =
            app.layer(once(&SqlStore::new(options.connect_lazy(&url).unwrap())).build().unwrap());
        for key in (0..50).map(|key| key.to_string()) {
            submit(&app, &key).await.assert_booked(&key);
        }
    })
    .await;
    // The first request opens the connection, and each of the others borrows it once.
    assert_eq!(loans.load(SeqCst), 49);
}

async fn calls_in_a_row_share_a_connection_and_give_it_back_in_time() {
    let ledger = Ledger::new(1).await;
    ledger.store.insert(claim(0, HOUR)).await.unwrap();
    let tap = Tap::before(&ledger.database.url).await;
    let (trips, swaps_before_the_application) = frozen(async move || {
        let (pool, swaps) = (pool_of_one(&tap), AtomicUsize::new(0));
        let store = SqlStore::new(pool.clone());
        let swap = async || {
            let same = claim(0, HOUR);
            assert_eq!(store.swap(same.value.clone(), same).await.unwrap(), Written::Applied);
            swaps.fetch_add(1, SeqCst);
        };
        swap().await;
        tap.take_sent();
        let swapping = async {
            for _ in 0..100 {
                swap().await;
            }
        };
        let application = async { pool.acquire().await.map(|_| swaps.load(SeqCst)).unwrap() };
        let ((), waited) = tokio::join!(biased; swapping, application);
        (tap.take_sent().len(), waited)
    })
    .await;
    assert!(trips < 120, "{trips} round trips");
    assert!(swaps_before_the_application <= 32, "{swaps_before_the_application}");
}

fn pool_of_one(tap: &Tap) -> Pool<Db> {
    PoolOptions::new().max_connections(1).test_before_acquire(false).connect_lazy(&tap.url).unwrap()
}

/// A pool that admits eight claims at a time, and all of its connections but one.
async fn pool_with_one_left(tap: &Tap) -> (Pool<Db>, Vec<PoolConnection<Db>>) {
    let options = PoolOptions::new().max_connections(5).test_before_acquire(false);
    let pool = options.connect_lazy(&tap.url).unwrap();
    let taken = try_join_all((0..4).map(|_| pool.acquire())).await.unwrap();
    (pool, taken)
}

async fn wait_until_idle(pool: &Pool<Db>) {
    while pool.num_idle() == 0 {
        yield_now().await;
    }
}

async fn a_request_makes_its_round_trips_and_binds_every_value() {
    let ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    let sent = frozen(async move || {
        let pool = pool_of_one(&tap);
        let app = routes(just_book).layer(once(&SqlStore::new(pool.clone())).build().unwrap());
        let mut sent = Vec::new();
        for key in ["prepares", "counted"] {
            assert_eq!(submit(&app, key).await.status, 200);
            wait_until_idle(&pool).await;
            sent = tap.take_sent();
        }
        sent
    })
    .await;
    // The handler's insert is one, and the pool tests the connection as it gets it back.
    assert_eq!(sent.len(), CLAIM_TRIPS + TRANSACTION_TRIPS + 1 + 1, "{sent:#?}");

    // SQL text can reach a log, so the table is written only by statements that were prepared once.
    assert!(sent.iter().all(|text| !text.contains("expires_at")), "{sent:#?}");
}

async fn claims_that_are_ready_together_share_a_statement() {
    let ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    let sent = frozen(async move || {
        let ((pool, _taken), mut sent) = (pool_with_one_left(&tap).await, Vec::new());
        let store = SqlStore::new(pool.clone());
        for round in ["prepares", "counted"] {
            let gate = Gate::new();
            let app = before_booking(&store, &gate);
            // While the pool is busy, all eight get ready.
            let busy = pool.acquire().await.unwrap();
            let replies = join_all((0..8).map(|key| submit(&app, &format!("{round} {key}"))));
            let count = async {
                yield_now().await;
                tap.take_sent();
                drop(busy);
                for _ in 0..8 {
                    gate.wait_for_arrival().await;
                }
                wait_until_idle(&pool).await;
                sent = tap.take_sent();
                gate.open();
            };
            assert!(tokio::join!(replies, count).0.iter().all(|reply| reply.status == 200));
        }
        sent
    })
    .await;
    // The pool tests the connection each time that it gets it back.
    assert_eq!(sent.len(), 1 + CLAIM_TRIPS + 1, "{sent:#?}");
    assert_eq!(ledger.bookings().await, 16);
}

async fn each_claim_in_a_batch_gets_its_own_answer() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(just_book);
    submit(&app, "expired").await.assert_booked("expired");
    ledger.database.run("UPDATE tower_once SET expires_at = 1").await;
    submit(&app, "done").await.assert_booked("done");
    submit(&ledger.app(|_| async { http::StatusCode::BAD_REQUEST }), "free").await;

    let keys = ["new", "done", "twice", "expired", "twice", "free", "other"];
    let busy = ledger.pool.acquire().await.unwrap();
    let release = async {
        yield_now().await;
        drop(busy);
    };
    let (replies, ()) = tokio::join!(join_all(keys.map(|key| retry(&app, key))), release);
    keys.iter().zip(&replies).for_each(|(key, reply)| reply.assert_booked(key));
    let replayed = replies.iter().filter(|reply| reply.is_replay).map(|reply| &reply.body);
    assert_eq!(Vec::from_iter(replayed), ["booked done", "booked twice"]);
    assert_eq!(ledger.bookings().await, 7);
}

async fn a_batch_whose_reply_is_lost_runs_nothing_twice() {
    let ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    let (pool, _taken) = pool_with_one_left(&tap).await;
    let app = routes(just_book).layer(once(&SqlStore::new(pool.clone())).build().unwrap());
    let busy = pool.acquire().await.unwrap();
    let keys = ["a", "b", "c"];
    // Every value starts with its version, and the length of its owner.
    let claims = tap.catch("\x01\x10");
    let lose = async {
        yield_now().await;
        drop(busy);
        claims.await.lose_the_reply().await
    };
    for reply in tokio::join!(join_all(keys.map(|key| submit(&app, key))), lose).0 {
        reply.assert_refused("store-unavailable");
    }
    assert_eq!(ledger.bookings().await, 0);
    for key in keys {
        retry(&app, key).await.assert_booked(key);
    }
    assert_eq!(ledger.bookings().await, 3);
}
