//! Why work under a lock gave no value.

use std::time::Duration;

use crate::store::StoreError;
use crate::{ConfigError, JobFailure, RejectionKind};

/// Why [`LockLayer::run`](super::LockLayer::run) has no value to give. Only after
/// [`Stopped`](Self::Stopped) has the work begun.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// Another holds the lock, and `wait` has passed.
    #[error("the user's lock is held")]
    Busy,
    /// The user is inside the cooldown.
    #[error("the user is cooling down for {time_left:?}")]
    #[non_exhaustive]
    CoolingDown {
        /// What is left of the cooldown.
        time_left: Duration,
    },
    /// The store is down, slow or full.
    #[error("the store is unavailable")]
    StoreUnavailable(#[source] StoreError),
    /// The lock would not be the one that the routes take, or the caller holds it already.
    #[error(transparent)]
    Misconfigured(ConfigError),
    /// The work passed `max_run`, or the job around it was stopped. It may have taken effect.
    #[error("the work was stopped, and may have taken effect")]
    Stopped,
}

impl LockError {
    /// Whether the work did not begin, and a later try can get the lock.
    pub fn should_requeue(&self) -> bool {
        matches!(self, Self::Busy | Self::CoolingDown { .. } | Self::StoreUnavailable(_))
    }

    /// For a job that has had no effect before it takes the lock. A refusal is then
    /// [`NoEffect`](JobFailure::NoEffect), where `?` alone would leave the job in doubt.
    pub fn into_failure(self) -> JobFailure<Self> {
        match self {
            Self::Stopped => JobFailure::Unknown(self),
            _ => JobFailure::NoEffect(self),
        }
    }

    pub(super) fn decision(&self) -> &'static str {
        match self {
            Self::Busy => RejectionKind::Busy.code(),
            Self::CoolingDown { .. } => RejectionKind::CoolingDown.code(),
            Self::StoreUnavailable(_) => RejectionKind::StoreUnavailable.code(),
            Self::Misconfigured(_) => RejectionKind::Misconfigured.code(),
            Self::Stopped => "run",
        }
    }
}
