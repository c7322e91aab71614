//! How a lock finds the job, handler or lock that it is taken in.
//!
//! Nobody has to pass it on, since a lock that was not told of a transaction would be released
//! before the commit, and lose updates in silence.

use std::sync::Arc;

use super::held::Held;
use crate::Attempt;
use crate::engine::Lease;

tokio::task_local! {
    static ENCLOSING: Enclosing;
}

#[derive(Clone, Default)]
pub(super) struct Enclosing {
    pub(super) attempt: Option<Attempt>,
    /// Shared, so that a job which outlives its caller keeps the locks that it began under.
    pub(super) locks: Vec<Arc<Held>>,
}

impl Enclosing {
    pub(super) fn current() -> Self {
        ENCLOSING.try_with(Self::clone).unwrap_or_default()
    }

    pub(super) fn around<F: Future>(self, work: F) -> impl Future<Output = F::Output> {
        ENCLOSING.scope(self, work)
    }
}

impl Attempt {
    /// Makes the locks that `work` takes part of `attempt`.
    pub(crate) fn around<F: Future>(
        attempt: Option<Self>,
        work: F,
    ) -> impl Future<Output = F::Output> {
        let locks = ENCLOSING.try_with(|enclosing| enclosing.locks.clone()).unwrap_or_default();
        Enclosing { attempt, locks }.around(work)
    }

    /// The lease of the innermost lock that the caller holds.
    pub(crate) fn enclosing_lock() -> Option<Arc<Lease>> {
        Enclosing::current().attempt?.lease?.of_lock().cloned()
    }

    /// Keeps the locks that the caller holds now until the value is dropped.
    pub(crate) fn keep_enclosing_locks() -> impl Send + 'static {
        Enclosing::current().locks
    }
}
