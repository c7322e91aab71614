//! A route, a job, a lock's worker and a reconciler, through every ending in every mode.
//!
//! All four do the same work, which ends as it is told. The tables say what the caller hears, and
//! what the record then holds.
#![cfg(all(feature = "axum", feature = "sqlite"))]

use std::future::pending;
use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use axum::{Router, routing::post};
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Method, Request, Response, StatusCode};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{Executor, Sqlite, SqlitePool};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_once::store::{MemoryStore, SqliteStore};
use tower_once::{
    AnyFailure, Attempt, Doubt, JobError, JobFailure, Jobs, LockError, LockLayer, OnceBuilder,
    OnceLayer, Outcome, RecordState, Resolution, Scope,
};

/// Long enough for a loaded machine to reach the place where the work hangs.
const MAX_RUN: Duration = Duration::from_secs(5);
const AMPLE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Succeeds,
    SaysNoEffect,
    SaysUnknown,
    Errs,
    Panics,
    Hangs,
}

const ENDS: [End; 6] =
    [End::Succeeds, End::SaysNoEffect, End::SaysUnknown, End::Errs, End::Panics, End::Hangs];

/// The mode, and what the work does in it before it ends.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Plain,
    WritesInTx,
    IgnoresTx,
    FinishesStep,
    TakesStepsOnly,
    IgnoresSteps,
}

/// For each of [`ENDS`]: what the caller hears, and then the record's state. `own` is the work's
/// own result. A route and a job have the same row, since one loop ends them both.
#[rustfmt::skip]
const SUBMITS: [(Mode, [&str; 6]); 6] = [
    (Mode::Plain,          ["own Done",      "own Free",    "own InDoubt", "own InDoubt", "panic InDoubt", "doubt InDoubt"]),
    (Mode::WritesInTx,     ["own Done",      "own Free",    "own InDoubt", "own Free",    "panic Free",    "safe Free"]),
    (Mode::IgnoresTx,      ["doubt InDoubt", "own Free",    "own InDoubt", "own InDoubt", "panic InDoubt", "doubt InDoubt"]),
    (Mode::FinishesStep,   ["own Done",      "retry InDoubt", "retry InDoubt", "retry InDoubt", "panic InDoubt", "retry InDoubt"]),
    (Mode::TakesStepsOnly, ["own Done",      "own Free",    "own InDoubt", "own Free",    "panic Free",    "safe Free"]),
    (Mode::IgnoresSteps,   ["doubt InDoubt", "own Free",    "own InDoubt", "own InDoubt", "panic InDoubt", "doubt InDoubt"]),
];

/// A database of its own for each case, since SQLite has one writer.
struct Case {
    mode: Mode,
    end: End,
    pool: SqlitePool,
    store: SqliteStore,
    runs: AtomicUsize,
    _folder: tempfile::TempDir,
}

impl Case {
    async fn new(mode: Mode, end: End) -> Arc<Self> {
        let folder = tempfile::tempdir().unwrap();
        let file = SqliteConnectOptions::new().filename(folder.path().join("db"));
        let file = file.create_if_missing(true).journal_mode(SqliteJournalMode::Wal);
        let pool = SqlitePool::connect_with(file.pragma("synchronous", "off")).await.unwrap();
        pool.execute("CREATE TABLE bookings (cents INT)").await.unwrap();
        let store = SqliteStore::new(pool.clone());
        store.migrate().await.unwrap();
        Arc::new(Self { mode, end, pool, store, runs: AtomicUsize::new(0), _folder: folder })
    }

    /// Gives the ending, unless that is to panic or hang.
    async fn work(&self, attempt: &Attempt) -> End {
        match self.mode {
            Mode::WritesInTx => {
                let tx = attempt.tx::<Sqlite>().unwrap();
                tx.execute("INSERT INTO bookings VALUES (1)").await.unwrap();
            }
            Mode::FinishesStep => {
                let steps = attempt.steps();
                steps.step("charge").run(async |_| io::Result::Ok(())).await.unwrap();
            }
            Mode::TakesStepsOnly => drop(attempt.steps()),
            Mode::Plain | Mode::IgnoresTx | Mode::IgnoresSteps => {}
        }
        self.stop().await
    }

    async fn stop(&self) -> End {
        self.runs.fetch_add(1, SeqCst);
        match self.end {
            End::Panics => panic!("as the test asked"),
            End::Hangs => pending().await,
            end => end,
        }
    }

    fn layer(&self) -> OnceBuilder<SqliteStore> {
        let once = OnceLayer::builder(self.store.clone(), Scope::shared());
        let once = once.max_run(MAX_RUN).store_timeout(AMPLE);
        match self.mode {
            Mode::Plain => once,
            Mode::WritesInTx | Mode::IgnoresTx => once.transactional(),
            _ => once.resumable(),
        }
    }

    fn jobs(&self) -> Jobs {
        let jobs = Jobs::builder(self.store.clone()).max_run(MAX_RUN).store_timeout(AMPLE);
        let jobs = match self.mode {
            Mode::Plain => jobs,
            Mode::WritesInTx | Mode::IgnoresTx => jobs.transactional(),
            _ => jobs.resumable(),
        };
        jobs.build().unwrap()
    }

    /// Rows are kept only with a done record, and the work has run once.
    async fn conclude(&self, heard: &str, state: RecordState) -> String {
        let count = sqlx::query_scalar("SELECT COUNT(*) FROM bookings").fetch_one(&self.pool);
        let has_rows = self.mode == Mode::WritesInTx && state == RecordState::Done;
        let (rows, case): (i64, _) = (count.await.unwrap(), (self.mode, self.end));
        assert_eq!((rows, self.runs.load(SeqCst)), (i64::from(has_rows), 1), "{case:?}");
        format!("{heard} {state:?}")
    }
}

async fn submit(app: Router) -> &'static str {
    let request = Request::post("/").header("idempotency-key", "k").body(Body::empty()).unwrap();
    let Ok(response) = AssertUnwindSafe(app.oneshot(request)).catch_unwind().await else {
        return "panic";
    };
    let headers = response.unwrap().into_parts().0.headers;
    match headers.get("once-code").map(|code| code.to_str().unwrap()) {
        None => "own",
        Some("in-doubt") if headers.contains_key("retry-after") => "retry",
        Some("in-doubt") => "doubt",
        Some("in-flight") => "wait",
        Some("store-unavailable") => "safe",
        Some(other) => panic!("{other}"),
    }
}

async fn route(case: Arc<Case>) -> String {
    let (once, worker) = (case.layer().build().unwrap(), Arc::clone(&case));
    let handler = async move |attempt: Attempt| match worker.work(&attempt).await {
        End::Succeeds => StatusCode::OK.into_response(),
        End::SaysNoEffect => (Outcome::Failed, StatusCode::BAD_GATEWAY).into_response(),
        End::SaysUnknown => (Outcome::Unknown, StatusCode::BAD_GATEWAY).into_response(),
        _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    };
    let heard = submit(Router::new().route("/", post(handler)).layer(once.clone())).await;
    let id = once.record_id(&[], &Method::POST, "/", "k").unwrap();
    case.conclude(heard, once.inspect(&id).await.unwrap().state).await
}

async fn job(case: Arc<Case>) -> String {
    let (jobs, worker) = (case.jobs(), Arc::clone(&case));
    let job = async move |attempt: Attempt| -> Result<(), AnyFailure> {
        match worker.work(&attempt).await {
            End::Succeeds => Ok(()),
            End::SaysNoEffect => Err(JobFailure::NoEffect("declined").into()),
            End::SaysUnknown => Err(JobFailure::Unknown("timed out").into()),
            _ => Err("broken".into()),
        }
    };
    let heard = match AssertUnwindSafe(jobs.try_run("s", "k", job)).catch_unwind().await {
        Err(_) => "panic",
        Ok(Err(JobError::InDoubt { retry_after: Some(_), .. })) => "retry",
        Ok(Ok(_) | Err(JobError::Failed(_) | JobError::InDoubt { source: Some(_), .. })) => "own",
        Ok(Err(JobError::InDoubt { .. })) => "doubt",
        Ok(Err(JobError::StoreUnavailable(_))) => "safe",
        Ok(Err(other)) => panic!("{other}"),
    };
    case.conclude(heard, jobs.inspect(&jobs.record_id("s", "k")).await.unwrap().state).await
}

async fn row<F: Future<Output = String>>(mode: Mode, caller: fn(Arc<Case>) -> F) -> Vec<String> {
    join_all(ENDS.map(async |end| caller(Case::new(mode, end).await).await)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_route() {
    let rows = join_all(SUBMITS.map(|(mode, _)| row(mode, route))).await;
    for ((mode, mut expected), row) in SUBMITS.into_iter().zip(rows) {
        // A client that heard nothing of a submit with steps might pay again with a new key.
        if mode == Mode::FinishesStep {
            expected[4] = "retry InDoubt";
        }
        assert_eq!(row, expected, "{mode:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job() {
    let rows = join_all(SUBMITS.map(|(mode, _)| row(mode, job))).await;
    for ((mode, expected), row) in SUBMITS.into_iter().zip(rows) {
        assert_eq!(row, expected, "{mode:?}");
    }
}

/// A worker inside a job, which passes the work's ending on. Gives what the worker got, and whether
/// the lock is then free or cooling down.
async fn worker(case: Arc<Case>) -> String {
    let lock = LockLayer::builder(MemoryStore::new(), Scope::header("x-user"));
    let lock = lock.max_run(MAX_RUN / 2).cooldown(AMPLE).build().unwrap();
    let (inner, worker, (got, has_got)) =
        (lock.clone(), Arc::clone(&case), tokio::sync::oneshot::channel());
    let job = async move |_| -> Result<(), AnyFailure> {
        let work = inner.run(42, async |attempt| worker.work(&attempt).await);
        let (result, word) = match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Ok(End::Succeeds)) => (Ok(()), "own"),
            Ok(Ok(_)) => (Err("declined"), "own"),
            Ok(Err(LockError::Stopped)) => (Err("stopped"), "stopped"),
            Ok(Err(other)) => panic!("{other}"),
            Err(_) => (Err("panicked"), "panic"),
        };
        got.send(word).unwrap();
        Ok(result?)
    };
    drop(case.jobs().try_run("s", "k", job).await);
    let lock = match lock.run(42, async |_| ()).await {
        Ok(()) => "free",
        Err(LockError::CoolingDown { .. }) => "cooling",
        Err(other) => panic!("{other}"),
    };
    format!("{} {lock}", has_got.await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_locks_worker() {
    let rows = join_all(SUBMITS.map(|(mode, _)| row(mode, worker))).await;
    for ((mode, _), row) in SUBMITS.into_iter().zip(rows) {
        // The cooldown follows whatever the work returns, unless a transaction rolls that back.
        let (success, failure) = match mode {
            Mode::WritesInTx => ("own cooling", "own free"),
            _ => ("own cooling", "own cooling"),
        };
        let expected = [success, failure, failure, failure, "panic cooling", "stopped cooling"];
        assert_eq!(row, expected, "{mode:?}");
    }
}

/// A sweep meets a doubt whose grace has passed.
async fn reconciler(case: Arc<Case>) -> String {
    let (worker, grace) = (Arc::clone(&case), Duration::from_millis(50));
    let find = move |doubt: Doubt| {
        let worker = Arc::clone(&worker);
        async move {
            if worker.mode == Mode::FinishesStep {
                doubt.steps().get::<()>("reserve")?;
                doubt.steps().step("charge").run(async |_| io::Result::Ok(())).await?;
            }
            match worker.stop().await {
                End::Succeeds => Ok(Resolution::Done(Response::default())),
                End::SaysNoEffect => Ok(Resolution::NoEffect),
                _ => Err("cannot tell".into()),
            }
        }
    };
    let once = case.layer().grace(grace).lookup_timeout(MAX_RUN / 2).reconcile("books", find);
    let (once, worker) = (once.build().unwrap(), Arc::clone(&case));
    let handler = async move |attempt: Attempt| {
        if worker.mode == Mode::FinishesStep {
            attempt.steps().step("reserve").run(async |_| io::Result::Ok(())).await.unwrap();
        }
        StatusCode::INTERNAL_SERVER_ERROR
    };
    submit(Router::new().route("/", post(handler)).layer(once.clone())).await;
    sleep(2 * grace).await;
    let sweep = once.sweep().await.unwrap();
    let heard = match (sweep.done, sweep.no_effect, sweep.failed, sweep.left) {
        (1, 0, 0, 0) => "done",
        (0, 1, 0, 0) => "freed",
        (0, 0, 1, 1) => "failed",
        _ => panic!("{sweep:?}"),
    };
    let id = once.record_id(&[], &Method::POST, "/", "k").unwrap();
    case.conclude(heard, once.inspect(&id).await.unwrap().state).await
}

/// The transactional mode has no reconciler.
#[tokio::test(flavor = "multi_thread")]
async fn a_reconciler() {
    let cases = [
        (Mode::Plain, "freed Free"),
        (Mode::IgnoresSteps, "freed Free"),
        // "No effect" cannot be true of a submit whose steps have all finished.
        (Mode::FinishesStep, "failed InDoubt"),
    ];
    let rows = join_all(cases.map(|(mode, _)| row(mode, reconciler))).await;
    for ((mode, no_effect), row) in cases.into_iter().zip(rows) {
        let failed = "failed InDoubt";
        assert_eq!(row, ["done Done", no_effect, failed, failed, failed, failed], "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_locks_max_run_stops_the_work_inside_a_router_with_its_own_lock() {
    let lock = |name| LockLayer::builder(MemoryStore::new(), Scope::shared()).name(name);
    let debits = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&debits);
    let debit = async move || sleep(AMPLE).map(|()| counted.fetch_add(1, SeqCst).to_string()).await;
    let app = Router::new().route("/", post(debit)).layer(lock("inner").build().unwrap());
    let outer = lock("outer").max_run(MAX_RUN).build().unwrap();
    let ended = outer.run("all", |_| submit(app)).await;
    assert!(matches!(ended, Err(LockError::Stopped) | Ok("doubt")), "{ended:?}");
    sleep(2 * AMPLE).await;
    assert_eq!(debits.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_classify_leaves_the_lock_with_the_job_that_relies_on_it() {
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared());
    let lock = lock.classify(|_| panic!("as the test asked")).build().unwrap();
    let jobs = Jobs::builder(MemoryStore::new()).build().unwrap();
    let handler = async move || {
        let debit = async |_| io::Result::Ok(sleep(5 * AMPLE).map(|()| 7).await);
        assert!(jobs.try_run("debits", "m1", debit).now_or_never().is_none());
    };
    assert_eq!(submit(Router::new().route("/", post(handler)).layer(lock.clone())).await, "panic");
    sleep(4 * AMPLE).await;
    assert!(matches!(lock.run("all", async |_| ()).await, Err(LockError::Busy)));
    sleep(2 * AMPLE).await;
    lock.run("all", async |_| ()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_inside_a_reconcilers_transaction_step_is_refused() {
    let case = Case::new(Mode::FinishesStep, End::Errs).await;
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
    let find = move |doubt: Doubt| {
        let lock = lock.clone();
        async move {
            doubt.steps().get::<()>("charge")?;
            let locked = async |_: tower_once::Tx<Sqlite>| lock.run("all", async |_| ()).await;
            let error = doubt.steps().step("book").transaction(locked).await.unwrap_err();
            let cause = std::error::Error::source(&error).unwrap().to_string();
            assert!(cause.contains("take the lock around the step"), "{cause}");
            Ok(Resolution::Done(Response::default()))
        }
    };
    let grace = Duration::from_millis(50);
    let once = case.layer().grace(grace).lookup_timeout(AMPLE).reconcile("books", find);
    let (once, worker) = (once.build().unwrap(), Arc::clone(&case));
    let handler = async move |attempt: Attempt| {
        worker.work(&attempt).await;
        StatusCode::INTERNAL_SERVER_ERROR
    };
    submit(Router::new().route("/", post(handler)).layer(once.clone())).await;
    sleep(2 * grace).await;
    assert_eq!(once.sweep().await.unwrap().done, 1);
}
