//! The right to run, as a value.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use pin_project_lite::pin_project;

use super::lease::{Lease, Signal};
use super::settle::Settlement;
use super::{Ending, Engine, Kind, Unit};

/// A record that was won. It is renewed until settled, and ends as `Unknown` if dropped.
pub(crate) struct Claim {
    pub(super) lease: Arc<Lease>,
    /// A transaction that must end before this claim does.
    pub(super) outlasts: Option<Arc<Unit>>,
    settled: bool,
}

/// Why a handler gave no result.
pub(crate) enum Interrupted {
    Panic(Box<dyn Any + Send>),
    Overrun,
}

impl Claim {
    pub(super) fn new(lease: Arc<Lease>) -> Self {
        let shared = &lease.engine.shared;
        shared.background.begin();
        shared.watchdog.watch(&lease);
        Self { lease, outlasts: None, settled: false }
    }

    pub(crate) fn record_id(&self) -> crate::RecordId {
        self.lease.id
    }

    /// The record that an unknown ending leaves in doubt. For a lock inside a submit that is the
    /// submit's, and there is none if a transaction rolls back.
    pub(crate) fn record_in_doubt(&self) -> Option<crate::RecordId> {
        let submit = self.lease.with_outer().find(|lease| lease.engine.kind() != Kind::Lock);
        let lease = submit.unwrap_or(&self.lease);
        (!lease.bid.submit.transactional).then_some(lease.id)
    }

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.lease.engine
    }

    /// Runs `work` until it ends, panics or passes `max_run`.
    pub(crate) fn supervise<F: Future>(&self, work: F) -> Supervised<'_, F> {
        Supervised { work, lease: &self.lease, overrun: None }
    }

    /// Writes how the run ended, or leaves that to the transaction which this claim outlasts.
    pub(crate) fn settle(mut self, ending: Ending) -> impl Future<Output = ()> {
        let now = match self.outlasts.take() {
            Some(unit) => unit.defer(self, ending),
            None => Some((self, ending)),
        };
        let mut now = now.map(|(mut claim, ending)| (claim.conclude(&ending), claim));
        async move {
            if let Some((settlement, _)) = &mut now {
                settlement.write_or_retry().await;
            }
        }
    }

    pub(super) fn conclude(&mut self, ending: &Ending) -> Settlement {
        self.settled = true;
        self.lease.end();
        if matches!(ending, Ending::Unknown) {
            self.lease.report_doubt();
        }
        self.lease.settlement(ending)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.settled {
            self.conclude(&Ending::Unknown).in_background();
        }
        self.lease.engine.shared.background.finish();
    }
}

pin_project! {
    pub(crate) struct Supervised<'a, F> {
        #[pin]
        work: F,
        lease: &'a Lease,
        // Made only once the work has to wait.
        overrun: Option<BoxFuture<'a, ()>>,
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
        let overrun =
            this.overrun.get_or_insert_with(|| Box::pin(this.lease.wait_for_any(Signal::Overrun)));
        overrun.as_mut().poll(cx).map(|()| Err(Interrupted::Overrun))
    }
}
