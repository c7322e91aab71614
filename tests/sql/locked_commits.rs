//! No lock is released while a commit that it guards can still land.

use std::future::pending;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use futures_util::FutureExt;
use sqlx::Pool;
use tower_once::store::MemoryStore;
use tower_once::{
    Attempt, BoxError, Doubt, Jobs, JobsBuilder, LockError, LockLayer, Resolution, Scope, Steps, Tx,
};

use super::completions;
use super::ledger::{Gate, Ledger, STORE_TIMEOUT, book, just_book, once, routes};
use super::{Db, SqlStore};
use crate::client::submit;
use crate::tap::Tap;

scenarios!(
    a_lock_inside_the_layer_is_held,
    a_lock_around_the_layer_is_held,
    a_lock_around_a_call_to_the_router_is_held,
    a_lock_around_a_call_to_a_router_with_its_own_lock_is_held,
    a_lock_around_a_job_is_held,
    a_lock_around_the_caller_of_a_job_is_held,
    a_later_lock_is_released_by_its_own_work,
    a_lock_that_a_job_keeps_is_not_given_to_its_transaction_again,
    a_lock_that_a_job_keeps_is_not_released_by_a_panic_in_the_layer,
    a_lock_with_a_long_cooldown_starts_it,
    a_lock_around_a_step_is_held,
    a_lock_around_a_step_that_is_cancelled_is_held,
    a_lock_around_a_step_is_released_by_its_answer,
    a_lock_inside_a_step_is_refused,
    a_lock_inside_a_reconcilers_step_is_refused,
    nothing_is_committed_under_a_lock_that_was_lost,
);

/// How long the layer waits for the commit.
const PATIENCE: Duration = Duration::from_secs(3);

fn lock() -> LockLayer {
    let lock = LockLayer::builder(MemoryStore::new(), Scope::header("x-user"));
    lock.lease(Duration::from_mins(5)).build().unwrap()
}

async fn tapped() -> (Ledger, Tap, SqlStore) {
    let ledger = Ledger::new(1).await;
    let tap = Tap::before(&ledger.database.url).await;
    let store = SqlStore::new(Pool::connect(&tap.url).await.unwrap());
    (ledger, tap, store)
}

fn jobs(store: SqlStore) -> JobsBuilder {
    Jobs::builder(store).store_timeout(PATIENCE)
}

async fn book_a(tx: Tx<Db>) -> Result<(), BoxError> {
    Ok(book(&mut *tx.lock().await?, "a").await?)
}

/// The code with which the lock turns the user of [`submit`] away, if it does.
async fn refusal(lock: &LockLayer) -> Option<String> {
    submit(&Router::new().fallback(|| async {}).layer(lock.clone()), "b").await.code()
}

/// Holds the commit of `work` back until that has given up, and gives what it returned.
async fn assert_held<T>(
    ledger: &Ledger,
    tap: &Tap,
    lock: &LockLayer,
    work: impl Future<Output = T>,
) -> T {
    let (commit, output) = tokio::join!(tap.catch("COMMIT"), work);
    assert_eq!(refusal(lock).await.as_deref(), Some("busy"));
    commit.lose_the_reply().await;
    assert_eq!(ledger.bookings().await, 1);
    output
}

async fn a_lock_inside_the_layer_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let layer = once(&store).store_timeout(PATIENCE).build().unwrap();
    let app = routes(just_book).layer(lock.clone()).layer(layer.clone());
    assert_held(&ledger, &tap, &lock, submit(&app, "a")).await.assert_refused("store-unavailable");
    layer.drain().await;
    assert_eq!(refusal(&lock).await, None);
}

async fn a_lock_around_the_layer_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let layer = once(&store).store_timeout(PATIENCE).build().unwrap();
    let app = routes(just_book).layer(layer.clone()).layer(lock.clone());
    assert_held(&ledger, &tap, &lock, submit(&app, "a")).await.assert_refused("store-unavailable");
    layer.drain().await;
    assert_eq!(refusal(&lock).await, None);
}

async fn a_lock_around_a_call_to_the_router_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let app = routes(just_book).layer(once(&store).store_timeout(PATIENCE).build().unwrap());
    let work = lock.run("user", |_| submit(&app, "a"));
    assert_held(&ledger, &tap, &lock, work).await.unwrap().assert_refused("store-unavailable");
}

async fn a_lock_around_a_call_to_a_router_with_its_own_lock_is_held() {
    let ((ledger, tap, store), inner, outer) = (tapped().await, lock(), lock());
    let layer = once(&store).store_timeout(PATIENCE).build().unwrap();
    let app = routes(just_book).layer(layer).layer(inner);
    let work = outer.run("user", |_| submit(&app, "a"));
    assert_held(&ledger, &tap, &outer, work).await.unwrap().assert_refused("store-unavailable");
}

async fn a_lock_around_a_job_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let jobs = jobs(store).transactional().build().unwrap();
    let job = async |attempt: Attempt| book_a(attempt.tx()?).await;
    let work = lock.run("user", |_| jobs.try_run("bookings", "a", job));
    assert!(assert_held(&ledger, &tap, &lock, work).await.unwrap().unwrap_err().should_requeue());
}

async fn a_lock_around_the_caller_of_a_job_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let inner = jobs(store).transactional().build().unwrap();
    let job = async |attempt: Attempt| book_a(attempt.tx()?).await;
    let caller = async move |_| inner.try_run("bookings", "a", job).await.map(drop);
    let outer = Jobs::builder(MemoryStore::new()).build().unwrap();
    let work = lock.run("user", |_| outer.try_run("orders", "a", caller));
    assert_held(&ledger, &tap, &lock, work).await.unwrap().unwrap_err();
}

async fn a_later_lock_is_released_by_its_own_work() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let jobs = jobs(store).transactional().build().unwrap();
    let batch = async |_| {
        let job = async |attempt: Attempt| book_a(attempt.tx()?).await;
        jobs.try_run("bookings", "a", job).await.unwrap_err();
        for _ in 0..2 {
            lock.run("another user", async |_| ()).await.unwrap();
        }
    };
    assert_held(&ledger, &tap, &lock, lock.run("user", batch)).await.unwrap();
}

/// Books, after leaving a job that never ends under the lock of the user of [`submit`].
fn leaves_a_job(lock: &LockLayer) -> Router {
    let (lock, jobs) = (lock.clone(), Jobs::builder(MemoryStore::new()).build().unwrap());
    routes(move |run| {
        let (lock, jobs) = (lock.clone(), jobs.clone());
        async move {
            let job = jobs.try_run("mail", "a", |_| pending::<Result<(), BoxError>>());
            assert!(lock.run("user", async |_| job.now_or_never()).await.unwrap().is_none());
            assert!(matches!(lock.run("user", async |_| ()).await, Err(LockError::Busy)));
            run.book().await
        }
    })
}

async fn a_lock_that_a_job_keeps_is_not_given_to_its_transaction_again() {
    let (ledger, lock) = (Ledger::new(1).await, lock());
    let app = leaves_a_job(&lock).layer(once(&ledger.store).build().unwrap());
    submit(&app, "a").await.assert_booked("a");
}

async fn a_lock_that_a_job_keeps_is_not_released_by_a_panic_in_the_layer() {
    let (ledger, lock) = (Ledger::new(1).await, lock());
    let layer = once(&ledger.store).classify(|_| panic!("on purpose")).build().unwrap();
    let app = leaves_a_job(&lock).layer(layer.clone());
    assert!(tokio::spawn(submit(&app, "a")).await.unwrap_err().is_panic());
    layer.drain().await;
    assert_eq!(refusal(&lock).await.as_deref(), Some("busy"));
}

async fn a_lock_with_a_long_cooldown_starts_it() {
    let (ledger, tap, store) = tapped().await;
    let lock = LockLayer::builder(MemoryStore::new(), Scope::header("x-user"));
    let lock = lock.cooldown(Duration::from_hours(1)).build().unwrap();
    let layer = once(&store).store_timeout(PATIENCE).build().unwrap();
    let app = routes(just_book).layer(layer.clone()).layer(lock.clone());
    assert_held(&ledger, &tap, &lock, submit(&app, "a")).await.assert_refused("store-unavailable");
    layer.drain().await;
    assert_eq!(refusal(&lock).await.as_deref(), Some("cooling-down"));
}

async fn a_lock_around_a_step_that_is_cancelled_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let (jobs, cancel) = (jobs(store).resumable().build().unwrap(), Gate::new());
    let cancelled = cancel.clone();
    let job = async move |attempt: Attempt| -> Result<(), BoxError> {
        let steps = attempt.steps();
        tokio::select! {
            booked = steps.step("book").transaction(book_a) => Ok(booked?),
            () = cancelled.pass() => Err("it took too long".into()),
        }
    };
    let commit = tap.catch("COMMIT").inspect(|_| cancel.open());
    let work = lock.run("user", |_| jobs.try_run("bookings", "a", job));
    let (commit, ended) = tokio::join!(commit, work);
    ended.unwrap().unwrap_err();
    assert_eq!(refusal(&lock).await.as_deref(), Some("busy"));
    commit.lose_the_reply().await;
    assert_eq!(ledger.bookings().await, 1);
}

fn step_under(lock: &LockLayer, store: &SqlStore) -> Router {
    let handler = async |steps: Steps| steps.step("book").transaction(book_a).await;
    let layer = once(store).non_transactional().resumable().store_timeout(PATIENCE);
    Router::new().route("/", post(handler)).layer(lock.clone()).layer(layer.build().unwrap())
}

async fn a_lock_around_a_step_is_held() {
    let ((ledger, tap, store), lock) = (tapped().await, lock());
    let work = submit(&step_under(&lock, &store), "a");
    assert_held(&ledger, &tap, &lock, work).await.assert_refused("in-doubt");
}

async fn a_lock_around_a_step_is_released_by_its_answer() {
    let (ledger, lock) = (Ledger::new(1).await, lock());
    assert_eq!(submit(&step_under(&lock, &ledger.store), "a").await.status, 200);
    assert_eq!((refusal(&lock).await, ledger.bookings().await), (None, 1));
}

async fn a_lock_inside_a_step_is_refused() {
    let (ledger, lock) = (Ledger::new(1).await, lock());
    let handler = async move |steps: Steps| {
        let locked = async |tx| match lock.run(42, |_| book_a(tx)).await {
            Err(LockError::Misconfigured(error)) => Ok(error.to_string()),
            other => Err(format!("{other:?}")),
        };
        steps.step("book").transaction(locked).await
    };
    let layer = once(&ledger.store).non_transactional().resumable().build().unwrap();
    let reply = submit(&Router::new().route("/", post(handler)).layer(layer), "a").await;
    assert!(reply.body.contains("take the lock around the step"), "{reply:?}");
    assert_eq!(ledger.bookings().await, 0);
}

async fn a_lock_inside_a_reconcilers_step_is_refused() {
    let (ledger, lock, (said, mut heard)) =
        (Ledger::new(2).await, lock(), tokio::sync::mpsc::unbounded_channel());
    let reconciler = move |doubt: Doubt| {
        let (lock, said) = (lock.clone(), said.clone());
        async move {
            let locked = async |tx| {
                let result = lock.run(42, |_| book_a(tx)).await;
                said.send(matches!(result, Err(LockError::Misconfigured(_)))).unwrap();
                result?
            };
            let steps = doubt.steps();
            steps.step("quote").run(async |_| Ok::<_, BoxError>(())).await?;
            steps.step("book").transaction(locked).await?;
            Ok::<_, BoxError>(Resolution::<serde_json::Value>::NoEffect)
        }
    };
    let jobs = jobs(ledger.store.clone()).resumable().grace(Duration::from_millis(1));
    let jobs =
        jobs.lookup_timeout(STORE_TIMEOUT).reconcile("bookings", reconciler).build().unwrap();
    let job = async |attempt: Attempt| -> Result<(), BoxError> {
        attempt.steps().step("quote").run(async |_| Ok::<_, BoxError>(())).await?;
        Err("it fails between its steps".into())
    };
    jobs.try_run("bookings", "a", job).await.unwrap_err();
    let has_tried = async || (jobs.sweep().await.is_ok() && !heard.is_empty()).then_some(());
    testbed::eventually("the reconciler has asked for the lock", has_tried).await;
    assert_eq!((heard.recv().await, ledger.bookings().await), (Some(true), 0));
}

async fn nothing_is_committed_under_a_lock_that_was_lost() {
    let ledger = Ledger::new(3).await;
    let locks = ledger.database.store(2).await.with_table("locks").unwrap();
    locks.migrate().await.unwrap();
    let lock = LockLayer::builder(locks, Scope::header("x-user")).store_timeout(STORE_TIMEOUT);
    let lock = lock.lease(Duration::from_secs(3)).build().unwrap();
    let observer = ledger.database.observer.clone();
    let lose_the_lock = move |attempt: Attempt| {
        let observer = observer.clone();
        async move {
            sqlx::query("UPDATE locks SET expires_at = 1").execute(&observer).await.unwrap();
            attempt.lease_lost().await;
        }
    };
    let [in_tx, in_step] = [lose_the_lock.clone(), lose_the_lock.clone()];
    let with_tx = Router::new().route(
        "/",
        post(async move |attempt: Attempt, tx: Tx<Db>| {
            book_a(tx).await.unwrap();
            in_tx(attempt).await;
        }),
    );
    let with_step = Router::new().route(
        "/",
        post(async move |attempt: Attempt, steps: Steps| {
            let book = async |tx| {
                book_a(tx).await?;
                in_step(attempt).await;
                Ok::<_, BoxError>(())
            };
            steps.step("book").transaction(book).await
        }),
    );
    let with_completion = completions::routes(ledger.database.pool(1), move |call| {
        let lost = lose_the_lock(call.attempt.clone());
        lost.then(|()| call.book())
    });
    let layer = once(&ledger.store).build().unwrap();
    let resumable = once(&ledger.store).non_transactional().resumable().build().unwrap();
    let apps = [
        ("inside", with_tx.clone().layer(lock.clone()).layer(layer.clone())),
        ("around", with_tx.layer(layer.clone()).layer(lock.clone())),
        ("step", with_step.layer(lock.clone()).layer(resumable)),
        ("completion", with_completion.layer(layer).layer(lock)),
    ];
    for (key, app) in apps {
        let reply = submit(&app, key).await;
        assert!(reply.status.is_server_error(), "{key}: {reply:?}");
        assert_eq!(ledger.bookings().await, 0, "{key}");
    }
}
