//! Handlers that do not keep to the transactional mode's rules.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::body::Body;
use axum::routing::{post, put};
use axum::{Extension, Router};
use http::{Request, StatusCode};
use sqlx::Executor;
use tower::ServiceExt;
use tower_http::catch_panic::CatchPanicLayer;
use tower_once::{Attempt, Completion, JobError, Outcome, Tx};

use super::Db;
use super::completions::jobs;
use super::crashes::kill_when_ready;
use super::ledger::{Ledger, book, just_book, once};
use crate::client::{retry, submit};
use crate::log::Log;

scenarios!(
    a_500_or_a_panic_without_the_tx_is_in_doubt,
    a_success_without_the_tx_is_in_doubt,
    taking_the_tx_or_stating_done_is_enough,
    a_request_without_a_key_is_told_so,
    a_503_that_was_rolled_back_frees_the_key,
    a_stated_unknown_is_rolled_back_and_in_doubt,
    a_downstream_id_pins_the_payload,
    a_crash_pins_the_payload,
    a_second_lock_under_a_guard_is_named_in_the_log,
);

async fn a_500_or_a_panic_without_the_tx_is_in_doubt() {
    let (ledger, runs) = (Ledger::new(2).await, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&runs);
    let handler = async move |key: String| {
        counter.fetch_add(1, SeqCst);
        key.parse::<StatusCode>().expect("the handler's own panic")
    };
    let app = Router::new().route("/", post(handler)).layer(once(&ledger.store).build().unwrap());
    let app = app.layer(CatchPanicLayer::new());
    for key in ["500", "panic"] {
        assert_eq!(submit(&app, key).await.status, 500);
        retry(&app, key).await.assert_refused("in-doubt");
    }
    assert_eq!(runs.load(SeqCst), 2);
}

async fn a_success_without_the_tx_is_in_doubt() {
    let (ledger, log, runs) = (Ledger::new(2).await, Log::default(), Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&runs);
    let app =
        Router::new().route("/", post(async move || counter.fetch_add(1, SeqCst).to_string()));
    let (app, jobs) = (app.layer(once(&ledger.store).build().unwrap()), jobs(&ledger.store));
    for _ in 0..2 {
        log.during(submit(&app, "a")).await.assert_refused("in-doubt");
        let counter = Arc::clone(&runs);
        let job =
            jobs.try_run("queue", "a", async move |_| anyhow::Ok(counter.fetch_add(1, SeqCst)));
        assert!(matches!(job.await, Err(JobError::InDoubt { .. })));
    }
    assert_eq!(runs.load(SeqCst), 2);
    log.assert_has("without its `Tx` or `Completion`").await;
}

async fn taking_the_tx_or_stating_done_is_enough() {
    let ledger = Ledger::new(2).await;
    let handlers =
        [("taken", post(async |_: Tx<Db>| ())), ("stated", post(async || (Outcome::Done, ())))];
    for (key, handler) in handlers {
        let app = Router::new().route("/", handler).layer(once(&ledger.store).build().unwrap());
        for is_replay in [false, true] {
            let reply = submit(&app, key).await;
            assert_eq!((reply.status.as_u16(), reply.is_replay), (200, is_replay), "{key}");
        }
    }
}

async fn a_request_without_a_key_is_told_so() {
    let ledger = Ledger::new(1).await;
    for handler in [put(async |_: Tx<Db>| ()), put(async |_: Completion| ())] {
        let app = Router::new().route("/", handler).layer(once(&ledger.store).build().unwrap());
        let request = Request::put("/").header("x-user", "user").body(Body::empty());
        let response = app.oneshot(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 400);
        let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        assert!(String::from_utf8_lossy(&body).contains("key-missing"));
    }
}

async fn a_503_that_was_rolled_back_frees_the_key() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move {
        let status = if run.number == 0 { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK };
        (status, run.book().await)
    });
    assert_eq!(submit(&app, "a").await.status, 503);
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_stated_unknown_is_rolled_back_and_in_doubt() {
    let ledger = Ledger::new(1).await;
    let app = ledger.app(|run| async move {
        assert_eq!(run.number, 0);
        (StatusCode::GATEWAY_TIMEOUT, Extension(Outcome::Unknown), run.book().await)
    });
    assert_eq!(submit(&app, "a").await.status, 504);
    retry(&app, "a").await.assert_refused("in-doubt");
    assert_eq!(ledger.bookings().await, 0);
    ledger.assert_pool_is_clean().await;
}

/// Posts the key "a" with `body`, until it is no longer in flight. Gives the status and the body.
async fn post_a(app: &Router, body: &'static str) -> (u16, String) {
    testbed::eventually("the key is no longer in flight", async || {
        let request = Request::post("/").header("x-user", "user").header("idempotency-key", "a");
        let response = app.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap();
        let status = response.status().as_u16();
        let text = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
        let text = String::from_utf8(text.into()).unwrap();
        (!text.contains("in-flight")).then_some((status, text))
    })
    .await
}

async fn a_downstream_id_pins_the_payload() {
    let (ledger, runs) = (Ledger::new(2).await, Arc::new(AtomicUsize::new(0)));
    let counter = Arc::clone(&runs);
    let handler = async move |attempt: Attempt, tx: Tx<Db>, cents: String| {
        book(&mut tx.lock().await.unwrap(), &cents).await.unwrap();
        let is_first = counter.fetch_add(1, SeqCst) == 0;
        let status = if is_first { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::OK };
        (status, attempt.downstream_id())
    };
    let app = Router::new().route("/", post(handler)).layer(once(&ledger.store).build().unwrap());
    let (status, id) = post_a(&app, "100").await;
    assert_eq!(status, 504);
    let other = post_a(&app, "101").await;
    assert!(other.1.contains("key-reused"), "{other:?}");
    assert_eq!(post_a(&app, "100").await, (200, id));
    assert_eq!((runs.load(SeqCst), ledger.bookings().await), (2, 1));
}

async fn a_crash_pins_the_payload() {
    let ledger = Ledger::new(2).await;
    kill_when_ready(&ledger.database.url, "before");
    tokio::time::sleep(super::ledger::PAST_THE_LEASE).await;
    let app = ledger.app(just_book);
    let other = post_a(&app, "other").await;
    assert!(other.1.contains("key-reused"), "{other:?}");
    retry(&app, "a").await.assert_booked("a");
    assert_eq!(ledger.bookings().await, 1);
}

async fn a_second_lock_under_a_guard_is_named_in_the_log() {
    let (ledger, log) = (Ledger::new(1).await, Log::default());
    let seen = log.clone();
    let app = ledger.app(move |run| {
        let seen = seen.clone();
        async move {
            let mut guard = run.tx.lock().await.unwrap();
            tokio::select! {
                _ = run.tx.lock() => panic!("two holders have the connection"),
                () = seen.assert_has("`Tx::lock` is waiting") => guard.execute("SELECT 1").await.unwrap(),
            };
            drop(guard);
            run.book().await
        }
    });
    log.during(submit(&app, "a")).await.assert_booked("a");
}
