//! Transactions, duplicates and locks on one pool.

use std::time::Duration;

use axum::Router;
use axum::middleware::map_response;
use axum::response::Response;
use futures_util::FutureExt;
use sqlx::Connection;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower_once::{LockLayer, Scope};

use super::SqlStore;
use super::ledger::{Gate, Ledger, PAST_THE_LEASE, STORE_TIMEOUT, just_book, once, routes};
use crate::client::{Reply, retry, submit, submit_as};

scenarios!(
    a_hundred_duplicates_of_a_slow_request_hear_in_flight,
    duplicates_that_race_for_the_claim_never_wait_for_the_winner,
    more_requests_than_connections_all_finish,
    a_run_that_waits_its_turn_past_the_lease_keeps_its_claim,
    a_run_that_begins_late_keeps_its_claim,
    a_run_that_gets_no_turn_gives_up_with_the_pool,
    a_begin_cancelled_at_any_point_leaks_nothing,
    a_lock_inside_is_held_until_the_commit,
    only_a_commit_starts_the_cooldown,
    locked_requests_of_many_users_finish_on_one_connection,
);

pub async fn assert_all_in_flight(app: &Router, key: &str) {
    for reply in JoinSet::from_iter((0..100).map(|_| submit(app, key))).join_all().await {
        reply.assert_refused("in-flight");
    }
}

/// The first request goes on only when all have their answer, so none can have waited for it.
async fn a_hundred_duplicates_of_a_slow_request_hear_in_flight() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let app = gate.after_booking().layer(once(&ledger.store).build().unwrap());
    let first = tokio::spawn(submit(&app, "a"));
    gate.wait_for_arrival().await;

    assert_all_in_flight(&app, "a").await;
    sleep(PAST_THE_LEASE).await;
    assert_all_in_flight(&app, "a").await;
    assert_eq!(ledger.bookings().await, 0);

    gate.open();
    first.await.unwrap().assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn duplicates_that_race_for_the_claim_never_wait_for_the_winner() {
    let ledger = Ledger::new(8).await;
    let failing = ledger.app(|_| async { http::StatusCode::BAD_REQUEST });
    for round in 0..10 {
        let (key, gate) = (round.to_string(), Gate::new());
        // Every other race is for a free record, not for an absent one.
        if round % 2 == 1 {
            submit(&failing, &key).await;
        }
        let app = gate.after_booking().layer(once(&ledger.store).build().unwrap());
        let mut racers = JoinSet::from_iter((0..30).map(|_| submit(&app, &key)));
        while racers.len() > 1 {
            racers.join_next().await.unwrap().unwrap().assert_refused("in-flight");
        }
        gate.open();
        racers.join_next().await.unwrap().unwrap().assert_booked(&key);
    }
    assert_eq!(ledger.bookings().await, 10);
}

async fn more_requests_than_connections_all_finish() {
    for connections in [1, 3] {
        let ledger = Ledger::new(connections).await;
        let app = ledger.app(just_book);
        let requests = JoinSet::from_iter((0..60).map(|key| submit(&app, &key.to_string())));
        for reply in requests.join_all().await {
            assert_eq!(reply.status, 200, "{reply:?}");
        }
        assert_eq!(ledger.bookings().await, 60);
    }
}

/// An application whose handler stops at `gate` before it asks for its transaction.
pub fn before_booking(store: &SqlStore, gate: &Gate) -> Router {
    let gate = gate.clone();
    let app = routes(move |run| {
        let gate = gate.clone();
        async move {
            gate.pass().await;
            run.tx.lock().await?;
            Ok::<_, tower_once::TxError>(run.book().await)
        }
    });
    app.layer(once(store).build().unwrap())
}

/// Claims "a", lets "slow" take the only turn, and then has "a" ask for one.
pub async fn queue_behind_a_slow_run(
    store: &SqlStore,
    slow_gate: &Gate,
) -> [tokio::task::JoinHandle<Reply>; 2] {
    let gate = Gate::new();
    let queued = tokio::spawn(submit(&before_booking(store, &gate), "a"));
    gate.wait_for_arrival().await;
    let slow = slow_gate.after_booking().layer(once(store).build().unwrap());
    let slow = tokio::spawn(submit(&slow, "slow"));
    slow_gate.wait_for_arrival().await;
    gate.open();
    [queued, slow]
}

async fn a_run_that_waits_its_turn_past_the_lease_keeps_its_claim() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let [queued, slow] = queue_behind_a_slow_run(&ledger.store, &gate).await;
    sleep(PAST_THE_LEASE).await;
    submit(&ledger.app(just_book), "a").await.assert_refused("in-flight");

    gate.open();
    slow.await.unwrap().assert_booked("slow");
    queued.await.unwrap().assert_booked("a");
    assert_eq!(ledger.bookings().await, 2);
}

async fn a_run_that_begins_late_keeps_its_claim() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let first = tokio::spawn(submit(&before_booking(&ledger.store, &gate), "a"));
    gate.wait_for_arrival().await;
    sleep(PAST_THE_LEASE).await;
    submit(&ledger.app(just_book), "a").await.assert_refused("in-flight");

    gate.open();
    first.await.unwrap().assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_run_that_gets_no_turn_gives_up_with_the_pool() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let options = ledger.pool.options().clone().acquire_timeout(Duration::from_secs(3));
    let store = SqlStore::new(options.connect_lazy(&ledger.database.url).unwrap());
    let [queued, slow] = queue_behind_a_slow_run(&store, &gate).await;
    // On SQLite the answer has to wait for the write lock.
    sleep(Duration::from_secs(5)).await;
    gate.open();
    slow.await.unwrap().assert_booked("slow");
    assert_eq!(queued.await.unwrap().status, 503);

    retry(&ledger.app(just_book), "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 2);
}

async fn a_begin_cancelled_at_any_point_leaks_nothing() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move {
        // Drops the call at its first wait, then at its second, and so on. A quick server can
        // answer before there is any wait, so every other run tries the first again.
        let allowed = if run.number % 2 == 0 { 0 } else { run.number.div_ceil(2) };
        let (mut lock, mut waits) = (Box::pin(run.tx.lock()), 0);
        let has_begun = std::future::poll_fn(|cx| match lock.poll_unpin(cx) {
            std::task::Poll::Pending if waits < allowed => {
                waits += 1;
                std::task::Poll::Pending
            }
            poll => std::task::Poll::Ready(poll.is_ready()),
        });
        (http::StatusCode::BAD_REQUEST, has_begun.await.to_string())
    });
    let mut cancelled = 0;
    for _ in 0..40 {
        cancelled += usize::from(retry(&app, "a").await.body == "false");
        ledger.assert_pool_is_clean().await;
    }
    assert!(cancelled > 0, "no begin was cancelled");
}

fn lock(ledger: &Ledger, wait: Duration) -> LockLayer {
    let builder = LockLayer::builder(ledger.store.clone(), Scope::header("x-user"));
    builder.name("book").wait(wait).store_timeout(STORE_TIMEOUT).build().unwrap()
}

async fn a_lock_inside_is_held_until_the_commit() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let stop = gate.clone();
    let between_lock_and_commit = map_response(move |response: Response| {
        let stop = stop.clone();
        async move {
            stop.pass().await;
            response
        }
    });
    let lock = lock(&ledger, Duration::ZERO);
    let app = routes(just_book).layer(lock.clone()).layer(between_lock_and_commit);
    let first = tokio::spawn(submit(&app.layer(once(&ledger.store).build().unwrap()), "a"));
    gate.wait_for_arrival().await;

    let other = Router::new().route("/", axum::routing::post(|| async {})).layer(lock);
    submit(&other, "b").await.assert_refused("busy");
    gate.open();
    first.await.unwrap().assert_booked("a");
    assert_eq!(submit(&other, "b").await.status, 200);
}

async fn only_a_commit_starts_the_cooldown() {
    let ledger = Ledger::new(2).await;
    let app = routes(|run| async move {
        let response = run.book().await;
        if run.number == 0 {
            std::mem::forget(run.tx.lock().await.unwrap().begin().await.unwrap());
        }
        response
    });
    let lock = LockLayer::builder(ledger.store.clone(), Scope::header("x-user")).name("book");
    let lock = lock.cooldown(Duration::from_secs(600)).store_timeout(STORE_TIMEOUT);
    let app = app.layer(lock.build().unwrap()).layer(once(&ledger.store).build().unwrap());
    submit(&app, "a").await.assert_refused("store-unavailable");
    submit(&app, "a").await.assert_booked("a");
    submit(&app, "b").await.assert_refused("cooling-down");
    assert_eq!(ledger.bookings().await, 1);
}

async fn locked_requests_of_many_users_finish_on_one_connection() {
    let ledger = Ledger::new(1).await;
    let app = routes(just_book).layer(lock(&ledger, Duration::from_secs(100)));
    let app = app.layer(once(&ledger.store).build().unwrap());
    let requests = (0..30).map(|key| submit_as(&app, &(key % 5).to_string(), &key.to_string()));
    let replies = timeout(Duration::from_secs(100), JoinSet::from_iter(requests).join_all()).await;
    for reply in replies.expect("the pool is deadlocked") {
        assert_eq!(reply.status, 200, "{reply:?}");
    }
    assert_eq!(ledger.bookings().await, 30);
}
