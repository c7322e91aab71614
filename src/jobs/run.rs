//! Translating between a job and the engine: its run, and what its duplicates get.

use std::panic::resume_unwind;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::result::{Completed, JobError};
use crate::engine::{Finish, Interrupted, Report, Ruling, Run, Verdict};
use crate::response::stored::{Draft, Keep, Stored};
use crate::store::{StoreError, StoreErrorKind};
use crate::{RecordId, value};

/// The job's error comes with what the job has said of it, if anything.
pub(super) async fn run_job<T: Serialize + DeserializeOwned, E>(
    run: Run,
    keep: Keep,
    job: impl Future<Output = Result<T, (Option<Ruling>, E)>>,
) -> Result<Completed<T>, JobError<E>> {
    let id = run.lease().id;
    run.keep(keep);
    let (report, error) = match run.drive(job).await {
        Ok(Ok(value)) => return succeed(run, keep, value).await,
        Ok(Err((stated, error))) => {
            (stated.map_or_else(Report::unknown, Report::stated), Some(error))
        }
        Err(Interrupted::Stopped) => (Report::unknown(), None),
        Err(Interrupted::Panic(panic)) => {
            run.finish(Report::unknown()).await;
            resume_unwind(panic)
        }
    };
    instead(id, run.finish(report).await, error)
}

async fn succeed<T: Serialize + DeserializeOwned, E>(
    run: Run,
    keep: Keep,
    value: T,
) -> Result<Completed<T>, JobError<E>> {
    let (id, draft) = (run.lease().id, Draft::of_value(keep));
    let (answer, value) = match value::store(value) {
        Ok((value, json)) => {
            if !draft.fits(json.len()) {
                tracing::warn!("the job's value is larger than `max_value`, so it is not stored");
            }
            (draft.whole(&json, None), Ok(value))
        }
        Err(error) => {
            tracing::error!("the job is done, but its value cannot be read back from JSON");
            (draft.status_only(), Err(JobError::Duplicate { source: Some(error) }))
        }
    };
    match run.finish(Report::done(answer)).await {
        Finish::Done => value.map(|value| Completed { value, replayed: false }),
        finish => instead(id, finish, None),
    }
}

/// What a delivery gets in place of its job's result. A job may have committed a value of its own.
fn instead<T: DeserializeOwned, E>(
    id: RecordId,
    finish: Finish,
    source: Option<E>,
) -> Result<Completed<T>, JobError<E>> {
    match finish {
        Finish::Overruled(done @ Verdict::Done(_)) => {
            answer(id, done).map(|stored| Completed { replayed: false, ..stored })
        }
        finish => Err(failure(id, finish, source)),
    }
}

/// `source` is `None` for a job that did not fail by itself.
fn failure<E>(id: RecordId, finish: Finish, source: Option<E>) -> JobError<E> {
    match (finish, source) {
        (Finish::Overruled(verdict), source) => refusal(id, verdict, source),
        (Finish::InDoubt { record_id, retry }, source) => {
            JobError::InDoubt { record_id, source, retry_after: retry }
        }
        (Finish::Done | Finish::Freed, Some(error)) => JobError::Failed(error),
        (Finish::Done | Finish::Freed, None) => JobError::StoreUnavailable(StoreError::new(
            StoreErrorKind::Refused,
            "the job exceeded `max_run` or lost its lease, and was stopped with no effect",
        )),
    }
}

fn refusal<E>(record_id: RecordId, verdict: Verdict, source: Option<E>) -> JobError<E> {
    match verdict {
        Verdict::Running | Verdict::InGrace(_) => JobError::InFlight,
        Verdict::Reused => JobError::KeyReused,
        Verdict::Unavailable(error) | Verdict::Withheld(error) => JobError::StoreUnavailable(error),
        Verdict::CommitRefused(error) => JobError::CommitRefused(error),
        Verdict::Misconfigured => JobError::Misconfigured,
        Verdict::InDoubt(retry_after) => JobError::InDoubt { record_id, source, retry_after },
        _ => JobError::InDoubt { record_id, source, retry_after: None },
    }
}

/// What a delivery gets that does not run.
pub(super) fn answer<T: DeserializeOwned, E>(
    id: RecordId,
    verdict: Verdict,
) -> Result<Completed<T>, JobError<E>> {
    let Verdict::Done(replay) = verdict else { return Err(refusal(id, verdict, None)) };
    let stored = Stored::decode(&replay.answer);
    let content = stored.ok_or_else(|| refusal(id, Verdict::InDoubt(None), None))?.content;
    let json = content.ok_or(JobError::Duplicate { source: None })?.body;
    let value = value::read(&json).map_err(|error| JobError::Duplicate { source: Some(error) })?;
    Ok(Completed { value, replayed: true })
}
