//! A job's run, and what its duplicates get.

use std::panic::resume_unwind;
use std::time::Duration;

use http::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::result::{Completed, JobError, JobFailure};
use crate::RecordId;
use crate::engine::{Answer, Ending, Interrupted, Run, Verdict};
use crate::response::stored::{Draft, Keep, Stored};

pub(super) async fn run_job<T: Serialize, E>(
    run: Run,
    keep: Keep,
    job: impl Future<Output = Result<T, JobFailure<E>>>,
) -> Result<Completed<T>, JobError<E>> {
    let record_id = run.record_id();
    let (ending, result) = match run.supervise(job).await {
        Ok(Ok(value)) => (Ending::Done(done(&value, keep)), Ok(value)),
        Ok(Err(JobFailure::NoEffect(error))) => (Ending::Failed, Err(Some(error))),
        Ok(Err(JobFailure::Unknown(error))) => (Ending::Unknown, Err(Some(error))),
        Err(Interrupted::Stopped) => (Ending::Unknown, Err(None)),
        Err(Interrupted::Panic(panic)) => {
            run.settle(Ending::Unknown).await;
            resume_unwind(panic)
        }
    };
    let in_doubt = |source, retry_after| JobError::InDoubt { record_id, source, retry_after };
    let completed = |value| Completed { value, replayed: false };

    if run.close() {
        let answer = if let Ending::Done(answer) = ending { Some(answer) } else { None };
        return match (run.finish_steps(answer).await, result) {
            (Ok(()), Ok(value)) => Ok(completed(value)),
            (Err(Verdict::InGrace(_)), _) => Err(JobError::InFlight),
            (Err(Verdict::InDoubt(pause)), result) => Err(in_doubt(result.err().flatten(), pause)),
            (_, result) => Err(in_doubt(result.err().flatten(), None)),
        };
    }
    if result.is_ok() && run.engine().terms.resumable {
        run.report_uncovered();
    }
    let doubt = run.record_in_doubt().filter(|_| matches!(ending, Ending::Unknown));
    run.settle(ending).await;
    result.map(completed).map_err(|error| match (doubt, error) {
        (Some((_, settles_itself)), error) => {
            in_doubt(error, settles_itself.then_some(Duration::ZERO))
        }
        (None, Some(error)) => JobError::Failed(error),
        (None, None) => in_doubt(None, Some(Duration::ZERO)),
    })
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
    let in_doubt = |retry_after| JobError::InDoubt { record_id, source: None, retry_after };
    match verdict {
        Verdict::Done(answer) => {
            let content = Stored::decode(&answer).ok_or_else(|| in_doubt(None))?.content;
            let json = content.ok_or(JobError::Duplicate { source: None })?.body;
            let value = serde_json::from_slice(&json)
                .map_err(|error| JobError::Duplicate { source: Some(error) })?;
            Ok(Completed { value, replayed: true })
        }
        Verdict::Running | Verdict::InGrace(_) => Err(JobError::InFlight),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => {
            Err(JobError::StoreUnavailable(error))
        }
        Verdict::InDoubt(pause) => Err(in_doubt(pause)),
        _ => Err(in_doubt(None)),
    }
}
