//! The right to run, as a value.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures_util::FutureExt;

use super::lease::{Lease, Signal};
use super::settle::Settlement;
use super::{Ending, Engine, Unit};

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

    pub(crate) fn engine(&self) -> &Arc<Engine> {
        &self.lease.engine
    }

    /// Runs `work` until it ends, panics or passes `max_run`. It is dropped before this returns.
    pub(crate) async fn supervise<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, Interrupted> {
        tokio::select! {
            biased;
            result = AssertUnwindSafe(work).catch_unwind() => result.map_err(Interrupted::Panic),
            () = self.lease.wait_for_any(Signal::Overrun) => Err(Interrupted::Overrun),
        }
    }

    pub(crate) async fn settle(mut self, ending: Ending) {
        let (mut claim, ending) = match self.outlasts.take() {
            Some(unit) => match unit.defer(self, ending) {
                Some(too_late) => too_late,
                None => return,
            },
            None => (self, ending),
        };
        let settlement = claim.conclude(&ending);
        drop(ending);
        settlement.write_or_retry().await;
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
