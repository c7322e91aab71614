//! A job's run, and what its duplicates get.

use std::error::Error;
use std::panic::resume_unwind;
use std::time::Duration;

use http::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::result::{Completed, JobError, Meaning};
use crate::RecordId;
use crate::engine::{Answer, Ending, Interrupted, Run, Uncommitted, Verdict};
use crate::response::stored::{Draft, Keep, Stored};
use crate::store::{StoreError, StoreErrorKind};

pub(super) async fn run_job<T: Serialize, E>(
    run: Run,
    keep: Keep,
    job: impl Future<Output = Result<T, (Meaning, E)>>,
) -> Result<Completed<T>, JobError<E>> {
    match run.supervise(job).await {
        Ok(Ok(value)) => {
            let answer = done(&value, keep);
            succeed(run, answer).await.map(|()| Completed { value, replayed: false })
        }
        Ok(Err((meaning, error))) => Err(fail(run, meaning, Some(error)).await),
        Err(Interrupted::Stopped) => Err(fail(run, Meaning::Unstated, None).await),
        Err(Interrupted::Panic(panic)) => {
            fail::<E>(run, Meaning::Unstated, None).await;
            resume_unwind(panic)
        }
    }
}

async fn succeed<E>(run: Run, answer: Answer) -> Result<(), JobError<E>> {
    let record_id = run.record_id();
    if run.close() {
        let finished = run.finish_steps(Some(answer)).await;
        return finished.map_err(|verdict| unfinished(record_id, &verdict, None));
    }
    if !run.engine().terms.transactional {
        if run.engine().terms.resumable {
            run.report_uncovered();
        }
        run.settle(Ending::Done(answer)).await;
        return Ok(());
    }
    run.commit(answer).await.map_err(|uncommitted| match uncommitted {
        Uncommitted::Unavailable(cause) => JobError::StoreUnavailable(cause),
        Uncommitted::Rejected(cause) => {
            tracing::error!(error = &cause as &dyn Error, "the database refused the commit");
            JobError::CommitRefused(cause)
        }
        Uncommitted::InDoubt(cause) => {
            tracing::error!(%record_id, error = &cause as &dyn Error, "the job was not committed, and may have taken effect");
            JobError::InDoubt { record_id, source: None, retry_after: None }
        }
    })
}

/// `error` is `None` for a job that did not return.
async fn fail<E>(run: Run, meaning: Meaning, error: Option<E>) -> JobError<E> {
    let record_id = run.record_id();
    if run.close() {
        let verdict = run.finish_steps(None).await.err().unwrap_or(Verdict::InDoubt(None));
        return unfinished(record_id, &verdict, error);
    }
    if meaning == Meaning::Unknown && run.engine().terms.transactional {
        run.note_effect();
    }
    let (ending, doubt) = match meaning {
        Meaning::NoEffect => (Ending::Failed, None),
        Meaning::Unknown | Meaning::Unstated => (Ending::Unknown, run.record_in_doubt()),
    };
    match (run.roll_back(ending).await, doubt, error) {
        (Err(_), _, source) => JobError::InDoubt { record_id, source, retry_after: None },
        (Ok(()), Some((_, settles_itself)), source) => {
            let retry_after = settles_itself.then_some(Duration::ZERO);
            JobError::InDoubt { record_id, source, retry_after }
        }
        (Ok(()), None, Some(error)) => JobError::Failed(error),
        (Ok(()), None, None) => JobError::StoreUnavailable(StoreError::new(
            StoreErrorKind::Refused,
            "the job passed `max_run` or lost its lease, and was stopped with no effect",
        )),
    }
}

fn unfinished<E>(record_id: RecordId, verdict: &Verdict, source: Option<E>) -> JobError<E> {
    match *verdict {
        Verdict::Running | Verdict::InGrace(_) => JobError::InFlight,
        Verdict::InDoubt(retry_after) => JobError::InDoubt { record_id, source, retry_after },
        _ => JobError::InDoubt { record_id, source, retry_after: None },
    }
}

/// A value is stored as the body of a bare response, so that there is one stored format.
fn done(value: &impl Serialize, keep: Keep) -> Answer {
    let draft = Draft::new(&Response::new(()).into_parts().0, keep, 0);
    match serde_json::to_vec(value) {
        Ok(json) if draft.fits(json.len()) => draft.whole(&json, None),
        Ok(_) => {
            tracing::warn!("the job's value is past `max_value`, so it is not stored");
            draft.status_only()
        }
        Err(_) => {
            tracing::warn!("the job's value cannot be written as JSON, so it is not stored");
            draft.status_only()
        }
    }
}

pub(super) fn answer<T: DeserializeOwned, E>(
    record_id: RecordId,
    verdict: Verdict,
) -> Result<Completed<T>, JobError<E>> {
    let unreadable = || JobError::InDoubt { record_id, source: None, retry_after: None };
    match verdict {
        Verdict::Done(answer) => {
            let content = Stored::decode(&answer).ok_or_else(unreadable)?.content;
            let json = content.ok_or(JobError::Duplicate { source: None })?.body;
            let value = serde_json::from_slice(&json)
                .map_err(|error| JobError::Duplicate { source: Some(error) })?;
            Ok(Completed { value, replayed: true })
        }
        Verdict::Reused => Err(JobError::KeyReused),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => {
            Err(JobError::StoreUnavailable(error))
        }
        verdict => Err(unfinished(record_id, &verdict, None)),
    }
}
