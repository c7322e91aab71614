//! Why work under a lock gave no value.

use std::time::Duration;

use crate::store::StoreError;
use crate::{ConfigError, JobFailure, RejectionKind};

/// An error from [`LockLayer::run`](crate::LockLayer::run). The work did not start, unless the
/// error is [`Stopped`](Self::Stopped) or [`Lost`](Self::Lost).
///
/// With axum it is a response: the refusal that the layer itself would give, through `on_reject`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LockError {
    /// Another request or worker holds the lock, and `wait` has passed.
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
    /// The call is a mistake. For example, the scope could never find this user id, or the caller
    /// already holds the lock.
    #[error(transparent)]
    Misconfigured(ConfigError),
    /// The work ran for longer than `max_run`, or the job around it was stopped. It may have taken
    /// effect.
    #[error("the work was stopped, and may have taken effect")]
    Stopped,
    /// The work ran to its end, but the lock's lease was lost meanwhile, so another holder may have
    /// run at the same time. A transaction around the work is rolled back.
    #[error("the lock's lease was lost while the work ran, and the work may have taken effect")]
    Lost,
}

impl LockError {
    /// Whether the work did not begin, and a later try can get the lock.
    pub fn should_requeue(&self) -> bool {
        matches!(self, Self::Busy | Self::CoolingDown { .. } | Self::StoreUnavailable(_))
    }

    /// Turns a refusal into [`NoEffect`](JobFailure::NoEffect), so that the job's next delivery
    /// runs. With `?` alone the job would be left in doubt. Use it only if the job has had no
    /// effect before it takes the lock.
    pub fn into_failure(self) -> JobFailure<Self> {
        match self {
            Self::Stopped | Self::Lost => JobFailure::Unknown(self),
            _ => JobFailure::NoEffect(self),
        }
    }

    pub(super) fn decision(&self) -> &'static str {
        match self {
            Self::Busy => RejectionKind::Busy.code(),
            Self::CoolingDown { .. } => RejectionKind::CoolingDown.code(),
            Self::StoreUnavailable(_) => RejectionKind::StoreUnavailable.code(),
            Self::Misconfigured(_) => RejectionKind::Misconfigured.code(),
            Self::Stopped | Self::Lost => "run",
        }
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for LockError {
    fn into_response(self) -> axum::response::Response {
        use crate::Rejection;

        let rejection = match self {
            Self::Busy => Rejection::busy(),
            Self::CoolingDown { time_left } => Rejection::cooling_down(time_left),
            Self::StoreUnavailable(error) => Rejection::unavailable(error),
            Self::Misconfigured(error) => {
                return Rejection::misconfigured(&error.to_string()).into_response();
            }
            Self::Stopped | Self::Lost => Rejection::may_have_taken_effect().caused_by(self),
        };
        // Whether the handler did anything before is for the layer around it to judge.
        rejection.into_axum()
    }
}
