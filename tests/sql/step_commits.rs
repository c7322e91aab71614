//! Several transactions on one record, each of which commits a step and leaves the record pending.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::routing::post;
use tower_once::{BoxError, StepError, Steps, Tx};

use super::Db;
use super::ledger::{Ledger, book, once};
use crate::client::{retry, submit};

scenarios!(a_transaction_follows_the_commit_and_the_rollback_of_a_step);

async fn a_transaction_follows_the_commit_and_the_rollback_of_a_step() {
    let (ledger, runs) = (Ledger::new(1).await, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&runs);
    let handler = async move |steps: Steps| {
        for name in ["first", "second", "third"] {
            let counter = &counter;
            let step = steps.step(name).transaction(|tx: Tx<Db>| async move {
                book(&mut *tx.lock().await?, name).await?;
                let is_second_call = counter.fetch_add(1, SeqCst) == 1;
                if is_second_call { Err(BoxError::from("it failed")) } else { Ok(name.repeat(99)) }
            });
            step.await?;
        }
        Ok::<_, StepError>("booked a")
    };
    let layer = once(&ledger.store).non_transactional().resumable().build().unwrap();
    let app = Router::new().route("/", post(handler)).layer(layer);
    submit(&app, "a").await.assert_refused("in-doubt");
    assert_eq!(ledger.bookings().await, 1);
    retry(&app, "a").await.assert_booked("a");
    assert_eq!((runs.load(SeqCst), ledger.bookings().await), (4, 3));
    ledger.assert_pool_is_clean().await;
}
