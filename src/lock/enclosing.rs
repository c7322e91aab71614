//! How a lock finds the job, handler or lock that it is taken in.
//!
//! Nobody has to pass it on, since a lock that was not told of a transaction would be released
//! before the commit, and lose updates in silence.

use std::sync::Arc;

use crate::Attempt;
use crate::engine::{KeptLock, Lease};

tokio::task_local! {
    static ENCLOSING: Enclosing;
}

#[derive(Clone, Default)]
pub(super) struct Enclosing {
    pub(super) attempt: Option<Attempt>,
    /// Locks that the attempt may not know of, such as one around a call to another router.
    pub(super) further_out: Vec<Arc<Lease>>,
}

impl Enclosing {
    pub(super) fn current() -> Self {
        ENCLOSING.try_with(Self::clone).unwrap_or_default()
    }

    /// Every lock that the caller holds, from the inside out. Some come more than once.
    pub(super) fn locks(&self) -> impl Iterator<Item = &Arc<Lease>> {
        let lease = self.attempt.iter().filter_map(|attempt| attempt.lease.as_ref());
        lease.flat_map(Lease::locks).chain(&self.further_out)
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
        let locks = ENCLOSING.try_with(|enclosing| enclosing.locks().cloned().collect());
        Enclosing { attempt, further_out: locks.unwrap_or_default() }.around(work)
    }

    /// The lease of the innermost lock that the caller holds.
    pub(crate) fn enclosing_lock() -> Option<Arc<Lease>> {
        ENCLOSING.try_with(|enclosing| enclosing.locks().next().cloned()).ok()?
    }

    /// For work that can outlive its caller: keeps the caller's locks until the value is dropped.
    pub(crate) fn keep_enclosing_locks() -> Vec<KeptLock> {
        let keep = |enclosing: &Enclosing| enclosing.locks().map(KeptLock::new).collect();
        ENCLOSING.try_with(keep).unwrap_or_default()
    }
}
