//! Why a test's run gave no result.

use crate::store::StoreError;

/// A [`TestAttempt`](super::TestAttempt) cannot be made, or a handler did not get over a
/// [`Crash`](super::Crash).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TestError {
    /// No real submit could have this step.
    #[error("the step {step:?} {problem}")]
    #[non_exhaustive]
    BadStep {
        /// Its name.
        step: String,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A step's value cannot be stored as JSON.
    #[error("the value of the step {step:?} is not JSON")]
    #[non_exhaustive]
    BadValue {
        /// Its name.
        step: String,
        /// What the serializer said.
        source: crate::BoxError,
    },
    /// The run after the crash left the submit unfinished.
    #[error("the handler did not finish after {crash}: {reason}")]
    #[non_exhaustive]
    Unfinished {
        /// Where the first run crashed.
        crash: String,
        /// What stopped the second.
        reason: String,
    },
    /// The store failed.
    #[error("the test's store failed")]
    Store(#[from] StoreError),
}
