//! How a job can end.

use std::time::Duration;

use crate::engine::Ruling;
use crate::store::StoreError;
use crate::{BoxError, RecordId, RejectionKind};

/// The value of a job that is done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completed<T> {
    /// What the job returned.
    pub value: T,
    /// Whether the value comes from the store, and the job did not run this time.
    pub replayed: bool,
}

/// A job's own error, together with whether the job had an effect. To be safe, the `?` operator
/// makes every error [`Unknown`](Self::Unknown).
#[derive(Debug)]
#[non_exhaustive]
pub enum JobFailure<E> {
    /// The job had no effect, so the next delivery runs.
    NoEffect(E),
    /// The job may have taken effect, so the record is left in doubt.
    Unknown(E),
}

impl<E> From<E> for JobFailure<E> {
    fn from(error: E) -> Self {
        Self::Unknown(error)
    }
}

/// An error of any type, returned by a job under [`Jobs::try_run`](crate::Jobs::try_run).
///
/// The `?` operator converts any `Error`, `anyhow::Error`, [`BoxError`] or [`JobFailure`] into it.
/// To say that a particular error had no effect, write `.map_err(JobFailure::NoEffect)?`.
#[derive(Debug)]
pub struct AnyFailure {
    /// Without it, the error counts as a handler's 500 does: the job is in doubt, unless a
    /// transaction or steps account for its effects.
    pub(super) stated: Option<Ruling>,
    pub(super) error: BoxError,
}

impl<E> JobFailure<E> {
    pub(super) fn into_parts(self) -> (Option<Ruling>, E) {
        match self {
            Self::NoEffect(error) => (Some(Ruling::NoEffect), error),
            Self::Unknown(error) => (Some(Ruling::Unknown), error),
        }
    }
}

impl<E: Into<BoxError>> From<E> for AnyFailure {
    fn from(error: E) -> Self {
        Self { stated: None, error: error.into() }
    }
}

impl<E: Into<BoxError>> From<JobFailure<E>> for AnyFailure {
    fn from(failure: JobFailure<E>) -> Self {
        let (stated, error) = failure.into_parts();
        Self { stated, error: error.into() }
    }
}

/// An error from [`Jobs::run`](crate::Jobs::run). Each variant says what to do with the message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError<E> {
    /// The job ran and failed without effect. Requeue.
    #[error("the job failed without effect")]
    Failed(#[source] E),
    /// Another delivery is running, or its effect can still land. Requeue, because that delivery
    /// can still fail.
    #[error("the job is already running")]
    InFlight,
    /// Either the job had no effect, or its commit got no answer. Requeue. The next delivery gets
    /// the stored value if the commit succeeded, and otherwise runs the job.
    #[error("the store is unavailable")]
    StoreUnavailable(#[source] StoreError),
    /// The job is done, but its value was too large to store or does not read back as its type.
    /// Acknowledge.
    #[error("the job is done, but its value was not stored or cannot be read")]
    #[non_exhaustive]
    Duplicate {
        /// Why the stored value could not be read.
        source: Option<serde_json::Error>,
    },
    /// This run or an earlier one may have taken effect. Requeue if there is a `retry_after`, and
    /// otherwise set the message aside for an operator.
    #[error("the job may have taken effect; its record is {record_id}")]
    #[non_exhaustive]
    InDoubt {
        /// The record to inspect and resolve.
        record_id: RecordId,
        /// The job's error, if this run caused the doubt.
        source: Option<E>,
        /// How long to wait before another delivery can make progress. It is `None` if only an
        /// operator can settle the doubt.
        retry_after: Option<Duration>,
    },
    /// The scope or the key is empty, and the job did not run. Set the message aside.
    #[error("a job needs a scope and a key")]
    KeyMissing,
    /// The key was used with another payload, and the job did not run. Set the message aside.
    #[error("the job's key was already used with a different payload")]
    KeyReused,
    /// The payload cannot be compared, and the job did not run. Set the message aside.
    #[error("the job's payload cannot be written as JSON")]
    PayloadInvalid(#[source] serde_json::Error),
    /// The database rejected the job's commit, for example because of a deferred constraint.
    /// Nothing was changed, and another delivery would fail in the same way. Set the message aside.
    #[error("the database refused the job's commit, and nothing was changed")]
    CommitRefused(#[source] StoreError),
    /// The job ignored a step's error before any effect. The log names the mistake. Set the message
    /// aside.
    #[error("the job ignored a step's error, and had no effect")]
    Misconfigured,
}

impl<E> JobError<E> {
    /// Whether the message should be delivered again later.
    pub fn should_requeue(&self) -> bool {
        matches!(
            self,
            Self::Failed(_)
                | Self::InFlight
                | Self::StoreUnavailable(_)
                | Self::InDoubt { retry_after: Some(_), .. }
        )
    }

    pub(super) fn decision(&self) -> &'static str {
        match self {
            Self::Failed(_) => "run",
            Self::InFlight => RejectionKind::InFlight.code(),
            Self::StoreUnavailable(_) => RejectionKind::StoreUnavailable.code(),
            Self::Duplicate { .. } => RejectionKind::Duplicate.code(),
            Self::InDoubt { .. } => RejectionKind::InDoubt.code(),
            Self::Misconfigured => RejectionKind::Misconfigured.code(),
            Self::KeyMissing => RejectionKind::KeyMissing.code(),
            Self::KeyReused => RejectionKind::KeyReused.code(),
            Self::PayloadInvalid(_) => RejectionKind::BodyUnreadable.code(),
            Self::CommitRefused(_) => RejectionKind::CommitRefused.code(),
        }
    }
}
