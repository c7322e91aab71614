//! Getting an owner's last write into the store.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout_at};

use super::lease::Lease;
use super::machine::{Ending, Purpose, Settled, Settlement};
use super::shared::RETRIED_BYTES;
use super::terms::Kind;
use crate::store::{StoreError, StoreErrorKind};
use crate::telemetry;

/// How long a write is retried in the background. Then the record is left as after a crash.
const RETRY_FOR: Duration = Duration::from_mins(5);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Allows for a few late writes of this owner's to land between the tries.
const MAX_TRIES: usize = 8;
/// A value up to this long is retried whole, and bounded by `max_detached` alone.
const SMALL: usize = 16 << 10;

impl Lease {
    pub(super) fn settlement(&self, ending: &Ending) -> Settlement {
        // Only a record that is freed needs the time, and the clock is slow.
        let elapsed =
            if matches!(ending, Ending::Done(_)) { Duration::ZERO } else { self.started.elapsed() };
        let settlement = self.hold.lock().settle(&self.engine.terms, ending, elapsed);
        if settlement.purpose == Purpose::Doubt {
            self.report_doubt();
        }
        settlement
    }

    fn report_doubt(&self) {
        if self.engine.terms.reconciler.is_some() {
            tracing::warn!(record_id = %self.id, "the run ended in doubt, which is for the reconciler");
        } else {
            tracing::error!(record_id = %self.id, "the run ended in doubt: it may have taken effect");
        }
        telemetry::count(telemetry::RUNS_IN_DOUBT);
    }

    /// Writes until the machine is content, or the store fails.
    pub(super) async fn settle(&self, settlement: &mut Settlement) -> Result<Settled, StoreError> {
        for _ in 0..MAX_TRIES {
            let settled = match self.engine.write(settlement.swap.clone()).await {
                Ok(written) => settlement.after(&self.engine.terms, &mut self.hold.lock(), written),
                Err(error) if error.kind() == StoreErrorKind::Full && self.shorten(settlement) => {
                    None
                }
                Err(error) => return Err(error),
            };
            let Some(settled) = settled else { continue };
            if settled == Settled::Displaced && settlement.purpose == Purpose::Effect {
                tracing::error!(record_id = %self.id, "the run is done, but its record is another's by now");
            }
            self.wake_waiters();
            return Ok(settled);
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }

    pub(super) fn wake_waiters(&self) {
        self.engine.shared.queues.wake((self.id, self.submit.payload));
    }

    pub(super) fn settle_in_background(self: &Arc<Self>, settlement: Settlement) {
        self.engine.shared.tasks.spawn(Arc::clone(self).keep_settling(settlement).map(drop));
    }

    /// `None` if it gave up.
    pub(super) async fn keep_settling(
        self: Arc<Self>,
        mut settlement: Settlement,
    ) -> Option<Settled> {
        let length = settlement.swap.write.value.len();
        let share = u32::try_from(length).unwrap_or(u32::MAX).min(RETRIED_BYTES);
        let room = (length > SMALL).then(|| self.engine.shared.retried.try_acquire_many(share));
        if let Some(Err(_)) = room {
            self.shorten(&mut settlement);
        }
        let give_up = Instant::now() + RETRY_FOR;
        let mut pause = FIRST_RETRY;
        let error = loop {
            // Withdrawals come in crowds from a store that is too slow, and must not keep it so.
            let turn = match settlement.purpose {
                Purpose::Withdrawal(_) => {
                    timeout_at(give_up, self.engine.shared.withdrawals.acquire()).await.ok()
                }
                _ => None,
            };
            match self.settle(&mut settlement).await {
                Ok(settled) => return Some(settled),
                Err(_) if Instant::now() < give_up => drop(turn),
                // It may be the size of the answer that the store cannot take in time.
                Err(_) if self.shorten(&mut settlement) => {}
                Err(error) => break error,
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        };
        tracing::error!(record_id = %self.id, error = &error as &dyn Error, "gave up settling the record");
        let lapses_into_doubt = !self.submit.transactional && self.engine.terms.kind != Kind::Lock;
        if lapses_into_doubt && settlement.purpose != Purpose::Doubt {
            self.report_doubt();
        }
        None
    }

    fn shorten(&self, settlement: &mut Settlement) -> bool {
        let is_shorter = settlement.drop_answer();
        if is_shorter {
            tracing::warn!(record_id = %self.id, "the store has no room for the response");
        }
        is_shorter
    }
}
