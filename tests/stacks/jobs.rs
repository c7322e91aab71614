//! `Jobs`, and the queue example.

use std::collections::BTreeMap;
use std::error::Error;
use std::future::pending;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{
    Attempt, Completed, JobError, JobFailure, Jobs, JobsBuilder, OnDoubt, RecordId, RecordState,
    Resolution, ResolveError,
};

use crate::examples::queue::{self, Bank, Reply};
use crate::faulty::Faulty;
use crate::support::Runs;

type Ran<T = usize> = Result<Completed<T>, JobError<io::Error>>;
type Job<T = usize> = Result<T, JobFailure<io::Error>>;

const SECOND: Duration = Duration::from_secs(1);

fn builder() -> JobsBuilder {
    Jobs::builder(MemoryStore::new())
}

/// Delivers the one message of most tests, with a job whose value is the number of its run.
async fn deliver(jobs: &Jobs, runs: &Runs) -> Ran {
    deliver_slow(jobs, runs, Duration::ZERO).await
}

async fn deliver_slow(jobs: &Jobs, runs: &Runs, takes: Duration) -> Ran {
    let runs = runs.clone();
    let job = async move |_| {
        let number = runs.add();
        sleep(takes).await;
        Ok(number)
    };
    jobs.run("payouts", "m1", job).await
}

async fn leave_in_doubt(jobs: &Jobs) -> RecordId {
    let job = async |_| -> Job { Err(io::Error::other("no answer"))? };
    in_doubt(jobs.run("payouts", "m1", job).await)
}

fn in_doubt(result: Ran) -> RecordId {
    match result {
        Err(error @ JobError::InDoubt { record_id, .. }) if !error.should_requeue() => record_id,
        other => panic!("not in doubt: {other:?}"),
    }
}

fn parts<T>(result: Ran<T>) -> (T, bool) {
    result.map(|done| (done.value, done.replayed)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_value_is_replayed_until_its_retention_ends() {
    let (jobs, runs) = (builder().retention(60 * SECOND).build().unwrap(), Runs::default());
    assert_eq!(parts(deliver(&jobs, &runs).await), (1, false));
    sleep(59 * SECOND).await;
    assert_eq!(parts(deliver(&jobs, &runs).await), (1, true));
    sleep(2 * SECOND).await;
    assert_eq!(parts(deliver(&jobs, &runs).await), (2, false));
}

#[tokio::test]
async fn namespace_scope_and_key_each_tell_jobs_apart() {
    let store = MemoryStore::new();
    for (namespace, scope, key) in
        [("n", "a", "bc"), ("n", "ab", "c"), ("n", "a", "c"), ("m", "a", "c"), ("n", "a", "é\n")]
    {
        let jobs = Jobs::builder(store.clone()).namespace(namespace).build().unwrap();
        let job = async |attempt: Attempt| Ok(attempt.key().unwrap().to_owned());
        assert_eq!(parts(jobs.run(scope, key, job).await), (key.to_owned(), false));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn deliveries_that_race_on_two_consumers_run_once() {
    let (store, runs) = (MemoryStore::new(), Runs::default());
    let consumer = || Jobs::builder(store.clone()).wait(30 * SECOND).build().unwrap();
    let deliveries = [consumer(), consumer()].into_iter().cycle().take(64).map(|jobs| {
        let runs = runs.clone();
        tokio::spawn(async move { parts(deliver_slow(&jobs, &runs, SECOND / 50).await) })
    });
    let results: Vec<_> = join_all(deliveries).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(results.iter().filter(|result| **result == (1, true)).count(), 63);
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_outlives_its_lease_is_still_in_flight() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    let late = async {
        sleep(100 * SECOND).await;
        deliver(&jobs, &runs).await.unwrap_err()
    };
    let (first, late) = tokio::join!(deliver_slow(&jobs, &runs, 120 * SECOND), late);
    assert!(matches!(late, JobError::InFlight) && late.should_requeue());
    assert_eq!((parts(first), runs.count()), ((1, false), 1));
}

#[tokio::test]
async fn a_failure_with_no_effect_runs_again() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    let job = async |_| -> Job { Err(JobFailure::NoEffect(io::Error::other("refused"))) };
    let error = jobs.run("payouts", "m1", job).await.unwrap_err();
    assert!(matches!(error, JobError::Failed(_)) && error.should_requeue());
    assert_eq!(error.source().unwrap().to_string(), "refused");
    assert_eq!(parts(deliver(&jobs, &runs).await), (1, false));
}

#[tokio::test]
async fn an_error_passed_on_with_a_question_mark_leaves_doubt() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    let job = async |_| -> Job { Err(io::Error::other("no answer"))? };
    let first = jobs.run("payouts", "m1", job).await;
    assert_eq!(first.as_ref().unwrap_err().source().unwrap().to_string(), "no answer");
    assert_eq!(in_doubt(deliver(&jobs, &runs).await), in_doubt(first));
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn nothing_runs_while_the_store_is_down() {
    let (store, runs) = (Faulty::memory(), Runs::default());
    let jobs = Jobs::builder(store.clone()).build().unwrap();
    store.set_down(true);
    let error = deliver(&jobs, &runs).await.unwrap_err();
    assert!(matches!(error, JobError::StoreUnavailable(_)) && error.should_requeue());
    store.set_down(false);
    assert_eq!(parts(deliver(&jobs, &runs).await), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_value_that_the_store_misses_is_given_now_and_written_later() {
    let store = Faulty::memory();
    let (jobs, switch) = (Jobs::builder(store.clone()).build().unwrap(), store.clone());
    let job = async move |_| {
        switch.set_down(true);
        Ok(7)
    };
    assert_eq!(parts(jobs.run("payouts", "m1", job).await), (7, false));
    store.set_down(false);
    jobs.drain().await;
    assert_eq!(parts(deliver(&jobs, &Runs::default()).await), (7, true));
}

#[tokio::test]
async fn an_empty_scope_or_key_is_refused() {
    let jobs = builder().build().unwrap();
    for (scope, key) in [("", "m1"), ("payouts", "")] {
        let error = jobs.run(scope, key, async |_| -> Job { panic!("ran") }).await.unwrap_err();
        assert!(matches!(error, JobError::KeyMissing) && !error.should_requeue());
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_future_is_dropped_finishes_and_drain_waits_for_it() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    timeout(SECOND, deliver_slow(&jobs, &runs, 100 * SECOND)).await.unwrap_err();
    assert!(matches!(deliver(&jobs, &runs).await, Err(JobError::InFlight)));
    jobs.drain().await;
    assert_eq!((parts(deliver(&jobs, &runs).await), runs.count()), ((1, true), 1));
}

#[tokio::test]
async fn a_panic_goes_on_and_leaves_doubt() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    let consumer = jobs.clone();
    let job = async |_| -> Job { panic!("the job broke") };
    let task = tokio::spawn(async move { consumer.run("payouts", "m1", job).await });
    assert_eq!(task.await.unwrap_err().into_panic().downcast_ref(), Some(&"the job broke"));
    in_doubt(deliver(&jobs, &runs).await);
    assert_eq!(runs.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_job_past_max_run_leaves_doubt() {
    let (jobs, runs) = (builder().max_run(SECOND).build().unwrap(), Runs::default());
    let id = in_doubt(jobs.run("payouts", "m1", |_| pending()).await);
    assert_eq!((in_doubt(deliver(&jobs, &runs).await), runs.count()), (id, 0));
}

#[tokio::test]
async fn a_rerun_is_told_of_the_doubt_and_keeps_its_downstream_id() {
    let jobs = builder().on_doubt(OnDoubt::Rerun).build().unwrap();
    let job = async |attempt: Attempt| match attempt.earlier_run_in_doubt() {
        true => Ok(attempt.downstream_id()),
        false => Err(JobFailure::Unknown(io::Error::other(attempt.downstream_id()))),
    };
    let first_id = jobs.run("payouts", "m1", job).await.unwrap_err().source().unwrap().to_string();
    assert_eq!(parts(jobs.run("payouts", "m1", job).await), (first_id, false));
}

#[tokio::test(start_paused = true)]
async fn resolving_as_no_effect_after_the_grace_lets_the_job_run() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    let id = leave_in_doubt(&jobs).await;
    assert_eq!(jobs.inspect(&id).await.unwrap().state, RecordState::InDoubt);
    let early = jobs.resolve(&id, Resolution::NoEffect).await;
    assert!(matches!(early, Err(ResolveError::WithinGrace { .. })), "{early:?}");
    sleep(31 * SECOND).await;
    jobs.resolve(&id, Resolution::NoEffect).await.unwrap();
    assert_eq!(parts(deliver(&jobs, &runs).await), (1, false));
    let again = jobs.resolve(&id, Resolution::NoEffect).await;
    assert!(matches!(again, Err(ResolveError::NotInDoubt(RecordState::Done))));
}

#[tokio::test]
async fn resolving_as_done_gives_deliveries_the_value() {
    let (jobs, runs) = (builder().max_value(4).build().unwrap(), Runs::default());
    let id = leave_in_doubt(&jobs).await;
    let large = jobs.resolve(&id, Resolution::Done(json!(12345))).await;
    assert!(matches!(large, Err(ResolveError::TooLarge)));
    jobs.resolve(&id, Resolution::Done(json!(1234))).await.unwrap();
    assert_eq!((parts(deliver(&jobs, &runs).await), runs.count()), ((1234, true), 0));
    let record = jobs.inspect(&id).await.unwrap();
    assert_eq!((record.state, record.status), (RecordState::Done, None));
}

#[tokio::test]
async fn a_job_whose_value_cannot_be_stored_is_done_all_the_same() {
    let (large, runs) = (builder().max_value(4).build().unwrap(), Runs::default());
    assert_eq!(parts(large.run("payouts", "m1", async |_| Ok(12345)).await), (12345, false));
    // JSON has no place for a map whose keys are pairs, so the first run gives what a repeat does.
    let (odd, map) = (builder().build().unwrap(), || BTreeMap::from([((1, 2), 3)]));
    let first: Ran<_> = odd.run("payouts", "m1", async move |_| Ok(map())).await;
    assert!(matches!(first, Err(JobError::Duplicate { .. })), "{first:?}");

    for jobs in [large, odd] {
        let error = deliver(&jobs, &runs).await.unwrap_err();
        assert!(matches!(error, JobError::Duplicate { source: None, .. }));
        assert_eq!((error.should_requeue(), runs.count()), (false, 0));
    }
}

#[tokio::test]
async fn a_value_of_another_type_does_not_run_the_job_again() {
    let (jobs, runs) = (builder().build().unwrap(), Runs::default());
    parts(jobs.run("payouts", "m1", async |_| Ok("text".to_owned())).await);
    let error = deliver(&jobs, &runs).await.unwrap_err();
    assert!(matches!(error, JobError::Duplicate { source: Some(_), .. }));
    assert_eq!((error.should_requeue(), runs.count()), (false, 0));
}

#[tokio::test]
async fn the_example_pays_each_message_once() {
    use Reply::{Acknowledge, DeadLetter, Requeue};
    let bank = Arc::<Bank>::default();
    let replies = queue::work(&bank).await.unwrap();
    let (ids, replies): (Vec<_>, Vec<_>) = replies.into_iter().unzip();
    assert_eq!(ids, ["m1", "m1", "m2", "m3", "m3", "m2"]);
    assert_eq!(replies, [Acknowledge, Acknowledge, Requeue, DeadLetter, DeadLetter, Acknowledge]);
    assert_eq!(*bank.paid.lock(), ["m1", "m3", "m2"]);
}
