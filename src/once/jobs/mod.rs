//! [`Jobs`]: the same engine for queue consumers and other work that is not HTTP.

mod builder;
mod deliver;
mod payload;
mod result;
mod run;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;

pub use self::builder::JobsBuilder;
pub use self::result::{AnyFailure, Completed, JobError, JobFailure};
use super::{Inspection, OnceLayer, Resolution};
use crate::engine::Kind;
use crate::request::User;
use crate::store::{Store, StoreError};
use crate::{Doubt, Doubts, RecordId, ResolveError, Scope, Sweep};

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
    pub(super) once: OnceLayer,
    label: Option<Arc<Label>>,
}

type Label = dyn Fn(&str, &str) -> Option<String> + Send + Sync;

impl Jobs {
    /// Starts with the default settings.
    pub fn builder(store: impl Store) -> JobsBuilder {
        JobsBuilder {
            has_transactions: store.transactions().is_some(),
            once: OnceLayer::builder(Arc::new(store) as Arc<dyn Store>, Scope::shared()),
            label: None,
        }
    }

    /// A readiness check: `Ok` only if a new job could be claimed now.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::check`].
    pub async fn check(&self) -> Result<(), StoreError> {
        self.once.check().await
    }

    /// Waits until every job has ended and its record is written. See [`OnceLayer::drain`].
    pub async fn drain(&self) {
        self.once.drain().await;
    }

    /// The record of the job with this `scope` and `key`. It does not call the store.
    pub fn record_id(&self, scope: &str, key: &str) -> RecordId {
        let namespace = &self.once.0.options.settings.namespace;
        User::of_job(scope).record_id(namespace, Kind::Key, &[key.as_bytes()])
    }

    /// Looks at a record, such as one that a [`JobError`] names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        Ok(Inspection { status: None, ..self.once.inspect(id).await? })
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
        self.once.resolve(id, as_response(resolution)).await
    }

    /// Lists the doubts of this namespace. See [`OnceLayer::doubts`].
    pub fn doubts(&self) -> Doubts {
        self.once.doubts()
    }

    /// Settles a doubt, provided that the finding is about the run that the record now holds.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::resolve_doubt`].
    pub async fn resolve_doubt(
        &self,
        doubt: &Doubt,
        resolution: Resolution<serde_json::Value>,
    ) -> Result<(), ResolveError> {
        self.once.resolve_doubt(doubt, as_response(resolution)).await
    }

    /// Hands these jobs' doubts to the reconciler, once. See [`OnceLayer::sweep`].
    ///
    /// # Errors
    ///
    /// If the store cannot be read to its end.
    pub async fn sweep(&self) -> Result<Sweep, StoreError> {
        self.once.sweeper(true).sweep().await
    }

    /// Sweeps for ever, with this pause in between. Spawn it on every instance: they take turns.
    pub fn sweep_every(&self, pause: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.once.sweeper(true).sweep_every(pause)
    }
}

fn as_response(resolution: Resolution<serde_json::Value>) -> Resolution {
    match resolution {
        Resolution::NoEffect => Resolution::NoEffect,
        Resolution::Done(value) => Resolution::Done(Response::new(Bytes::from(value.to_string()))),
    }
}

impl fmt::Debug for Jobs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Jobs").field(&self.once).finish()
    }
}
