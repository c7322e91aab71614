//! [`Jobs`]: the same engine for queue consumers and other work that is not HTTP.

mod builder;
mod result;

use std::panic::resume_unwind;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::builder::JobsBuilder;
pub use self::result::{Completed, JobError, JobFailure};
use super::{Inspection, OnceLayer, Resolution};
use crate::engine::{Detachable, Ending, Interrupted, Kind, Run, Subject, Verdict};
use crate::request::User;
use crate::response::stored::{Draft, Keep, Stored};
use crate::store::{Store, StoreError};
use crate::{Attempt, RecordId, RejectionKind, ResolveError, Scope};

/// Runs a job once for each key, and gives its value to every later delivery.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), tower_once::BoxError> {
/// use tower_once::{JobFailure, Jobs, store::MemoryStore};
///
/// let jobs = Jobs::builder(MemoryStore::new()).build()?;
/// let pay = async |_attempt| Ok::<_, JobFailure<std::io::Error>>("receipt 7".to_owned());
///
/// assert!(!jobs.run("payouts", "message-41", pay).await?.replayed);
/// assert!(jobs.run("payouts", "message-41", pay).await?.replayed);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Jobs(OnceLayer);

impl Jobs {
    /// Starts with the default settings.
    pub fn builder(store: impl Store) -> JobsBuilder {
        JobsBuilder { once: OnceLayer::builder(Arc::new(store) as Arc<dyn Store>, Scope::shared()) }
    }

    /// Runs `job` unless one with this `scope` and `key` has run, and stores its value as JSON.
    ///
    /// If this future is dropped once its claim is sent, the job goes on in a task of its own. If
    /// the job panics, the record is left in doubt and the panic goes on.
    ///
    /// # Errors
    ///
    /// If the job fails or is refused. [`JobError::should_requeue`] says what a consumer does.
    pub async fn run<T, E, F>(
        &self,
        scope: &str,
        key: &str,
        job: impl FnOnce(Attempt) -> F + Send + 'static,
    ) -> Result<Completed<T>, JobError<E>>
    where
        F: Future<Output = Result<T, JobFailure<E>>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        let layer = Arc::clone(&self.0.0);
        let id = self.record_id(scope, key);
        let key = (!scope.is_empty() && !key.is_empty()).then(|| key.to_owned());
        Detachable::new("job", &self.0.0.shared.tasks, |caller| async move {
            let trace = &caller.trace;
            if key.is_none() {
                trace.decided(RejectionKind::KeyMissing.code());
                return Err(JobError::KeyMissing);
            }
            trace.identified(id);
            let subject = Subject { id, payload: None, outer: None };
            match layer.engine(Kind::Key).claim(&subject, &caller, &mut || {}).await {
                Ok(run) => {
                    trace.decided("run");
                    let attempt = Attempt::new(Kind::Key, id, None, key.as_deref(), Some(&run));
                    run_job(run, layer.options.keep(), async { job(attempt).await }).await
                }
                Err(verdict) => {
                    let result = answer(id, verdict);
                    trace.decided(result.as_ref().map_or_else(JobError::decision, |_| "replay"));
                    result
                }
            }
        })
        .await
    }

    /// Waits until every job has ended and its record is written. See [`OnceLayer::drain`].
    pub async fn drain(&self) {
        self.0.drain().await;
    }

    /// The record of the job with this `scope` and `key`. It does not call the store.
    pub fn record_id(&self, scope: &str, key: &str) -> RecordId {
        let namespace = &self.0.0.options.settings.namespace;
        User::of_job(scope).record_id(namespace, Kind::Key, &[key.as_bytes()])
    }

    /// Looks at a record, such as one that a [`JobError`] names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        Ok(Inspection { status: None, ..self.0.inspect(id).await? })
    }

    /// Settles a record that is in doubt.
    ///
    /// # Errors
    ///
    /// If the record is not in doubt, the value is past `max_value`, or the store fails.
    pub async fn resolve(
        &self,
        id: &RecordId,
        resolution: Resolution<serde_json::Value>,
    ) -> Result<(), ResolveError> {
        let resolution = match resolution {
            Resolution::NoEffect => Resolution::NoEffect,
            Resolution::Done(value) => {
                Resolution::Done(Response::new(Bytes::from(value.to_string())))
            }
        };
        self.0.resolve(id, resolution).await
    }
}

async fn run_job<T: Serialize, E>(
    run: Run,
    keep: Keep,
    job: impl Future<Output = Result<T, JobFailure<E>>>,
) -> Result<Completed<T>, JobError<E>> {
    let record_id = run.record_id();
    let (ending, result) = match run.supervise(job).await {
        Ok(Ok(value)) => (done(&value, keep), Ok(Completed { value, replayed: false })),
        Ok(Err(JobFailure::NoEffect(error))) => (Ending::Failed, Err(JobError::Failed(error))),
        Ok(Err(JobFailure::Unknown(error))) => {
            (Ending::Unknown, Err(JobError::InDoubt { record_id, source: Some(error) }))
        }
        Err(Interrupted::Stopped) => {
            (Ending::Unknown, Err(JobError::InDoubt { record_id, source: None }))
        }
        Err(Interrupted::Panic(panic)) => {
            run.settle(Ending::Unknown).await;
            resume_unwind(panic)
        }
    };
    run.settle(ending).await;
    result
}

/// A value is stored as the body of a bare response, so that there is one stored format.
fn done(value: &impl Serialize, keep: Keep) -> Ending {
    let draft = Draft::new(&Response::new(()).into_parts().0, keep, 0);
    Ending::Done(match serde_json::to_vec(value) {
        Ok(json) if draft.fits(json.len()) => draft.whole(&json, None),
        Ok(_) => {
            tracing::warn!("the job's value is past `max_value`, so it is not stored");
            draft.status_only()
        }
        Err(_) => {
            tracing::warn!("the job's value cannot be written as JSON, so it is not stored");
            draft.status_only()
        }
    })
}

fn answer<T: DeserializeOwned, E>(
    record_id: RecordId,
    verdict: Verdict,
) -> Result<Completed<T>, JobError<E>> {
    let in_doubt = JobError::InDoubt { record_id, source: None };
    match verdict {
        Verdict::Done(answer) => {
            let content = Stored::decode(&answer).ok_or(in_doubt)?.content;
            let json = content.ok_or(JobError::Duplicate { source: None })?.body;
            let value = serde_json::from_slice(&json)
                .map_err(|error| JobError::Duplicate { source: Some(error) })?;
            Ok(Completed { value, replayed: true })
        }
        Verdict::Running => Err(JobError::InFlight),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => {
            Err(JobError::StoreUnavailable(error))
        }
        _ => Err(in_doubt),
    }
}
