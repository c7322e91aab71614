//! The ways to hand a job over.

use std::error::Error;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::result::Meaning;
use super::run::{answer, run_job};
use super::{AnyFailure, Completed, JobError, JobFailure, Jobs, payload};
use crate::Attempt;
use crate::digest::Digest;
use crate::engine::{Detachable, Downstream, Kind, Recoverable, Subject};
use crate::once::recovery::describe;

impl Jobs {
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
        self.deliver(scope, key, Ok(None), job, JobFailure::into_parts).await
    }

    /// As [`run`](Self::run), but refuses a key that comes again with another `payload`.
    ///
    /// Payloads are compared as JSON values: the order of a map or a struct does not matter, and
    /// every digit does. A list's order matters too, so use a `BTreeSet` and not a `HashSet`.
    /// A delivery by `run`, or a record that `run` made, is matched by its key alone.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), and with [`JobError::KeyReused`] or [`JobError::PayloadInvalid`].
    pub fn run_with<T, E, F, P, J>(
        &self,
        scope: &str,
        key: &str,
        payload: &P,
        job: J,
    ) -> impl Future<Output = Result<Completed<T>, JobError<E>>> + Send + use<T, E, F, P, J>
    where
        P: Serialize + ?Sized,
        J: FnOnce(Attempt) -> F + Send + 'static,
        F: Future<Output = Result<T, JobFailure<E>>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
    {
        self.deliver(scope, key, payload::digest(payload), job, JobFailure::into_parts)
    }

    /// As [`run`](Self::run), for a job that returns an `anyhow::Error`, a
    /// [`BoxError`](crate::BoxError) or an [`AnyFailure`]. `?` then works on any error in the job,
    /// and on the result.
    ///
    /// An error leaves the job in doubt, unless it is a [`JobFailure::NoEffect`], or the job has
    /// taken its transaction or its steps, which account for its effects.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let jobs = tower_once::Jobs::builder(tower_once::store::MemoryStore::new()).build()?;
    /// let job = async |_attempt| anyhow::Ok("41".parse::<u64>()? + 1);
    /// assert_eq!(jobs.try_run("sums", "message-41", job).await?.value, 42);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run). The job's own error is in an `Arc`, since a `Box` is no `Error`.
    pub async fn try_run<T, E, F>(
        &self,
        scope: &str,
        key: &str,
        job: impl FnOnce(Attempt) -> F + Send + 'static,
    ) -> Result<Completed<T>, JobError<Arc<dyn Error + Send + Sync>>>
    where
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Into<AnyFailure> + 'static,
    {
        self.deliver(scope, key, Ok(None), job, shared).await
    }

    /// As [`try_run`](Self::try_run), with the payload of [`run_with`](Self::run_with).
    ///
    /// # Errors
    ///
    /// As [`run_with`](Self::run_with).
    pub fn try_run_with<T, E, F, P, J>(
        &self,
        scope: &str,
        key: &str,
        payload: &P,
        job: J,
    ) -> impl Future<Output = Result<Completed<T>, JobError<Arc<dyn Error + Send + Sync>>>>
    + Send
    + use<T, E, F, P, J>
    where
        P: Serialize + ?Sized,
        J: FnOnce(Attempt) -> F + Send + 'static,
        F: Future<Output = Result<T, E>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Into<AnyFailure> + 'static,
    {
        self.deliver(scope, key, payload::digest(payload), job, shared)
    }

    /// Nothing is sent until the future is polled.
    fn deliver<T, E, F, J, Failure>(
        &self,
        scope: &str,
        key: &str,
        payload: serde_json::Result<Option<Digest>>,
        job: J,
        judge: fn(Failure) -> (Meaning, E),
    ) -> Detachable<Result<Completed<T>, JobError<E>>>
    where
        J: FnOnce(Attempt) -> F + Send + 'static,
        F: Future<Output = Result<T, Failure>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        Failure: 'static,
    {
        let layer = Arc::clone(&self.once.0);
        let id = self.record_id(scope, key);
        let label = self.label.as_ref().and_then(|make| make(scope, key));
        let key = (!scope.is_empty() && !key.is_empty()).then(|| key.to_owned());
        Detachable::new("job", &self.once.0.shared.tasks, |caller| async move {
            let _locks = Attempt::keep_enclosing_locks();
            let trace = &caller.trace;
            let refused = |error: &JobError<E>| trace.decided(error.decision());
            let key = key.ok_or(JobError::KeyMissing).inspect_err(refused)?;
            let payload = payload.map_err(JobError::PayloadInvalid).inspect_err(refused)?;
            trace.identified(id);
            let subject = Subject { id, payload, outer: Attempt::enclosing_lock() };
            let description = describe(None, None, Some(&key), label.as_deref());
            let recoverable = Recoverable { description, reconciler: layer.reconciler.as_deref() };
            match layer.engine(Kind::Key).claim(&subject, &recoverable, &caller, &mut || {}).await {
                Ok(run) => {
                    trace.decided("run");
                    let mut attempt = Attempt::new(Kind::Key, id, None, Some(&key), Some(&run));
                    // With the payload in it, a deploy from `run` to `run_with` would change it.
                    attempt.downstream = Downstream::by_payload(id, None);
                    let job = Attempt::around(Some(attempt.clone()), async {
                        job(attempt).await.map_err(judge)
                    });
                    run_job(run, layer.options.keep(), job).await
                }
                Err(verdict) => {
                    answer(id, verdict).inspect(|_| trace.decided("replay")).inspect_err(refused)
                }
            }
        })
    }
}

fn shared(error: impl Into<AnyFailure>) -> (Meaning, Arc<dyn Error + Send + Sync>) {
    let AnyFailure(meaning, error) = error.into();
    (meaning, error.into())
}
