//! The right to run, as a value.

use std::any::Any;
use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pin_project_lite::pin_project;

use super::lease::{Lease, Signal};
use super::machine::{Ending, Settled, Settlement};
use super::shared::Engine;
use super::terms::Kind;
use super::transaction::RunTransaction;
use super::watchdog::{self, Watch};
use crate::RecordId;

/// A claim that was won. It is renewed until settled, and ends as `Unknown` if dropped.
pub(crate) struct Run {
    pub(super) lease: Arc<Lease>,
    pub(super) transaction: Option<(Arc<RunTransaction>, InnerLocks)>,
    /// For a lock, the transaction that must end before it does.
    pub(super) outlasts: Option<InnerLocks>,
    watch: Option<Watch>,
}

/// Locks to release once a transaction has ended; `None` from then on.
pub(crate) type InnerLocks = Arc<Mutex<Option<Vec<(Run, Ending)>>>>;

/// Why a handler gave no result.
pub(crate) enum Interrupted {
    Panic(Box<dyn Any + Send>),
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
            lease,
        }
    }

    pub(crate) fn record_id(&self) -> RecordId {
        self.lease.id
    }

    /// The record that an unknown ending leaves in doubt. For a lock inside a submit that is the
    /// submit's, and there is none if a transaction rolls back.
    pub(crate) fn record_in_doubt(&self) -> Option<RecordId> {
        let submit = self.lease.with_outer().find(|lease| lease.engine.terms.kind != Kind::Lock);
        let lease = submit.unwrap_or(&self.lease);
        (!lease.submit.transactional).then_some(lease.id)
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.lease.engine
    }

    pub(crate) fn is_transactional(&self) -> bool {
        self.transaction.is_some()
    }

    /// Runs `work` until it ends, panics or passes `max_run`.
    pub(crate) fn supervise<F: Future>(&self, work: F) -> Supervised<'_, F> {
        Supervised { work, lease: &self.lease, stop: None }
    }

    /// Writes how the run ended, and goes on in the background if the store fails. A lock inside a
    /// transaction leaves that to the transaction's end.
    pub(crate) async fn settle(mut self, ending: Ending) {
        if let Some(locks) = self.outlasts.take()
            && let Some(locks) = &mut *locks.lock()
        {
            return locks.push((self, ending));
        }
        let mut settlement = self.end(&ending);
        drop(ending);
        match self.lease.settle(&mut settlement).await {
            Ok(Settled::Displaced) => self.lease.lose(),
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(record_id = %self.lease.id, error = &error as &dyn Error, "settling failed; retrying");
                self.lease.settle_in_background(settlement);
            }
        }
    }

    /// Stops the renewals, and gives the last write.
    pub(super) fn end(&mut self, ending: &Ending) -> Settlement {
        self.lease.raise(Signal::Ended);
        self.watch = None;
        self.lease.settlement(ending)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.lease.has(Signal::Ended) {
            let settlement = self.end(&Ending::Unknown);
            self.lease.settle_in_background(settlement);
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
        let poll =
            catch_unwind(AssertUnwindSafe(|| this.work.poll(cx))).map_err(Interrupted::Panic)?;
        if poll.is_ready() {
            return poll.map(Ok);
        }
        let stop = this.stop.get_or_insert_with(|| Box::pin(this.lease.wait_for_any(Signal::Stop)));
        stop.as_mut().poll(cx).map(|()| Err(Interrupted::Stopped))
    }
}
