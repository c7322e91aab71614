//! What a piece of work runs under: its attempt's lease and transaction, and every lock in force.
//!
//! [`Run::drive`](super::Run::drive) always installs it, so nobody has to pass it on. A lock that
//! was not told of a transaction would be released before the commit, and lose updates in silence.

use std::iter;
use std::sync::Arc;

use futures_util::future::select_all;
use tokio::task::futures::TaskLocalFuture;

use super::lease::{Lease, LockShare, Sharer, Signal};
use super::machine::Event;
use super::terms::Mode;
use super::transaction::RunTransaction;
use crate::RecordId;

tokio::task_local! {
    static CURRENT: Context;
}

#[derive(Clone)]
pub(crate) struct Context {
    /// The lease of the submit that the work belongs to, or of its first lock if there is no submit.
    pub(crate) lease: Arc<Lease>,
    pub(crate) transaction: Option<Arc<RunTransaction>>,
    /// The other locks in force, whoever took them.
    pub(super) locks: Vec<Arc<Lease>>,
}

impl Context {
    pub(super) fn new(lease: Arc<Lease>, locks: Vec<Arc<Lease>>) -> Self {
        let transaction =
            (lease.mode() == Mode::Transactional).then(|| RunTransaction::new(&lease));
        Self { lease, transaction, locks }
    }

    /// The context of the calling task. A task that the work spawns has none.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub(crate) fn around<F: Future>(self, work: F) -> TaskLocalFuture<Self, F> {
        CURRENT.scope(self, work)
    }

    pub(super) fn leases(&self) -> impl Iterator<Item = &Arc<Lease>> {
        iter::once(&self.lease).chain(&self.locks)
    }

    pub(super) fn all_locks(&self) -> impl Iterator<Item = &Arc<Lease>> {
        self.leases().filter(|lease| lease.mode() == Mode::Lock)
    }

    pub(crate) fn is_submit(&self) -> bool {
        self.lease.mode() != Mode::Lock
    }

    pub(crate) fn holds_lock(&self, id: RecordId) -> bool {
        self.all_locks().any(|lock| lock.id == id && !lock.has(Signal::Ended))
    }

    pub(crate) fn has_lost_a_lock(&self) -> bool {
        self.all_locks().any(|lock| lock.is_lost())
    }

    /// Whether a step's transaction is open, which no lock that is taken now would outlast.
    pub(crate) fn is_in_transaction_step(&self) -> bool {
        self.lease.mode() == Mode::Steps && self.lease.has(Signal::InTransaction)
    }

    /// Tells the attempt and its locks, since each of them judges its own ending.
    pub(crate) fn note(&self, event: Event) {
        self.leases().for_each(|lease| lease.ask(|hold, _| hold.note(event)));
    }

    /// Whether the lease is lost, and the work may not outlive it.
    pub(crate) fn must_stop(&self) -> bool {
        self.lease.engine.terms.recovers() && self.lease.is_lost()
    }

    /// Waits until the lease or one of the locks has the signal.
    pub(super) async fn wait_for(&self, signal: Signal) {
        if self.locks.is_empty() {
            return self.lease.wait_for(signal).await;
        }
        select_all(self.leases().map(|lease| Box::pin(lease.wait_for(signal)))).await;
    }
}

/// What a new run takes over from its caller.
#[derive(Default)]
pub(crate) struct Outer {
    /// The attempt that a lock joins. A submit or a job is an attempt of its own.
    pub(super) attempt: Option<Context>,
    pub(super) locks: Vec<Arc<Lease>>,
    pub(super) shares: Vec<LockShare>,
}

impl Outer {
    /// For a request or a job. It can outlive its caller, so it keeps the caller's locks.
    /// `passed` came in the request's extensions, which reach it across tasks too.
    pub(crate) fn keeping(passed: Option<&Context>) -> Self {
        let mut locks: Vec<_> = passed.into_iter().flat_map(Context::all_locks).cloned().collect();
        let _ = CURRENT.try_with(|current| add_locks(&mut locks, current));
        let shares = locks.iter().filter_map(|lock| LockShare::new(lock, Sharer::Work)).collect();
        Self { attempt: None, locks, shares }
    }

    /// Makes the lock that is taken part of `attempt`, whose ids and effects it shares.
    pub(crate) fn joining(mut self, attempt: Option<Context>) -> Self {
        attempt.iter().for_each(|attempt| add_locks(&mut self.locks, attempt));
        Self { attempt, ..self }
    }

    pub(crate) fn attempt(&self) -> Option<&Context> {
        self.attempt.as_ref()
    }
}

pub(super) fn add_locks(locks: &mut Vec<Arc<Lease>>, context: &Context) {
    for lock in context.all_locks() {
        if !locks.iter().any(|known| Arc::ptr_eq(known, lock)) {
            locks.push(Arc::clone(lock));
        }
    }
}
