//! A lock and the handler or job that it is inside of, or around.

use std::io;

use axum::body::Body;
use axum::extract::Request;
use axum::handler::Handler;
use axum::middleware::{Next, from_fn};
use axum::{Router, routing};
use futures_util::FutureExt;
use http::StatusCode;
use tokio::time::{advance, sleep, timeout};
use tower_http::timeout::TimeoutLayer;
use tower_once::store::MemoryStore;
use tower_once::{
    Attempt, JobError, Jobs, LockBuilder, LockError, LockLayer, OnceLayer, Resolution, Scope,
};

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
        StatusCode::TOO_MANY_REQUESTS
    };
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let app = Router::new().route("/", routing::post(handler)).layer(once);
    assert_eq!(post(&app, REQUEST).await, "429");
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

/// A route with its lock inside its `OnceLayer`.
fn guarded<T: 'static>(lock: &LockLayer, handler: impl Handler<T, ()>) -> Router {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).max_run(60 * SECOND);
    Router::new()
        .route("/", routing::post(handler))
        .layer(lock.clone())
        .layer(once.build().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_jobs_effect_is_not_its_handlers() {
    let (jobs, debits) = (builder(MemoryStore::new()).build().unwrap(), Runs::default());
    let counted = debits.clone();
    let app = guarded(&lock().build().unwrap(), async move || {
        let debit = async move |attempt: Attempt| {
            attempt.effect_begins();
            io::Result::Ok(counted.add())
        };
        let is_replay = jobs.try_run("debits", "m1", debit).await.unwrap().replayed;
        if is_replay { StatusCode::OK } else { StatusCode::TOO_MANY_REQUESTS }
    });
    assert_eq!([post(&app, REQUEST).await, post(&app, REQUEST).await], ["429", "200"]);
    assert_eq!(debits.count(), 1);
}

/// A job that takes 100 s, which is past the `max_run` of [`guarded`].
async fn slow_debit(jobs: &Jobs, debits: Runs) {
    let debit = async move |_| {
        sleep(100 * SECOND).await;
        io::Result::Ok(debits.add())
    };
    drop(jobs.try_run("debits", "m1", debit).await);
}

/// Checks that user 42 is kept out for the 100 s of a debit whose caller has `left`.
async fn assert_kept(lock: &LockLayer, debits: &Runs, left: impl Future) {
    tokio::join!(left, sleep(99 * SECOND));
    assert!(matches!(lock.run(42, async |_| ()).await, Err(LockError::Busy)));
    lock.drain().await;
    assert_eq!(lock.run(42, async |_| debits.count()).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_job_keeps_the_lock_of_a_handler_that_is_stopped_or_answers() {
    for (patience, reply) in [(200 * SECOND, "in-doubt"), (SECOND, "200")] {
        let (lock, jobs) = (lock().build().unwrap(), builder(MemoryStore::new()).build().unwrap());
        let debits = Runs::default();
        let counted = debits.clone();
        let app = guarded(&lock, async move || {
            timeout(patience, slow_debit(&jobs, counted)).await.unwrap_err();
        });
        let left = async { assert_eq!(post(&app, REQUEST).await, reply) };
        assert_kept(&lock, &debits, left).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_keeps_a_lock_around_the_router_that_its_handler_is_in() {
    let (lock, jobs) = (lock().build().unwrap(), builder(MemoryStore::new()).build().unwrap());
    let debits = Runs::default();
    let counted = debits.clone();
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let handler = async move || drop(timeout(SECOND, slow_debit(&jobs, counted)).await);
    let inner = Router::new().route("/", routing::post(handler)).layer(once);
    let app = guarded(&lock, async move || post(&inner, REQUEST).await);
    assert_kept(&lock, &debits, post(&app, REQUEST)).await;
}

#[tokio::test(start_paused = true)]
async fn a_handler_keeps_the_lock_outside_a_timeout_that_it_outlives() {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let other = lock().name("other").build().unwrap();
    for is_under_once in [true, false] {
        let (lock, debits) = (lock().build().unwrap(), Runs::default());
        let counted = debits.clone();
        let debit = async move || sleep(100 * SECOND).map(|()| counted.add().to_string()).await;
        let app = Router::new().route("/", routing::post(debit));
        let app = if is_under_once { app.layer(once.clone()) } else { app.layer(other.clone()) };
        let patience = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, SECOND);
        let app = app.layer(patience).layer(lock.clone());
        let left = async { assert_eq!(post(&app, REQUEST).await, "504") };
        assert_kept(&lock, &debits, left).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_a_lock_detached_does_not_outlive_the_grace() {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared());
    let once = once.reconcile("debits", async |_| Ok(Resolution::NoEffect)).build().unwrap();
    let debits = Runs::default();
    let counted = debits.clone();
    let debit = async move || sleep(100 * SECOND).map(|()| counted.add().to_string()).await;
    let patience = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, SECOND);
    let app = Router::new().route("/", routing::post(debit)).layer(lock().build().unwrap());
    assert_eq!(post(&app.layer(patience).layer(once), REQUEST).await, "504");
    sleep(200 * SECOND).await;
    assert_eq!(debits.count(), 0);
}

/// Holds user 42's lock for the next second.
async fn hold(lock: &LockLayer) {
    let lock = lock.clone();
    tokio::spawn(async move { lock.run(42, |_| sleep(SECOND)).await });
    sleep(SECOND / 10).await;
}

#[tokio::test(start_paused = true)]
async fn only_getting_the_same_lock_takes_its_refusal_back() {
    for (second_user, retry, runs) in [(7, "in-doubt", 1), (42, "429", 2)] {
        let (lock, debits) = (lock().build().unwrap(), Runs::default());
        hold(&lock).await;
        let counted = debits.clone();
        let handler = async move || {
            drop(lock.run(42, async |_| ()).await);
            sleep(2 * SECOND).await;
            lock.run(second_user, async |_| counted.add()).await.unwrap();
            StatusCode::TOO_MANY_REQUESTS
        };
        let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
        let app = Router::new().route("/", routing::post(handler)).layer(once);
        assert_eq!(post(&app, REQUEST).await, "429");
        assert_eq!((&post(&app, REQUEST).await[..], debits.count()), (retry, runs));
    }
}

#[tokio::test(start_paused = true)]
async fn a_503_after_a_second_try_for_the_lock_is_in_doubt() {
    let (lock, debits) = (lock().build().unwrap(), Runs::default());
    hold(&lock).await;
    let counted = debits.clone();
    let handler = async move || (StatusCode::SERVICE_UNAVAILABLE, counted.add().to_string());
    let try_twice = from_fn(async |request: Request, next: Next| {
        let (head, _) = request.into_parts();
        let refused = next.clone().run(Request::from_parts(head.clone(), Body::empty())).await;
        assert_eq!(refused.status(), StatusCode::CONFLICT);
        sleep(2 * SECOND).await;
        next.run(Request::from_parts(head, Body::empty())).await
    });
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let app = Router::new().route("/", routing::post(handler));
    let app = app.layer(lock).layer(try_twice).layer(once);
    assert_eq!(post(&app, REQUEST).await, "503");
    assert_eq!((&post(&app, REQUEST).await[..], debits.count()), ("in-doubt", 1));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_body_keeps_the_lock_outside_a_timeout_that_it_outlives() {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let (lock, debits) = (lock().build().unwrap(), Runs::default());
    let counted = debits.clone();
    let handler = async move || {
        sleep(50 * SECOND).await;
        let debit = sleep(50 * SECOND).map(move |()| io::Result::Ok(counted.add().to_string()));
        Body::from_stream(debit.into_stream())
    };
    let patience = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, SECOND);
    let app = Router::new().route("/", routing::post(handler));
    let app = app.layer(once).layer(patience).layer(lock.clone());
    assert_kept(&lock, &debits, post(&app, REQUEST)).await;
}

#[tokio::test(start_paused = true)]
async fn a_job_in_a_router_does_not_outlive_the_max_run_of_the_lock_around_that() {
    let lock = lock().max_run(10 * SECOND).build().unwrap();
    let (jobs, debits) = (builder(MemoryStore::new()).build().unwrap(), Runs::default());
    let counted = debits.clone();
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let handler = async move || slow_debit(&jobs, counted).await;
    let app = Router::new().route("/", routing::post(handler)).layer(once);
    drop(lock.run(42, |_| post(&app, REQUEST)).await);
    sleep(200 * SECOND).await;
    assert_eq!(debits.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_outlives_a_failed_handler_starts_the_cooldown() {
    let lock = lock().cooldown(60 * SECOND).build().unwrap();
    let jobs = builder(MemoryStore::new()).build().unwrap();
    let app = guarded(&lock, async move || {
        timeout(SECOND, slow_debit(&jobs, Runs::default())).await.unwrap_err();
        StatusCode::TOO_MANY_REQUESTS
    });
    assert_eq!(post(&app, REQUEST).await, "429");
    sleep(150 * SECOND).await;
    assert!(matches!(lock.run(42, async |_| ()).await, Err(LockError::CoolingDown { .. })));
}

#[tokio::test(start_paused = true)]
async fn a_plain_run_whose_lease_has_lapsed_still_gets_a_free_lock() {
    let (lock, jobs) = (lock().build().unwrap(), builder(MemoryStore::new()).build().unwrap());
    let job = async move |attempt: Attempt| {
        // As in a pause of the process, the time passes before any renewal can run.
        advance(60 * SECOND).now_or_never();
        assert!(attempt.is_lease_lost());
        lock.run(42, async |_| 7).await
    };
    assert_eq!(jobs.try_run("debits", "m1", job).await.unwrap().value, 7);
}
