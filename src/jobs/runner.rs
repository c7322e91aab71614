//! [`Jobs`] itself: the ways to hand a job over, and its records.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::payload;
use super::result::{AnyFailure, Completed, JobError, JobFailure};
use super::run::{answer, run_job};
use crate::digest::Digest;
use crate::engine::{Claimant, Detachable, Kind, Outer, Ruling, Subject};
use crate::format::Description;
use crate::records::Records;
use crate::request::User;
use crate::store::StoreError;
use crate::{
    Attempt, Doubt, Doubts, EraseError, Inspection, RecordId, Resolution, ResolveError, Sweep,
};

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
#[derive(Clone)]
pub struct Jobs {
    pub(super) records: Records,
    pub(super) label: Option<Arc<Label>>,
}

pub(super) type Label = dyn Fn(&str, &str) -> Option<String> + Send + Sync;

impl Jobs {
    /// Runs `job` unless one with this `scope` and `key` has run, and stores its value as JSON.
    /// Every delivery gets the value as it reads back from JSON, the first included.
    ///
    /// If this future is dropped once its claim is sent, the job goes on in a task of its own. If
    /// the job panics, the record is left in doubt and the panic continues in the caller.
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
    /// Payloads are compared only if both deliveries have one.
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
    /// As [`run`](Self::run). The job's own error is in an `Arc`, because `Box<dyn Error>` does not
    /// implement `Error`.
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
        judge: fn(Failure) -> (Option<Ruling>, E),
    ) -> Detachable<Result<Completed<T>, JobError<E>>>
    where
        J: FnOnce(Attempt) -> F + Send + 'static,
        F: Future<Output = Result<T, Failure>> + Send,
        T: Serialize + DeserializeOwned + Send + 'static,
        E: Send + 'static,
        Failure: 'static,
    {
        let (records, id) = (self.records.clone(), self.record_id(scope, key));
        let label = self.label.as_ref().and_then(|make| make(scope, key));
        let key = (!scope.is_empty() && !key.is_empty()).then(|| key.to_owned());
        Detachable::new("job", &self.records.engine.shared.tasks, |caller| async move {
            let trace = &caller.trace;
            let refused = |error: &JobError<E>| trace.decided(error.decision());
            let key = key.ok_or(JobError::KeyMissing).inspect_err(refused)?;
            let payload = payload.map_err(JobError::PayloadInvalid).inspect_err(refused)?;
            trace.identified(id);
            let description = Description::new(None, Some(&key), label.as_deref());
            let mut claimant = Claimant {
                engine: &records.engine,
                subject: Subject { payload, key: Some(&key), description, ..Subject::new(id) },
                reconciler: records.reconciler.as_deref(),
                caller: &caller,
                outer: Outer::keeping(None),
            };
            match claimant.claim(&mut || {}).await {
                Ok(run) => {
                    trace.decided("run");
                    let attempt = Attempt(run.context().clone());
                    run_job(run, records.keep, async { job(attempt).await.map_err(judge) }).await
                }
                Err(verdict) => {
                    let value = answer(id, verdict, None).inspect_err(refused)?;
                    trace.decided("replay");
                    Ok(Completed { value, replayed: true })
                }
            }
        })
    }

    /// A readiness check: `Ok` only if a new job could be claimed now.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::check`](crate::OnceLayer::check).
    pub async fn check(&self) -> Result<(), StoreError> {
        self.records.engine.check().await
    }

    /// Waits until every job has ended and its record is written. See
    /// [`OnceLayer::drain`](crate::OnceLayer::drain).
    pub async fn drain(&self) {
        self.records.engine.shared.tasks.drain().await;
    }

    /// The record of the job with this `scope` and `key`. It does not call the store.
    pub fn record_id(&self, scope: &str, key: &str) -> RecordId {
        let namespace = &self.records.engine.terms.namespace;
        User::of_job(scope).record_id(namespace, Kind::Job, &[key.as_bytes()])
    }

    /// Looks at a record, such as one that a [`JobError`] names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        Ok(Inspection { status: None, ..self.records.inspect(*id).await? })
    }

    /// Settles a record that is in doubt.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::resolve`](crate::OnceLayer::resolve). The limit on a value is `max_value`,
    /// and `Done` is refused for a request's record.
    pub async fn resolve(
        &self,
        id: &RecordId,
        resolution: Resolution<serde_json::Value>,
    ) -> Result<(), ResolveError> {
        self.records.resolve(*id, None, resolution).await
    }

    /// Lists the doubts of this namespace. See [`OnceLayer::doubts`](crate::OnceLayer::doubts).
    pub fn doubts(&self) -> Doubts {
        self.records.doubts()
    }

    /// Settles a doubt, provided that no other run has begun since it was read.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::resolve_doubt`](crate::OnceLayer::resolve_doubt).
    pub async fn resolve_doubt(
        &self,
        doubt: &Doubt,
        resolution: Resolution<serde_json::Value>,
    ) -> Result<(), ResolveError> {
        self.records.resolve(doubt.record_id(), Some(doubt), resolution).await
    }

    /// Drops a job's stored value, and keeps the fact that it ran. Later deliveries get
    /// [`JobError::Duplicate`]. See [`OnceLayer::erase`](crate::OnceLayer::erase).
    ///
    /// # Errors
    ///
    /// If the record is pending or in doubt, or the store fails.
    pub async fn erase(&self, id: &RecordId) -> Result<bool, EraseError> {
        self.records.erase(*id).await
    }

    /// Hands these jobs' doubts to the reconciler, once. See
    /// [`OnceLayer::sweep`](crate::OnceLayer::sweep).
    ///
    /// # Errors
    ///
    /// If the store cannot be read to its end.
    pub async fn sweep(&self) -> Result<Sweep, StoreError> {
        self.records.sweep().await
    }

    /// Sweeps forever, with this pause between sweeps. Spawn it on every instance: they take turns.
    pub fn sweep_every(&self, pause: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.records.clone().sweep_every(pause)
    }
}

fn shared(error: impl Into<AnyFailure>) -> (Option<Ruling>, Arc<dyn Error + Send + Sync>) {
    let AnyFailure { stated, error } = error.into();
    (stated, error.into())
}

impl fmt::Debug for Jobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let namespace = &self.records.engine.terms.namespace;
        f.debug_struct("Jobs").field("namespace", namespace).finish_non_exhaustive()
    }
}
