//! The right to run, as a value.

use std::any::Any;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;

use super::lease::{KeptLock, Lease, Signal};
use super::machine::{Ending, Settled, Settlement};
use super::shared::Engine;
use super::transaction::RunTransaction;
use super::watchdog::{self, Watch};
use crate::RecordId;
use crate::sync::Mutex;

/// A claim that was won. It is renewed until settled, and ends as `Unknown` if dropped.
pub(crate) struct Run {
    pub(super) lease: Arc<Lease>,
    pub(super) transaction: Option<(Arc<RunTransaction>, InnerLocks)>,
    /// For a lock, the transaction that must end before it does.
    pub(super) outlasts: Option<InnerLocks>,
    watch: Option<Watch>,
    is_settled: bool,
}

/// Locks to release once a transaction has ended; `None` from then on.
pub(crate) type InnerLocks = Arc<Mutex<Option<Vec<(Run, Ending)>>>>;

/// Why a handler gave no result.
pub(crate) enum Interrupted {
    Panic(Box<dyn Any + Send>),
    /// It passed `max_run`, or lost a lease that it may not outlive.
    Stopped,
}

impl Run {
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        lease.engine.shared.tasks.begin();
        let due = lease.started + (lease.length / 3).min(lease.engine.terms.limits.max_run);
        let transaction = || (RunTransaction::new(&lease), Arc::new(Mutex::new(Some(Vec::new()))));
        Self {
            transaction: lease.submit.transactional.then(transaction),
            outlasts: None,
            watch: watchdog::watch(Arc::clone(&lease) as _, due),
            is_settled: false,
            lease,
        }
    }

    pub(crate) fn record_id(&self) -> RecordId {
        self.lease.id
    }

    /// The record that an unknown ending leaves in doubt, and whether that can settle itself. For a
    /// lock inside a submit it is the submit's, and there is none if nothing can have happened.
    pub(crate) fn record_in_doubt(&self) -> Option<(RecordId, bool)> {
        let lease = self.lease.of_submit().unwrap_or(&self.lease);
        let hold = lease.hold.lock();
        let is_safe = hold.is_accounted_for() && !hold.submit.doubtful;
        (!is_safe).then(|| (lease.id, lease.engine.terms.reconciler.is_some()))
    }

    pub(crate) fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    /// Keeps the locks around this run until the value is dropped.
    pub(crate) fn keep_outer_locks(&self) -> Vec<KeptLock> {
        let outer = self.lease.locks().filter(|lock| !Arc::ptr_eq(lock, &self.lease));
        outer.map(KeptLock::new).collect()
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.lease.engine
    }

    pub(crate) fn has_effect_begun(&self) -> bool {
        self.lease.hold.lock().effect_began
    }

    /// The handler has said that it may have had an effect, whatever a rollback undoes.
    pub(crate) fn note_effect(&self) {
        self.lease.hold.lock().effect_began = true;
    }

    /// Another service is at work under this payload's downstream id, so no other may run.
    pub(crate) fn fix_payload(&self) {
        self.lease.hold.lock().payload_is_fixed = true;
    }

    /// Stops the renewals, and lets no further step begin. Returns whether one has. A lock is
    /// renewed until it is released, since a transaction or work inside may keep it.
    pub(crate) fn close(&self) -> bool {
        if !self.lease.is_lock() {
            self.lease.raise(Signal::Ended);
        }
        let terms = &self.lease.engine.terms;
        terms.resumable && self.lease.hold.lock().has_begun_steps(terms)
    }

    pub(crate) fn must_stop(&self) -> bool {
        self.lease.must_stop()
    }

    /// Runs `work` until it ends, panics or is stopped.
    pub(crate) fn supervise<F: Future>(&self, work: F) -> Supervised<'_, F> {
        Supervised { work, lease: &self.lease, stop: None }
    }

    /// Writes how the run ended, and goes on in the background if the store fails. A lock inside a
    /// transaction, or one that is kept, is released later. Returns whether it is known to be stored.
    pub(crate) fn settle(self, ending: Ending) -> impl Future<Output = bool> {
        let is_stored = |settled| matches!(settled, Some(Settled::AsAsked | Settled::DoneEarlier));
        self.write_ending(ending).map(is_stored)
    }

    /// As [`settle`](Self::settle), but gives what was found.
    pub(super) async fn write_ending(mut self, mut ending: Ending) -> Option<Settled> {
        if let Some(locks) = self.outlasts.take()
            && let Some(locks) = &mut *locks.lock()
        {
            locks.push((self, ending));
            return None;
        }
        if self.lease.is_kept() {
            self.release_after_keepers();
            return None;
        }
        if self.lease.guards_unanswered_commit() {
            // A long cooldown keeps the next holder out as well as the lease would.
            ending = Ending::Unknown;
            if self.lease.engine.terms.retention < self.lease.length {
                tracing::warn!(record_id = %self.lease.id, "a commit may yet land, so its lock is left to lapse");
                self.end(&ending);
                return None;
            }
        }
        if self.lease.engine.terms.recovers() && !matches!(ending, Ending::Done(_)) {
            Box::pin(self.serve_grace()).await;
        }
        let mut settlement = self.end(&ending);
        drop(ending);
        match self.lease.settle(&mut settlement).await {
            Ok(settled) => {
                if settled == Settled::Displaced {
                    self.lease.lose();
                }
                Some(settled)
            }
            Err(error) => {
                tracing::warn!(record_id = %self.lease.id, error = &error as &dyn Error, "settling failed; retrying");
                self.lease.settle_in_background(settlement);
                None
            }
        }
    }

    /// The keepers' `max_run` bounds the wait. They may take effect, so a cooldown follows.
    fn release_after_keepers(self) {
        Arc::clone(&self.engine().shared.tasks).spawn(async move {
            self.lease.wait_until(|lock| !lock.is_kept()).await;
            self.settle(Ending::Unknown).await;
        });
    }

    /// If the read fails, less of the grace counts, which is the safe side.
    async fn serve_grace(&self) {
        self.close();
        let is_serving = self.lease.hold.lock().is_serving_grace();
        if is_serving && let Ok(Some(found)) = self.lease.engine.read(self.lease.id).await {
            self.lease.hold.lock().serve_grace(&found);
        }
    }

    /// Stops the renewals, and gives the last write.
    pub(super) fn end(&mut self, ending: &Ending) -> Settlement {
        self.lease.raise(Signal::Ended);
        (self.watch, self.is_settled) = (None, true);
        self.lease.settlement(ending)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.is_settled {
            let settlement = self.end(&Ending::Unknown);
            // A lock that is still in use is left to lapse.
            if !self.lease.is_kept() {
                self.lease.settle_in_background(settlement);
            }
        }
        self.lease.engine.shared.tasks.finish();
    }
}

pin_project! {
    pub(crate) struct Supervised<'a, F> {
        #[pin]
        work: F,
        lease: &'a Lease,
        // Made only once the work has to wait.
        stop: Option<BoxFuture<'a, ()>>,
    }
}

impl<F: Future> Future for Supervised<'_, F> {
    type Output = Result<F::Output, Interrupted>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if this.lease.must_stop() {
            return Poll::Ready(Err(Interrupted::Stopped));
        }
        let poll =
            catch_unwind(AssertUnwindSafe(|| this.work.poll(cx))).map_err(Interrupted::Panic)?;
        if poll.is_ready() {
            return poll.map(Ok);
        }
        let stop = this.stop.get_or_insert_with(|| Box::pin(this.lease.wait_for_any(Signal::Stop)));
        stop.as_mut().poll(cx).map(|()| Err(Interrupted::Stopped))
    }
}
