//! `LockLayer::run` and `run_pair`.

use std::future::pending;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use axum::{Router, routing};
use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tower_once::store::{MemoryStore, Store};
use tower_once::{
    AnyFailure, Attempt, JobError, JobFailure, LockBuilder, LockError, LockLayer, Scope,
};

use crate::support::{AMPLE, AnyStore, Runs, SECOND, builder, doubts, on_servers, post};

on_servers!(workers_and_routes_lose_no_debit, opposite_transfers_all_finish);

fn user() -> Scope {
    Scope::header("x-user")
}

fn lock_on(store: impl Store, scope: Scope) -> LockBuilder {
    LockLayer::builder(store, scope).store_timeout(AMPLE)
}

fn lock() -> LockBuilder {
    lock_on(MemoryStore::new(), user())
}

fn routes(lock: &LockLayer) -> Router {
    Router::new().route("/", routing::post(async || ())).layer(lock.clone())
}

async fn try_lock(lock: &LockLayer, user: &str) -> Result<(), LockError> {
    lock.run(user, async |_| ()).await
}

/// Loses an update unless something keeps the callers apart.
async fn add(balance: &AtomicI64, amount: i64) {
    let before = balance.load(SeqCst);
    sleep(Duration::from_millis(2)).await;
    balance.store(before + amount, SeqCst);
}

async fn workers_and_routes_lose_no_debit(store: AnyStore) {
    let instance = || lock_on(store.clone(), user()).wait(AMPLE).build().unwrap();
    let (worker, balance) = (instance(), Arc::new(AtomicI64::new(60)));
    let shared = Arc::clone(&balance);
    let debit = routing::post(async move || add(&shared, -1).await);
    let app = Router::new().route("/", debit).layer(instance());
    let (answers, results) = tokio::join!(
        join_all((0..30).map(|_| post(&app, &[("x-user", "42")]))),
        join_all((0..30).map(|_| worker.run(42, |_| add(&balance, -1)))),
    );
    assert!(answers.iter().all(|answer| answer == "200"), "{answers:?}");
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!(balance.load(SeqCst), 0);
}

async fn opposite_transfers_all_finish(store: AnyStore) {
    let instances = [(); 2].map(|()| lock_on(store.clone(), user()).wait(AMPLE).build().unwrap());
    let balances = [100, 100, 100].map(AtomicI64::new);
    let pairs = [(0, 1), (1, 0), (1, 2), (2, 0), (0, 2), (1, 1), (0, 1)].repeat(3);
    let transfers = pairs.into_iter().enumerate().map(|(turn, (from, to))| {
        let balances = &balances;
        instances[turn % 2].run_pair(from, to, async move |_| {
            add(&balances[from], -1).await;
            add(&balances[to], 1).await;
        })
    });
    join_all(transfers).await.into_iter().for_each(Result::unwrap);
    assert_eq!(balances.map(AtomicI64::into_inner), [97, 100, 103]);
}

#[tokio::test]
async fn it_takes_the_lock_of_the_routes_under_every_scope() {
    let function = || Scope::from_fn(|head| head.headers.contains_key("x-user").then_some(42));
    let cases = [
        (user(), false, "42"),
        (function(), false, "42"),
        (Scope::cookie("id"), false, "42"),
        (Scope::host(), false, "a.example"),
        (Scope::shared(), false, "all"),
        (user(), true, "42"),
        (Scope::header("x-other").or(function()), true, "42"),
        (Scope::host().and(user()), false, "a.example/42"),
        (Scope::host().and(Scope::cookie("id")), true, "a.example/42"),
    ];
    let headers = [("x-user", "42"), ("cookie", "id=42"), ("host", "A.example:443")];
    for (scope, by_user_id, id) in cases {
        let lock = lock_on(MemoryStore::new(), scope.clone());
        let lock = if by_user_id { lock.by_user_id() } else { lock }.build().unwrap();
        let app = routes(&lock);
        assert_eq!(lock.run(id, |_| post(&app, &headers)).await.unwrap(), "busy", "{scope:?}");
        assert_eq!(post(&app, &headers).await, "200");
    }
}

#[tokio::test]
async fn a_lock_that_might_exclude_nobody_is_refused() {
    let cases = [
        (user().or(Scope::cookie("id")), false, "42", "by_user_id"),
        (Scope::host().and(Scope::cookie("id")), false, "a.example/42", "by_user_id"),
        (Scope::host().and(user()), true, "42", "user"),
        (Scope::host().and(user()), true, "A.example/42", "user"),
        (Scope::shared(), false, "42", "user"),
        (Scope::shared(), true, "42", "user"),
        (user(), true, "", "user"),
        (user(), false, " 42", "user"),
    ];
    for (scope, by_user_id, id, setting) in cases {
        let lock = lock_on(MemoryStore::new(), scope);
        let lock = if by_user_id { lock.by_user_id() } else { lock }.build().unwrap();
        let error = lock.run(id, async |_| panic!("it ran")).await.unwrap_err();
        assert!(!error.should_requeue());
        assert!(error.to_string().starts_with(&format!("`{setting}` must")), "{id:?}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_cooldown_is_shared_with_the_routes() {
    let lock = lock().cooldown(30 * SECOND).build().unwrap();
    let app = routes(&lock);
    try_lock(&lock, "42").await.unwrap();
    assert_eq!(post(&app, &[("x-user", "42")]).await, "cooling-down");
    assert_eq!(post(&app, &[("x-user", "7")]).await, "200");
    let refused = try_lock(&lock, "7").await.unwrap_err();
    assert!(matches!(refused, LockError::CoolingDown { time_left, .. } if time_left > 29 * SECOND));
    sleep(31 * SECOND).await;
    try_lock(&lock, "42").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_refused_pair_leaves_the_other_user_free() {
    for (taken, other) in [("a", "b"), ("b", "a")] {
        let lock = lock().cooldown(30 * SECOND).build().unwrap();
        try_lock(&lock, taken).await.unwrap();
        let refused = lock.run_pair("a", "b", async |_| panic!("it ran")).await.unwrap_err();
        assert!(refused.should_requeue());
        try_lock(&lock, other).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn both_leases_are_renewed_until_max_run() {
    let lock = lock().max_run(300 * SECOND).build().unwrap();
    let (stopped, ()) = tokio::join!(lock.run_pair("a", "b", |_| pending::<()>()), async {
        sleep(200 * SECOND).await;
        for user in ["a", "b"] {
            assert!(matches!(try_lock(&lock, user).await, Err(LockError::Busy)));
        }
    });
    assert!(matches!(stopped.unwrap_err().into_failure(), JobFailure::Unknown(LockError::Stopped)));
    lock.run_pair("a", "b", async |_| ()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_panic_or_a_dropped_future_releases_the_lock() {
    let lock = lock().build().unwrap();
    let panics = lock.run("42", async |_| panic!("in the work"));
    AssertUnwindSafe(panics).catch_unwind().await.unwrap_err();
    timeout(SECOND, lock.run("42", |_| pending::<()>())).await.unwrap_err();
    lock.drain().await;
    try_lock(&lock, "42").await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_lock_inside_itself_is_refused_at_once() {
    let lock = lock().wait(AMPLE).build().unwrap();
    let inner = lock.run("42", |_| try_lock(&lock, "42")).await.unwrap();
    assert!(inner.unwrap_err().to_string().contains("already"));
    lock.run("42", |_| try_lock(&lock, "7")).await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_job_that_outlives_its_caller_keeps_the_lock_around_it() {
    let (lock, jobs) = (lock().build().unwrap(), builder(MemoryStore::new()).build().unwrap());
    let job = async |_| io::Result::Ok(sleep(100 * SECOND).map(|()| 7).await);
    timeout(SECOND, lock.run("42", |_| jobs.try_run("debits", "m1", job))).await.unwrap_err();
    sleep(90 * SECOND).await;
    assert!(matches!(try_lock(&lock, "42").await, Err(LockError::Busy)));
    jobs.drain().await;
    lock.drain().await;
    try_lock(&lock, "42").await.unwrap();
}

#[tokio::test]
async fn a_resumable_job_has_its_steps_under_the_lock_and_outlives_a_busy_one() {
    let lock = lock().build().unwrap();
    let jobs = builder(MemoryStore::new()).resumable().build().unwrap();
    let (quotes, debits) = (Runs::default(), Runs::default());
    let deliver = || {
        let (jobs, lock, quotes, debits) =
            (jobs.clone(), lock.clone(), quotes.clone(), debits.clone());
        let job = async move |attempt: Attempt| -> Result<usize, AnyFailure> {
            attempt.steps().step("quote").run(async |_| io::Result::Ok(quotes.add())).await?;
            let debit = async |inner: Attempt| {
                assert_eq!(inner.downstream_id(), attempt.downstream_id());
                inner.steps().step("debit").run(async |_| io::Result::Ok(debits.add())).await
            };
            Ok(lock.run("42", debit).await??)
        };
        tokio::spawn(async move { jobs.try_run("debits", "m1", job).await })
    };
    let refused = lock.run("42", |_| deliver()).await.unwrap().unwrap().unwrap_err();
    assert!(refused.should_requeue(), "{refused:?}");
    assert_eq!(deliver().await.unwrap().unwrap().value, 1);
    assert_eq!((quotes.count(), debits.count()), (1, 1));
}

#[tokio::test]
async fn a_busy_lock_leaves_a_job_in_no_doubt() {
    let (lock, jobs) = (lock().build().unwrap(), builder(MemoryStore::new()).build().unwrap());
    let (inner, consumer) = (lock.clone(), jobs.clone());
    let job = async move |_| try_lock(&inner, "42").await.map_err(LockError::into_failure);
    let deliver = async move { consumer.run("debits", "m1", job).await };
    let refused = lock.run("42", |_| tokio::spawn(deliver)).await.unwrap().unwrap();
    assert!(matches!(refused, Err(JobError::Failed(LockError::Busy))));
    assert!(doubts(&jobs).await.is_empty());
}
