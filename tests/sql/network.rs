//! Transactions on a server: other instances, lost statements, and the server's own crash.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;
use std::time::Duration;

use axum::Router;
use sqlx::pool::PoolOptions;
use sqlx::{Executor, Pool};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower_once::store::{Store, conformance};

use super::crashes::start_victim;
use super::database::Database;
use super::ledger::{Gate, Ledger, PAST_THE_LEASE, just_book, once, routes};
use super::sharing::{assert_all_in_flight, before_booking, queue_behind_a_slow_run};
use super::stores::{HOUR, claim};
use super::{BEGIN, Db, Server, SqlStore, UNUSUAL_SESSION};
use crate::client::{retry, submit};
use crate::tap::Tap;

scenarios!(
    another_instance_sees_an_open_transaction_past_its_lease,
    instances_that_race_for_the_claim_never_wait_for_the_winner,
    a_run_that_was_taken_over_while_it_queued_books_nothing,
    a_handler_that_waits_before_it_begins_holds_no_connection,
    strict_snapshots_and_another_time_zone_change_nothing,
    calls_that_are_abandoned_at_any_moment_cost_no_connection,
    a_commit_that_never_arrives_is_not_a_success,
    a_lost_commit_reply_is_replayed_to_the_retry,
    a_commit_that_lands_after_a_kill_is_replayed,
    a_commit_that_dies_with_its_process_is_booked_by_the_retry,
    a_begin_that_lands_after_it_was_cancelled_leaks_nothing,
    a_crash_of_the_database_keeps_what_was_answered_and_no_more,
);

fn instance(store: &SqlStore) -> Router {
    routes(just_book).layer(once(store).build().unwrap())
}

async fn another_instance_sees_an_open_transaction_past_its_lease() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let app = gate.after_booking().layer(once(&ledger.store).build().unwrap());
    let first = tokio::spawn(submit(&app, "a"));
    gate.wait_for_arrival().await;

    let other = instance(&ledger.database.store(2).await);
    sleep(PAST_THE_LEASE).await;
    assert_all_in_flight(&other, "a").await;
    submit(&other, "b").await.assert_booked("b");

    gate.open();
    first.await.unwrap().assert_booked("a");
    assert!(submit(&other, "a").await.is_replay);
    assert_eq!(ledger.bookings().await, 2);
}

async fn instances_that_race_for_the_claim_never_wait_for_the_winner() {
    let ledger = Ledger::new(1).await;
    let failing = ledger.app(|_| async { http::StatusCode::BAD_REQUEST });
    let stores = Vec::from_iter((0..8).map(|_| SqlStore::new(ledger.database.pool(2))));
    for round in 0..30 {
        let (key, gate) = (round.to_string(), Gate::new());
        if round % 2 == 1 {
            submit(&failing, &key).await;
        }
        let apps = stores.iter().map(|s| gate.after_booking().layer(once(s).build().unwrap()));
        let mut racers = JoinSet::from_iter(apps.map(|app| submit(&app, &key)));
        while racers.len() > 1 {
            racers.join_next().await.unwrap().unwrap().assert_refused("in-flight");
        }
        gate.open();
        racers.join_next().await.unwrap().unwrap().assert_booked(&key);
    }
    assert_eq!(ledger.bookings().await, 30);
}

async fn a_run_that_was_taken_over_while_it_queued_books_nothing() {
    let (ledger, gate) = (Ledger::new(2).await, Gate::new());
    let [queued, slow] = queue_behind_a_slow_run(&ledger.store, &gate).await;
    // With no connection to spare, the run in the queue cannot renew its lease.
    let spare = ledger.pool.acquire().await.unwrap();
    retry(&instance(&ledger.database.store(2).await), "a").await.assert_booked("a");
    drop(spare);

    gate.open();
    slow.await.unwrap().assert_booked("slow");
    assert_eq!(queued.await.unwrap().status, 503);
    assert!(submit(&ledger.app(just_book), "a").await.is_replay);
    assert_eq!(ledger.bookings().await, 2);
    ledger.assert_pool_is_clean().await;
}

async fn a_handler_that_waits_before_it_begins_holds_no_connection() {
    let (ledger, gate) = (Ledger::new(1).await, Gate::new());
    let first = tokio::spawn(submit(&before_booking(&ledger.store, &gate), "a"));
    gate.wait_for_arrival().await;
    ledger.assert_pool_is_clean().await;
    gate.open();
    first.await.unwrap().assert_booked("a");
}

async fn strict_snapshots_and_another_time_zone_change_nothing() {
    let (ledger, gate) = (Ledger::new(1).await, Gate::new());
    let options = PoolOptions::<Db>::new().after_connect(|connection, _| {
        Box::pin(async { connection.execute(UNUSUAL_SESSION).await.map(drop) })
    });
    let store = SqlStore::new(options.connect_lazy(&ledger.database.url).unwrap());
    conformance::run(store.clone()).await;

    // The record is renewed from other connections before the transaction begins.
    let first = tokio::spawn(submit(&before_booking(&store, &gate), "a"));
    gate.wait_for_arrival().await;
    sleep(PAST_THE_LEASE).await;
    gate.open();
    first.await.unwrap().assert_booked("a");

    let write = claim(0, HOUR);
    store.insert(write.clone()).await.unwrap();
    let left = ledger.store.read(write.id).await.unwrap().unwrap().ttl;
    assert!((HOUR / 2..=HOUR).contains(&left), "{left:?}");
}

/// Otherwise reconnecting keeps a busy server busy, and it never catches up.
async fn calls_that_are_abandoned_at_any_moment_cost_no_connection() {
    let ledger = Ledger::new(1).await;
    let opened = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&opened);
    let options = PoolOptions::new().max_connections(2).after_connect(move |_, _| {
        counter.fetch_add(1, SeqCst);
        Box::pin(async { Ok(()) })
    });
    let store = SqlStore::new(options.connect_lazy(&ledger.database.url).unwrap());
    let (id, mut abandoned) = (claim(0, HOUR).id, 0);
    for waits in (1..4).cycle().take(150) {
        let (mut read, mut polls) = (store.read(id), 0);
        let finished = poll_fn(|cx| {
            polls += 1;
            // Leaves at once after the last poll, wherever the call has got to.
            if polls == waits {
                cx.waker().wake_by_ref();
            }
            if polls > waits { Poll::Ready(false) } else { read.as_mut().poll(cx).map(|_| true) }
        });
        abandoned += usize::from(!finished.await);
    }
    assert_eq!(store.read(id).await.unwrap(), None);
    assert!(abandoned >= 20 && opened.load(SeqCst) <= 2, "{abandoned} cost {opened:?}");
}

async fn a_commit_that_never_arrives_is_not_a_success() {
    interrupt_the_commit(false).await;
}

async fn a_lost_commit_reply_is_replayed_to_the_retry() {
    interrupt_the_commit(true).await;
}

async fn interrupt_the_commit(lands: bool) {
    let ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    let app = instance(&SqlStore::new(Pool::connect_lazy(&tap.url).unwrap()));
    let commit = tap.catch("COMMIT");
    let first = tokio::spawn(submit(&app, "a"));
    let commit = commit.await;
    assert!(!first.is_finished());
    if lands {
        commit.lose_the_reply().await
    } else {
        drop(commit)
    }

    let first = first.await.unwrap();
    // The record tells the layer what became of the commit.
    if lands {
        first.assert_booked("a")
    } else {
        first.assert_refused("store-unavailable")
    }
    assert_eq!(ledger.bookings().await, i64::from(lands));
    let reply = retry(&app, "a").await;
    reply.assert_booked("a");
    assert_eq!((reply.is_replay, ledger.bookings().await), (lands, 1));
}

async fn a_commit_that_lands_after_a_kill_is_replayed() {
    kill_inside_the_commit(true).await;
}

async fn a_commit_that_dies_with_its_process_is_booked_by_the_retry() {
    kill_inside_the_commit(false).await;
}

async fn kill_inside_the_commit(lands: bool) {
    let ledger = Ledger::new(2).await;
    let tap = Tap::before(&ledger.database.url).await;
    let commit = tap.catch("COMMIT");
    let mut victim = start_victim(&tap.url, "after");
    let commit = commit.await;
    victim.kill();

    // While the commit may yet land, nobody takes the record over.
    let app = ledger.app(just_book);
    sleep(PAST_THE_LEASE).await;
    assert_all_in_flight(&app, "a").await;
    if lands {
        commit.lose_the_reply().await
    } else {
        drop(commit)
    }

    let reply = retry(&app, "a").await;
    reply.assert_booked("a");
    assert_eq!((reply.is_replay, ledger.bookings().await), (lands, 1));
}

async fn a_begin_that_lands_after_it_was_cancelled_leaks_nothing() {
    // The second is in the marker's statement, and in none of a claim's.
    for statement in [BEGIN, "SET value = ", "SAVEPOINT"] {
        cancel_the_begin_at(statement).await;
    }
}

async fn cancel_the_begin_at(statement: &'static str) {
    let mut ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    ledger.pool = PoolOptions::new().max_connections(1).connect_lazy(&tap.url).unwrap();
    ledger.store = SqlStore::new(ledger.pool.clone());
    let (cancel, cancelled) = (Gate::new(), Gate::new());
    let gates = (cancel.clone(), cancelled.clone());
    let app = ledger.app(move |run| {
        let (cancel, cancelled) = gates.clone();
        async move {
            tokio::select! {
                _ = run.tx.lock() => panic!("the transaction began"),
                () = cancel.pass() => cancelled.pass().await,
            }
            run.booked()
        }
    });
    let begin = tap.catch(statement);
    let first = tokio::spawn(submit(&app, "a"));
    let begin = begin.await;
    cancel.open();
    cancelled.wait_for_arrival().await;
    begin.release().await;
    cancelled.open();

    first.await.unwrap().assert_refused("store-unavailable");
    retry(&ledger.app(just_book), "a").await.assert_booked("a");
    timeout(Duration::from_secs(60), ledger.assert_pool_is_clean()).await.unwrap();
}

async fn a_crash_of_the_database_keeps_what_was_answered_and_no_more() {
    let server = Server::start().await;
    let (ledger, gate) = (Ledger::within(Database::at(server.url()), 3).await, Gate::new());
    let app = ledger.app(just_book);
    submit(&app, "answered").await.assert_booked("answered");
    let slow = gate.after_booking().layer(once(&ledger.store).build().unwrap());
    let open = tokio::spawn(submit(&slow, "open"));
    gate.wait_for_arrival().await;

    server.restart().await;
    gate.open();
    open.await.unwrap().assert_refused("store-unavailable");
    assert_eq!(ledger.bookings().await, 1);

    assert!(retry(&app, "answered").await.is_replay);
    retry(&app, "open").await.assert_booked("open");
    assert_eq!(ledger.bookings().await, 2);
}
