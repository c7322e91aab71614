//! What an operator's calls may say about a record, and write to it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::{Router, routing};
use http::{Response, StatusCode};
use parking_lot::Mutex;
use serde_json::json;
use sqlx::Postgres;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower_once::store::{Entry, MemoryStore, Store, StoreFuture, Write};
use tower_once::{
    AnyFailure, Attempt, BoxError, JobError, Jobs, OnceLayer, RecordState, Resolution,
    ResolveError, Scope,
};

use crate::hooked::{Call, Hooked, Hooks};
use crate::support::{self, Runs, SECOND, builder, doubts, post};

const DAY: Duration = Duration::from_hours(24);

/// Delivers a job that always ends in doubt, and gives the stored value if there is one.
async fn deliver(jobs: &Jobs, runs: &Runs) -> Option<u64> {
    let runs = runs.clone();
    let job = async move |_| {
        runs.add();
        io::Result::<u64>::Err(io::ErrorKind::TimedOut.into())
    };
    match jobs.try_run("payouts", "m1", job).await {
        Ok(done) => Some(done.value),
        Err(JobError::InDoubt { .. }) => None,
        Err(error) => panic!("{error:?}"),
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_of_the_wrong_kind_is_refused() {
    let (store, runs) = (MemoryStore::new(), Runs::default());
    let jobs = builder(store.clone()).build().unwrap();
    let once = OnceLayer::builder(store, Scope::shared()).build().unwrap();
    let counter = runs.clone();
    let fail = async move || (StatusCode::BAD_GATEWAY, counter.add().to_string());
    let app = Router::new().route("/", routing::post(fail)).layer(once.clone());
    let send = async || post(&app, &[("idempotency-key", "k")]).await;
    send().await;
    deliver(&jobs, &runs).await;
    let mut found = doubts(&jobs).await;
    found.sort_by_key(|doubt| doubt.is_job());
    let [request, job] = &found[..] else { panic!("not two doubts") };

    let response = || Resolution::Done(Response::new("paid".into()));
    for refused in [
        once.resolve(&job.record_id(), response()).await,
        once.resolve_doubt(job, response()).await,
        jobs.resolve(&request.record_id(), Resolution::Done(json!(7))).await,
        jobs.resolve_doubt(request, Resolution::Done(json!(7))).await,
    ] {
        assert!(matches!(refused, Err(ResolveError::WrongKind)), "{refused:?}");
    }
    assert_eq!((&*send().await, deliver(&jobs, &runs).await), ("in-doubt", None));

    jobs.resolve_doubt(job, Resolution::Done(json!(7))).await.unwrap();
    assert_eq!((deliver(&jobs, &runs).await, runs.count()), (Some(7), 2));
    // "No effect" stores no answer, so either handle may say it.
    sleep(30 * SECOND).await;
    jobs.resolve_doubt(request, Resolution::NoEffect).await.unwrap();
    send().await;
    assert_eq!(runs.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn resolving_a_record_that_cannot_be_read_does_not_shorten_its_life() {
    let (store, runs) = (MemoryStore::new(), Runs::default());
    let jobs = builder(store.clone()).retention(90 * DAY).build().unwrap();
    let id = jobs.record_id("payouts", "m1");
    store.insert(Write::new(id, "\x02of a later release".into(), 90 * DAY)).await.unwrap();
    let operator = builder(store).build().unwrap();
    operator.resolve(&id, Resolution::Done(json!(7))).await.unwrap();
    sleep(2 * DAY).await;
    assert_eq!((deliver(&jobs, &runs).await, runs.count()), (Some(7), 0));
}

/// Whether the last swap was one that the store must make durable.
#[derive(Default)]
struct LastSwap(Mutex<bool>);

impl Hooks for LastSwap {
    fn before_swap(&self, write: &Write) {
        *self.0.lock() = write.is_claim;
    }
}

#[tokio::test(start_paused = true)]
async fn a_submit_with_steps_is_resolved_as_durably_as_it_would_have_finished() {
    let last = Arc::new(LastSwap::default());
    let store = Hooked::new(Arc::new(MemoryStore::new()), Arc::clone(&last));
    let jobs = builder(store).resumable().build().unwrap();
    let job = async |attempt: Attempt| -> Result<u64, AnyFailure> {
        Ok(attempt.steps().step("charge").run(async |_| Err::<_, BoxError>("lost".into())).await?)
    };
    jobs.try_run("payouts", "m1", job).await.unwrap_err();
    assert!(!*last.0.lock());
    jobs.resolve_doubt(&doubts(&jobs).await[0], Resolution::Done(json!(7))).await.unwrap();
    assert!(*last.0.lock());
}

/// Lets a job commit between the next read and its reply.
#[derive(Default)]
struct CommitAfterRead(Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>);

impl Hooks for CommitAfterRead {
    fn read(&self, call: Call<Option<Entry>>) -> StoreFuture<'_, Option<Entry>> {
        let waiting = self.0.lock().take();
        Box::pin(async {
            let entry = call.await;
            if let Some((go_on, job)) = waiting {
                go_on.send(()).unwrap();
                job.await.unwrap();
            }
            entry
        })
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn a_commit_that_lands_during_an_inspection_is_not_taken_for_no_effect() {
    let store = support::postgres(&support::postgres_url().await).await;
    let jobs = builder(Arc::clone(&store)).transactional().lease(SECOND / 10).build().unwrap();
    let id = jobs.record_id("payouts", "m1");
    let ((has_begun, begun), (go_on, may_commit)) = (oneshot::channel(), oneshot::channel());
    let job = async move |attempt: Attempt| -> Result<u64, AnyFailure> {
        attempt.tx::<Postgres>()?.lock().await?;
        has_begun.send(()).unwrap();
        may_commit.await?;
        Ok(7)
    };
    let job = tokio::spawn(async move { _ = jobs.try_run("payouts", "m1", job).await.unwrap() });
    begun.await.unwrap();
    // An open transaction stands in for the renewals, so the lease lapses.
    sleep(SECOND / 2).await;

    let hooks = Arc::new(CommitAfterRead(Mutex::new(Some((go_on, job)))));
    let operator = builder(Hooked::new(store, hooks)).build().unwrap();
    assert_eq!(operator.inspect(&id).await.unwrap().state, RecordState::Done);
}
