//! Every run of a submit gets the same value from a step.

use std::fmt::Debug;
use std::io;
use std::sync::Arc;

use axum::Router;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{StepError, Steps};

use super::ledger::Ledger;
use super::{listed, on, retry_after};
use crate::faulty::{Fault, Faulty};
use crate::kit::{SECOND, keyed};

/// What a first run and a resumed run get from a step that returns `value`.
async fn seen_by_two_runs<T>(value: T) -> Vec<String>
where
    T: Serialize + DeserializeOwned + Debug + Clone + Send + Sync + 'static,
{
    let (ledger, seen) = (Ledger::default(), Arc::new(Mutex::new(Vec::new())));
    let (effects, sink) = (ledger.clone(), Arc::clone(&seen));
    let handler = async move |steps: Steps| {
        let price = async |id| effects.book("price", id, "").await.map(|_| value);
        let got = steps.step("price").repeatable().run(price).await;
        sink.lock().push(got.map_or_else(|error| error.to_string(), |got| format!("{got:?}")));
        StatusCode::INTERNAL_SERVER_ERROR
    };
    let once = on(&MemoryStore::new()).resumable().build().unwrap();
    let app = Router::new().fallback(handler).layer(once);
    for _ in 0..2 {
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
    }
    assert_eq!(ledger.names(), "price");
    seen.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn the_first_run_gets_what_a_resumed_run_gets() {
    assert_eq!(seen_by_two_runs(9.790_000_000_000_001).await, ["9.790000000000001"; 2]);
    assert_eq!(seen_by_two_runs(Some(None::<u8>)).await, ["None"; 2]);
    assert_eq!(seen_by_two_runs(Some(f64::INFINITY)).await, ["None"; 2]);
    assert_eq!(seen_by_two_runs(u128::MAX).await, [u128::MAX.to_string(), u128::MAX.to_string()]);
}

#[tokio::test(start_paused = true)]
async fn a_value_that_cannot_be_read_back_fails_on_the_first_run() {
    for value in [f64::INFINITY, f64::NAN] {
        let seen = seen_by_two_runs(value).await;
        assert!(
            seen[0].contains("cannot be read back") && seen[1].contains("step_done"),
            "{seen:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_value_the_handler_did_not_wait_for_leaves_the_submit_unfinished() {
    let (memory, ledger) = (MemoryStore::new(), Ledger::default());
    let store = Faulty::over(Arc::new(memory.clone()));
    let (link, effects) = (store.clone(), ledger.clone());
    let handler = async move |steps: Steps, headers: HeaderMap| {
        let charge = steps.step("charge").run(async |id| -> io::Result<_> {
            if headers.contains_key("x-do") {
                link.set(Fault::Delay(SECOND * 3 / 4));
            }
            effects.book("charge", id, "").await
        });
        let Ok(charge) = timeout(SECOND / 2, charge).await else { return Ok(StatusCode::ACCEPTED) };
        charge?;
        effects.follow(&steps, "receipt", "").await?;
        Ok::<_, StepError>(StatusCode::CREATED)
    };
    let app = Router::new().fallback(handler).layer(on(&store).resumable().build().unwrap());
    let first = keyed().doing("slow").send(&app).await;
    assert_eq!((&*first.summary(), retry_after(&first)), ("500 in-doubt", Some(1)));
    sleep(SECOND).await;
    assert_eq!(listed(&on(&memory).build().unwrap()).await[0].steps().finished(), ["charge"]);
    assert_eq!(keyed().send(&app).await, "201 ");
    assert_eq!(ledger.names(), "charge receipt");
}
