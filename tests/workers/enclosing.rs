//! A lock and the handler or job that it is inside of, or around.

use std::io;

use axum::{Router, routing};
use http::StatusCode;
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Attempt, JobError, LockBuilder, LockError, LockLayer, OnceLayer, Scope};

use crate::support::{Runs, SECOND, builder, post};

const REQUEST: &[(&str, &str)] = &[("x-user", "42"), ("idempotency-key", "k")];

fn lock() -> LockBuilder {
    LockLayer::builder(MemoryStore::new(), Scope::header("x-user"))
}

#[tokio::test(start_paused = true)]
async fn work_in_a_plain_handler_has_its_downstream_id_and_marks_its_effect() {
    let (lock, runs) = (lock().build().unwrap(), Runs::default());
    let counted = runs.clone();
    let handler = async move |attempt: Attempt| {
        let charge = async |inner: Attempt| {
            counted.add();
            inner.effect_begins();
            inner.downstream_id()
        };
        assert_eq!(lock.run_pair(42, 7, charge).await.unwrap(), attempt.downstream_id());
        StatusCode::SERVICE_UNAVAILABLE
    };
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let app = Router::new().route("/", routing::post(handler)).layer(once);
    assert_eq!(post(&app, REQUEST).await, "503");
    assert_eq!((&post(&app, REQUEST).await[..], runs.count()), ("in-doubt", 1));
}

#[tokio::test(start_paused = true)]
async fn a_handler_is_told_that_its_route_holds_the_lock_already() {
    let lock = lock().wait(5 * SECOND).build().unwrap();
    let inner = lock.clone();
    let handler = async move || match inner.run_pair(42, 7, async |_| ()).await {
        Err(LockError::Misconfigured(error)) => assert!(error.to_string().contains("already")),
        other => panic!("{other:?}"),
    };
    let app = Router::new().route("/", routing::post(handler)).layer(lock);
    assert_eq!(post(&app, REQUEST).await, "200");
}

#[tokio::test(start_paused = true)]
async fn a_job_does_not_outlive_the_max_run_of_the_lock_around_it() {
    let lock = lock().max_run(60 * SECOND).build().unwrap();
    let (jobs, debits) = (builder(MemoryStore::new()).build().unwrap(), Runs::default());
    let deliver = || {
        let debits = debits.clone();
        jobs.try_run("debits", "m1", async move |_| {
            sleep(200 * SECOND).await;
            io::Result::Ok(debits.add())
        })
    };
    let ended = lock.run(42, |_| deliver()).await;
    assert!(matches!(ended, Err(LockError::Stopped) | Ok(Err(JobError::InDoubt { .. }))));
    jobs.drain().await;
    assert!(matches!(deliver().await, Err(JobError::InDoubt { .. })));
    assert_eq!(debits.count(), 0);
}
