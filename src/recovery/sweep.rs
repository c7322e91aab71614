//! Handing doubts to the reconciler, for clients that never come back.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::sleep;

use super::doubt::Doubt;
use crate::engine::{Detachable, Engine, FOREVER, Found, Reconciled, Reconciler};
use crate::store::StoreError;
use crate::sync::Mutex;
use crate::{RecordId, digest, telemetry};

const LOOKUPS_AT_ONCE: usize = 16;
/// A backlog must not flood the log. The rest are only counted.
const MAX_WARNINGS: u64 = 100;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// What one [`sweep`](crate::OnceLayer::sweep) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sweep {
    /// The doubts that it found in the namespace, whichever layer they belong to.
    pub found: u64,
    /// Those that the reconciler settled as done.
    pub done: u64,
    /// Those that it settled as having had no effect.
    pub no_effect: u64,
    /// Those for which it failed, or whose result could not be stored.
    pub failed: u64,
    /// Those still in doubt: the failed ones, those that are not yet due, and other layers'.
    pub left: u64,
    /// Those left with less than a tenth of `doubt_retention` to live.
    pub expiring: u64,
    /// The age of the oldest that is left, or zero.
    pub oldest: Duration,
}

#[derive(Clone)]
pub(crate) struct Sweeper {
    pub(crate) engine: Arc<Engine>,
    pub(crate) reconciler: Option<Arc<Reconciler>>,
    /// A job's reconciler never gets a request's doubt, even under one name.
    pub(crate) is_for_jobs: bool,
}

impl Sweeper {
    pub(crate) async fn sweep(&self) -> Result<Sweep, StoreError> {
        let counts = Mutex::new(Sweep::default());
        let visit = |(id, found)| {
            let counts = &counts;
            async move {
                let doubt = Doubt::new(id, &found, None);
                let reconciled = self.reconcile(&doubt, found.clone()).await;
                self.count(&mut counts.lock(), &doubt, &found, reconciled);
                Ok(())
            }
        };
        let doubts = Arc::clone(&self.engine).doubts();
        let swept = doubts.try_for_each_concurrent(LOOKUPS_AT_ONCE, visit).await;
        telemetry::swept(swept.is_ok());
        let counts = swept.map(|()| *counts.lock())?;
        self.publish(&counts);
        Ok(counts)
    }

    async fn reconcile(&self, doubt: &Doubt, found: Found) -> Option<Reconciled> {
        let is_own_kind = doubt.method().is_none() == self.is_for_jobs;
        let reconciler = self.reconciler.clone().filter(|_| is_own_kind)?;
        let (engine, id) = (Arc::clone(&self.engine), doubt.record_id());
        let lookup = Detachable::new("sweep", &self.engine.shared.tasks, |caller| async move {
            caller.trace.identified(id);
            engine.claim_for_sweep(id, found, &*reconciler, &caller).await
        });
        lookup.await.unwrap_or_else(|error| {
            tracing::warn!(record_id = %id, error = &error as &dyn Error, "cannot claim a doubt");
            Some(Reconciled::Failed)
        })
    }

    fn count(&self, counts: &mut Sweep, doubt: &Doubt, found: &Found, result: Option<Reconciled>) {
        counts.found += 1;
        telemetry::count(telemetry::DOUBTS_FOUND);
        match result {
            Some(Reconciled::Done) => return counts.done += 1,
            Some(Reconciled::Freed) => return counts.no_effect += 1,
            Some(Reconciled::Failed) => counts.failed += 1,
            Some(Reconciled::Unsettled) | None => {}
        }
        counts.left += 1;
        let age = doubt.started_at().and_then(|started| started.elapsed().ok());
        counts.oldest = counts.oldest.max(age.unwrap_or_default().max(found.idle()));
        if doubt.time_left() < self.engine.terms.doubt_retention / 10 {
            counts.expiring += 1;
            if counts.expiring <= MAX_WARNINGS {
                tracing::warn!(
                    record_id = %doubt.record_id(),
                    seconds_left = doubt.time_left().as_secs(),
                    path = ?doubt.path(),
                    label = ?doubt.label(),
                    "a doubt is about to expire, and then a retry would run again: resolve it"
                );
            }
        }
    }

    fn publish(&self, counts: &Sweep) {
        let terms = &self.engine.terms;
        let reconciler = terms.reconciler.as_deref().unwrap_or_default();
        telemetry::doubts(&terms.namespace, reconciler, counts.left, counts.oldest);
    }

    /// The first instance to find no turn in the store takes one, and the others skip that round.
    pub(crate) async fn sweep_every(self, interval: Duration) {
        let interval = interval.clamp(SHORTEST_INTERVAL, FOREVER);
        let terms = &self.engine.terms;
        let name = terms.reconciler.as_deref().unwrap_or_default();
        let fields =
            [b"sweep", terms.namespace.as_bytes(), name.as_bytes(), &[self.is_for_jobs.into()]];
        let turn = RecordId::from_bytes(digest::of_fields(fields));
        loop {
            // A store that is full takes no turn, but can still be read.
            if !self.engine.take_turn(turn, interval * 9 / 10).await.unwrap_or(true) {
                // The instance whose turn it is has the current figures.
                self.publish(&Sweep::default());
            } else if let Err(error) = self.sweep().await {
                tracing::error!(
                    error = &error as &dyn Error,
                    "the sweep failed; it will be tried again"
                );
            }
            sleep(interval).await;
        }
    }
}
