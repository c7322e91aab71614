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

/// What a delivery gets in place of its job's result. `source` is `None` for a job that did not
/// fail by itself.
fn instead<T: DeserializeOwned, E>(
    id: RecordId,
    finish: Finish,
    source: Option<E>,
) -> Result<Completed<T>, JobError<E>> {
    match (finish, source) {
        // The job may have committed a value of its own.
        (Finish::Overruled(verdict), source) => {
            answer(id, verdict, source).map(|value| Completed { value, replayed: false })
        }
        (Finish::InDoubt { record_id, retry }, source) => {
            Err(JobError::InDoubt { record_id, source, retry_after: retry })
        }
        (Finish::Done | Finish::Freed, Some(error)) => Err(JobError::Failed(error)),
        (Finish::Done | Finish::Freed, None) => Err(JobError::StoreUnavailable(StoreError::new(
            StoreErrorKind::Refused,
            "the job exceeded `max_run` or lost its lease, and was stopped with no effect",
        ))),
    }
}

/// The stored value or the refusal that a verdict stands for.
pub(super) fn answer<T: DeserializeOwned, E>(
    record_id: RecordId,
    verdict: Verdict,
    source: Option<E>,
) -> Result<T, JobError<E>> {
    let in_doubt = |retry_after| JobError::InDoubt { record_id, source, retry_after };
    match verdict {
        Verdict::Done(replay) => {
            let stored = Stored::decode(&replay.answer).ok_or_else(|| in_doubt(None))?;
            let json = stored.content.ok_or(JobError::Duplicate { source: None })?.body;
            value::read(&json).map_err(|error| JobError::Duplicate { source: Some(error) })
        }
        Verdict::Running | Verdict::InGrace(_) => Err(JobError::InFlight),
        Verdict::Reused => Err(JobError::KeyReused),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => {
            Err(JobError::StoreUnavailable(error))
        }
        Verdict::CommitRefused(error) => Err(JobError::CommitRefused(error)),
        Verdict::Misconfigured => Err(JobError::Misconfigured),
        Verdict::InDoubt(retry_after) => Err(in_doubt(retry_after)),
        _ => Err(in_doubt(None)),
    }
}
