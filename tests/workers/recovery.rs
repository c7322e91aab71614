//! Doubts, reconcilers and steps, for jobs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::{Router, routing};
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::json;
use testbed::eventually;
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{
    AnyFailure, Attempt, BoxError, Completed, Doubt, DoubtCause, JobError, JobFailure, Jobs,
    JobsBuilder, OnceLayer, Resolution, ResolveError, Scope,
};

use crate::support::{AMPLE, AnyStore, Runs, SECOND, builder, doubts, on_servers, post};

on_servers!(
    a_doubt_is_listed_and_resolved,
    a_redelivery_or_a_sweep_finds_the_effect,
    no_effect_runs_the_job_again,
    a_redelivery_resumes_the_steps,
    step_done_lets_a_redelivery_do_the_rest,
    each_reconciler_gets_only_its_own_kind,
);

const SHORT_GRACE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
enum Line {
    Sound,
    LosesRequest,
    LosesReply,
}

/// Pays whenever it is asked, even for an id that it has seen.
#[derive(Clone, Default)]
struct Bank {
    asked: Arc<Mutex<Vec<String>>>,
    paid: Arc<Mutex<Vec<String>>>,
}

impl Bank {
    async fn pay(&self, id: String, line: Line) -> io::Result<usize> {
        self.asked.lock().push(id.clone());
        let mut paid = self.paid.lock();
        paid.extend((line != Line::LosesRequest).then_some(id));
        if line == Line::Sound { Ok(paid.len()) } else { Err(io::ErrorKind::TimedOut.into()) }
    }

    async fn find(&self, id: String) -> io::Result<Option<usize>> {
        Ok(self.paid.lock().iter().position(|paid| *paid == id).map(|index| index + 1))
    }

    fn reconciling(&self, jobs: JobsBuilder) -> Jobs {
        let bank = self.clone();
        let find = move |doubt: Doubt| {
            let bank = bank.clone();
            async move {
                let receipt = bank.find(doubt.downstream_id().ok_or("no id")?).await?;
                Ok(receipt.map_or(Resolution::NoEffect, |receipt| Resolution::Done(json!(receipt))))
            }
        };
        jobs.reconcile("payouts", find).build().unwrap()
    }

    async fn deliver(
        &self,
        jobs: &Jobs,
        key: &str,
        line: Line,
    ) -> Result<Completed<usize>, JobError<io::Error>> {
        let bank = self.clone();
        let job = async move |attempt: Attempt| {
            bank.pay(attempt.downstream_id(), line).await.map_err(JobFailure::Unknown)
        };
        jobs.run_with("payouts", key, "pay 10", job).await
    }
}

async fn a_doubt_is_listed_and_resolved(store: AnyStore) {
    let jobs = builder(store).grace(10 * AMPLE).label(|scope, key| Some(format!("{scope}:{key}")));
    let (jobs, bank) = (jobs.build().unwrap(), Bank::default());
    assert!(!bank.deliver(&jobs, "m1", Line::LosesReply).await.unwrap_err().should_requeue());
    let [doubt] = &doubts(&jobs).await[..] else { panic!("not one doubt") };
    assert_eq!(
        (doubt.key(), doubt.label(), doubt.method()),
        (Some("m1"), Some("payouts:m1"), None)
    );
    assert_eq!(doubt.record_id(), jobs.record_id("payouts", "m1"));
    assert_eq!(doubt.downstream_id().as_ref(), bank.paid.lock().first());
    assert_eq!(doubt.cause(), DoubtCause::UnknownOutcome);
    assert!(doubt.time_left() > Duration::from_hours(29 * 24));

    let early = jobs.resolve_doubt(doubt, Resolution::NoEffect).await;
    assert!(matches!(early, Err(ResolveError::WithinGrace { .. })));
    jobs.resolve_doubt(doubt, Resolution::Done(json!(77))).await.unwrap();
    assert_eq!(bank.deliver(&jobs, "m1", Line::Sound).await.unwrap().value, 77);
    assert!(doubts(&jobs).await.is_empty());
}

async fn a_redelivery_or_a_sweep_finds_the_effect(store: AnyStore) {
    let bank = Bank::default();
    let jobs = bank.reconciling(builder(store));
    for key in ["m1", "m2"] {
        assert!(bank.deliver(&jobs, key, Line::LosesReply).await.unwrap_err().should_requeue());
    }
    let again = bank.deliver(&jobs, "m1", Line::Sound).await.unwrap();
    assert_eq!((again.value, again.replayed), (1, true));
    let sweep = jobs.sweep().await.unwrap();
    assert_eq!((sweep.found, sweep.done, sweep.left), (1, 1, 0));
    assert_eq!(bank.deliver(&jobs, "m2", Line::Sound).await.unwrap().value, 2);
    assert_eq!(bank.asked.lock().len(), 2);
    let other = jobs.try_run_with("payouts", "m2", "pay 99", async |_| io::Result::Ok(0)).await;
    assert!(matches!(other, Err(JobError::KeyReused)));
}

async fn no_effect_runs_the_job_again(store: AnyStore) {
    let bank = Bank::default();
    let jobs = bank.reconciling(builder(store).grace(SHORT_GRACE));
    bank.deliver(&jobs, "m1", Line::LosesRequest).await.unwrap_err();
    let done = eventually("the job runs", || async {
        let result = bank.deliver(&jobs, "m1", Line::Sound).await;
        result.inspect_err(|error| assert!(error.should_requeue(), "{error:?}")).ok()
    });
    assert!(!done.await.replayed);
    let (asked, paid) = (bank.asked.lock(), bank.paid.lock());
    assert_eq!((paid.len(), asked.len(), &asked[0]), (1, 2, &asked[1]));
}

#[tokio::test(start_paused = true)]
async fn no_effect_is_trusted_only_after_the_grace() {
    let bank = Bank::default();
    let jobs = bank.reconciling(builder(MemoryStore::new()));
    bank.deliver(&jobs, "m1", Line::LosesRequest).await.unwrap_err();
    for _ in 0..29 {
        assert!(matches!(bank.deliver(&jobs, "m1", Line::Sound).await, Err(JobError::InFlight)));
        sleep(SECOND).await;
    }
    tokio::spawn(jobs.sweep_every(SECOND));
    sleep(5 * SECOND).await;
    assert!(doubts(&jobs).await.is_empty());
    assert!(!bank.deliver(&jobs, "m1", Line::Sound).await.unwrap().replayed);
}

#[tokio::test(start_paused = true)]
async fn a_finding_about_an_earlier_run_is_refused() {
    let (jobs, bank) = (builder(MemoryStore::new()).build().unwrap(), Bank::default());
    bank.deliver(&jobs, "m1", Line::LosesRequest).await.unwrap_err();
    let stale = doubts(&jobs).await.remove(0);
    sleep(AMPLE).await;
    jobs.resolve_doubt(&stale, Resolution::NoEffect).await.unwrap();
    bank.deliver(&jobs, "m1", Line::LosesReply).await.unwrap_err();
    sleep(AMPLE).await;
    let late = jobs.resolve_doubt(&stale, Resolution::NoEffect).await;
    assert!(matches!(late, Err(ResolveError::Changed)));
}

async fn a_redelivery_resumes_the_steps(store: AnyStore) {
    let jobs = builder(store).resumable().build().unwrap();
    let (bank, bookings) = (Bank::default(), Runs::default());
    let deliver = |key, line, has_check| {
        let (bank, bookings) = (bank.clone(), bookings.clone());
        jobs.try_run("rides", key, async move |attempt: Attempt| -> Result<usize, AnyFailure> {
            let steps = attempt.steps();
            steps.step("book").run(async |_| io::Result::Ok(bookings.add())).await?;
            let charge = steps.step("charge");
            let charge = if has_check { charge.check(|id| bank.find(id)) } else { charge };
            Ok(charge.run(|id| bank.pay(id, line)).await?)
        })
    };
    assert!(deliver("m1", Line::LosesReply, true).await.unwrap_err().should_requeue());
    let steps = doubts(&jobs).await[0].steps();
    assert_eq!((steps.finished(), steps.open()), (vec!["book".into()], Some("charge".into())));
    assert_eq!(deliver("m1", Line::Sound, true).await.unwrap().value, 1);
    assert_eq!((bookings.count(), bank.asked.lock().len()), (1, 1));

    // With no check, no redelivery can help.
    for line in [Line::LosesReply, Line::Sound] {
        let error = deliver("m2", line, false).await.unwrap_err();
        assert!(matches!(error, JobError::InDoubt { .. }) && !error.should_requeue(), "{error:?}");
    }
    assert_eq!((bookings.count(), bank.asked.lock().len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_finishes_the_steps_of_a_message_that_never_comes_again() {
    let mails = Runs::default();
    let sender = mails.clone();
    let finish = move |doubt: Doubt| {
        let mails = sender.clone();
        async move {
            let steps = doubt.steps();
            let charge: u8 = steps.get("charge")?.ok_or("not charged")?;
            steps.step("mail").run(async |_| io::Result::Ok(mails.add())).await?;
            Ok(Resolution::Done(json!(charge)))
        }
    };
    let jobs = builder(MemoryStore::new()).resumable().reconcile("rides", finish).build().unwrap();
    let job = async |attempt: Attempt| -> Result<u8, BoxError> {
        attempt.steps().step("charge").run(async |_| io::Result::Ok(7)).await?;
        Err("between two steps".into())
    };
    assert!(jobs.try_run("rides", "m1", job).await.unwrap_err().should_requeue());
    assert_eq!(jobs.sweep().await.unwrap().done, 0);
    sleep(AMPLE).await;
    assert_eq!((jobs.sweep().await.unwrap().done, mails.count()), (1, 1));
    assert_eq!(jobs.try_run("rides", "m1", job).await.unwrap().value, 7);
}

async fn each_reconciler_gets_only_its_own_kind(store: AnyStore) {
    let (bank, calls) = (Bank::default(), Runs::default());
    let jobs = bank.reconciling(builder(store.clone()).grace(SHORT_GRACE));
    let counter = calls.clone();
    let once = OnceLayer::builder(store, Scope::shared()).store_timeout(AMPLE).grace(SHORT_GRACE);
    let once = once.reconcile("payouts", move |doubt: Doubt| {
        counter.add();
        async move {
            Ok(Resolution::Done(http::Response::new(
                doubt.path().ok_or("a job")?.to_owned().into(),
            )))
        }
    });
    let once = once.build().unwrap();
    let app = Router::new().route("/", routing::post(async || StatusCode::INTERNAL_SERVER_ERROR));
    post(&app.layer(once.clone()), &[("idempotency-key", "m1")]).await;

    // The jobs' reconciler would find no payout, and free the request's key.
    sleep(2 * SHORT_GRACE).await;
    let sweep = jobs.sweep().await.unwrap();
    assert_eq!((sweep.found, sweep.left, sweep.failed), (1, 1, 0));
    bank.deliver(&jobs, "m1", Line::LosesReply).await.unwrap_err();
    let sweep = once.sweep().await.unwrap();
    assert_eq!((sweep.found, sweep.done, sweep.left, calls.count()), (2, 1, 1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_resumable_job_that_never_takes_its_steps_is_in_doubt() {
    let (jobs, bank) = (builder(MemoryStore::new()).resumable().build().unwrap(), Bank::default());
    for _ in 0..2 {
        let error = bank.deliver(&jobs, "m1", Line::Sound).await.unwrap_err();
        assert!(matches!(error, JobError::InDoubt { .. }) && !error.should_requeue(), "{error:?}");
    }
    assert_eq!(bank.asked.lock().len(), 1);
    assert_eq!(doubts(&jobs).await[0].downstream_id().as_ref(), bank.paid.lock().first());
}

#[tokio::test(start_paused = true)]
async fn every_delivery_gets_the_same_value() {
    let jobs = builder(MemoryStore::new()).build().unwrap();
    for cents in 0..2000 {
        let (key, price) = (cents.to_string(), f64::from(cents) / 100.0 * 1.1);
        for replayed in [false, true] {
            let job = async move |_| io::Result::Ok((price, Some(None::<u8>)));
            let done = jobs.try_run("prices", &key, job).await.unwrap();
            assert_eq!((done.value, done.replayed), ((price, None), replayed));
        }
    }
    let runs = Runs::default();
    for _ in 0..2 {
        let runs = runs.clone();
        let job = async move |_| io::Result::Ok((runs.add(), f64::INFINITY));
        let error = jobs.try_run("prices", "infinite", job).await.unwrap_err();
        assert!(matches!(error, JobError::Duplicate { .. }), "{error:?}");
    }
    assert_eq!(runs.count(), 1);
}

async fn step_done_lets_a_redelivery_do_the_rest(store: AnyStore) {
    let (jobs, bank) = (builder(store).resumable().build().unwrap(), Bank::default());
    let deliver = |line| {
        let bank = bank.clone();
        jobs.try_run("rides", "m1", async move |attempt: Attempt| -> Result<_, AnyFailure> {
            let steps = attempt.steps();
            let charge = steps.step("charge").run(|id| bank.pay(id, line)).await?;
            Ok((charge, steps.step("tip").run(|id| bank.pay(id, line)).await?))
        })
    };
    assert!(!deliver(Line::LosesReply).await.unwrap_err().should_requeue());
    let doubt = doubts(&jobs).await.remove(0);
    jobs.resolve_doubt(&doubt, Resolution::step_done("charge", 81)).await.unwrap();
    assert_eq!(deliver(Line::Sound).await.unwrap().value, (81, 2));
    assert_eq!(bank.asked.lock().len(), 2);
}
