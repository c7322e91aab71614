//! `?` in a job, and on its result.

use std::io;

use anyhow::Context;
use tower_once::store::MemoryStore;
use tower_once::{AnyFailure, Attempt, BoxError, JobError, JobFailure};

use crate::support::{AnyStore, builder, on_servers};

on_servers!(only_a_stated_failure_frees_the_key);

fn silence() -> io::Result<u8> {
    Err(io::Error::other("no answer"))
}

#[tokio::test]
async fn anyhow_errors_pass_through_with_their_causes() {
    let jobs = builder(MemoryStore::new()).build().unwrap();
    let job =
        async |_| -> anyhow::Result<u8> { Ok("1".parse::<u8>()? + silence().context("paying")?) };
    let consume = async { anyhow::Ok(jobs.try_run("payouts", "m1", job).await?.value) };
    let error = format!("{:#}", consume.await.unwrap_err());
    assert!(
        error.contains("may have taken effect") && error.ends_with("paying: no answer"),
        "{error}"
    );
}

#[tokio::test]
async fn boxed_errors_pass_through_and_keep_their_type() -> Result<(), BoxError> {
    let jobs = builder(MemoryStore::new()).resumable().build()?;
    let job = async |attempt: Attempt| -> Result<u8, BoxError> {
        let amount = attempt.key().unwrap_or_default().parse::<u8>()?;
        Ok(attempt.steps().step("pay").run(async |_| io::Result::Ok(amount)).await?)
    };
    assert_eq!(jobs.try_run_with("payouts", "7", "payload", job).await?.value, 7);
    let Err(JobError::InDoubt { source: Some(error), .. }) =
        jobs.try_run("payouts", "x", job).await
    else {
        panic!("not in doubt");
    };
    assert!(error.is::<std::num::ParseIntError>());
    Ok(())
}

async fn only_a_stated_failure_frees_the_key(store: AnyStore) {
    let jobs = builder(store).build().unwrap();
    let harmless = async |_| Ok::<_, AnyFailure>(silence().map_err(JobFailure::NoEffect)?);
    let unstated = async |_| Ok::<_, AnyFailure>(silence().context("paying")?);
    assert!(matches!(jobs.try_run("payouts", "m1", harmless).await, Err(JobError::Failed(_))));
    let failed = jobs.try_run("payouts", "m1", unstated).await;
    assert!(matches!(failed, Err(JobError::InDoubt { source: Some(_), .. })));
    let refused = jobs.try_run("payouts", "m1", harmless).await;
    assert!(matches!(refused, Err(JobError::InDoubt { source: None, .. })));
}

#[tokio::test]
async fn run_still_infers_its_error_type_from_a_question_mark() {
    let jobs = builder(MemoryStore::new()).build().unwrap();
    let error = jobs.run("payouts", "m1", |_| async { Ok(silence()? + 1) }).await;
    let _: &Result<tower_once::Completed<u8>, _> = &error;
    assert!(matches!(error, Err(JobError::InDoubt { source: Some(_), .. })));
}
