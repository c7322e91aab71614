//! Connections that the application has returned to the pool with a transaction still open.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use sqlx::{Connection, Executor};
use tower_once::store::{Store, Write, Written};

use super::ledger::{Gate, Ledger, just_book, once};
use super::sharing::before_booking;
use super::stores::{HOUR, claim, id};
use super::{LEFT_OPEN, SqlStore};
use crate::client::submit;

scenarios!(
    a_claim_is_committed_before_the_handler_runs,
    a_swap_is_committed_and_a_read_sees_only_what_is,
    a_transaction_does_not_commit_what_was_left_open,
    a_transaction_that_sqlx_still_counts_is_rolled_back,
);

/// Leaves the pool's only connection in the state that `statements` make.
async fn leave_open(ledger: &Ledger, statements: &'static str) {
    let result = ledger.pool.execute(statements).await;
    assert_eq!(result.is_err(), statements.ends_with("1 / 0"), "{result:?}");
}

async fn a_claim_is_committed_before_the_handler_runs() {
    for statements in LEFT_OPEN {
        let (ledger, runs) = (Ledger::new(1).await, Arc::new(AtomicUsize::new(0)));
        let app = |store: &SqlStore| {
            let runs = Arc::clone(&runs);
            let app = Router::new().fallback(async move || runs.fetch_add(1, SeqCst).to_string());
            app.layer(once(store).non_transactional().build().unwrap())
        };
        leave_open(&ledger, statements).await;
        assert_eq!(submit(&app(&ledger.store), "a").await.status, 200, "{statements}");

        // As after a restart, whatever was not committed is gone.
        ledger.pool.close().await;
        assert!(submit(&app(&ledger.database.store(1).await), "a").await.is_replay, "{statements}");
        assert_eq!((runs.load(SeqCst), ledger.bookings().await), (1, 0), "{statements}");
    }
}

async fn a_swap_is_committed_and_a_read_sees_only_what_is() {
    for statements in LEFT_OPEN {
        let ledger = Ledger::new(1).await;
        let (first, other) = (claim(0, HOUR), ledger.database.store(1).await);
        other.insert(first.clone()).await.unwrap();

        leave_open(&ledger, statements).await;
        let swapped = ledger.store.swap(first.value, Write::new(id(0), "new".into(), HOUR)).await;
        assert_eq!(swapped.unwrap(), Written::Applied, "{statements}");
        assert_eq!(other.read(id(0)).await.unwrap().unwrap().value, "new", "{statements}");

        leave_open(&ledger, "BEGIN; DELETE FROM tower_once").await;
        assert!(ledger.store.read(id(0)).await.unwrap().is_some(), "{statements}");
    }
}

async fn a_transaction_does_not_commit_what_was_left_open() {
    for statements in LEFT_OPEN {
        let (ledger, gate) = (Ledger::new(1).await, Gate::new());
        let reply = tokio::spawn(submit(&before_booking(&ledger.store, &gate), "a"));
        gate.wait_for_arrival().await;
        leave_open(&ledger, statements).await;
        gate.open();
        reply.await.unwrap().assert_booked("a");
        assert_eq!(ledger.bookings().await, 1, "{statements}");
    }
}

async fn a_transaction_that_sqlx_still_counts_is_rolled_back() {
    let ledger = Ledger::new(1).await;
    std::mem::forget(ledger.pool.acquire().await.unwrap().begin().await.unwrap());
    submit(&ledger.app(just_book), "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}
