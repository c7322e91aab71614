//! How a job can end.

use std::time::Duration;

use crate::store::StoreError;
use crate::{RecordId, RejectionKind};

/// The value of a job that is done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completed<T> {
    /// What the job returned.
    pub value: T,
    /// Whether the value comes from the store, and the job did not run this time.
    pub replayed: bool,
}

/// A job's own error, with what it means. `?` makes it [`Unknown`](Self::Unknown), the safe side.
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

/// Why [`Jobs::run`](super::Jobs::run) has no value to give.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JobError<E> {
    /// The job ran and failed without effect. Requeue.
    #[error("the job failed without effect")]
    Failed(#[source] E),
    /// Another delivery is running, or its effect may yet land. Requeue, since it may yet fail.
    #[error("the job is already running")]
    InFlight,
    /// The job did not run. Requeue.
    #[error("the store is unavailable")]
    StoreUnavailable(#[source] StoreError),
    /// The job is done, but its value was not stored or no longer reads as its type. Acknowledge.
    #[error("the job is done, and its value is not to be had")]
    #[non_exhaustive]
    Duplicate {
        /// Why the stored value does not read.
        source: Option<serde_json::Error>,
    },
    /// This run or an earlier one may have taken effect. Requeue if there is a `retry_after`, and
    /// otherwise set the message aside for an operator.
    #[error("the job may have taken effect; its record is {record_id}")]
    #[non_exhaustive]
    InDoubt {
        /// The record to inspect and resolve.
        record_id: RecordId,
        /// The job's error, if it was this run that ended so.
        source: Option<E>,
        /// When a reconciler or the job's steps can carry on, if they can.
        retry_after: Option<Duration>,
    },
    /// The scope or the key is empty, and the job did not run. Set the message aside.
    #[error("a job needs a scope and a key")]
    KeyMissing,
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
            Self::KeyMissing => RejectionKind::KeyMissing.code(),
        }
    }
}
