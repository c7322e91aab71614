//! Keeping the backlog of a database's transactions short, and in front of the claims.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::gate::{Gate, Pass};
use super::machine::Verdict;
use crate::store::transaction::Transactor;
use crate::store::{StoreError, StoreErrorKind};

/// For each transaction that can be open, so that claims are made together and ahead of need.
const PASSES: usize = 2;
/// Those at the gate read their records one at a time and this far apart, to spare the database.
const BETWEEN_READS: Duration = Duration::from_millis(10);

/// The right to have a transaction open.
pub(super) type Turn = Option<OwnedSemaphorePermit>;

pub(super) struct Admission {
    pub(super) gate: Gate,
    /// Runs wait here and not in the store, since here they can still renew their leases.
    turns: Arc<Semaphore>,
    reading: Mutex<()>,
    max_wait: Duration,
}

impl Admission {
    pub(super) fn new(transactor: &dyn Transactor) -> Self {
        let max_open = transactor.max_open().min(Semaphore::MAX_PERMITS);
        Self {
            gate: Gate::new(max_open * PASSES),
            turns: Arc::new(Semaphore::new(max_open)),
            reading: Mutex::new(()),
            max_wait: transactor.max_wait(),
        }
    }

    /// Waits for a pass to claim with. A duplicate needs none, if `read_verdict` shows it to be one.
    pub(super) async fn admit(
        &self,
        read_verdict: impl Future<Output = Option<Verdict>>,
    ) -> Result<Pass<'_>, Verdict> {
        let duplicate = async {
            let reading = self.reading.lock().await;
            sleep(BETWEEN_READS).await;
            let verdict = read_verdict.await;
            drop(reading);
            match verdict {
                Some(verdict) => verdict,
                None => pending().await,
            }
        };
        let message = tokio::select! {
            biased;
            pass = timeout(self.max_wait, self.gate.enter()) => match pass {
                Ok(Some(pass)) => return Ok(pass),
                Ok(None) => "too many requests are waiting for a transaction",
                Err(_) => NO_TURN,
            },
            verdict = duplicate => return Err(verdict),
        };
        Err(Verdict::Withheld(StoreError::new(StoreErrorKind::Refused, message)))
    }

    pub(super) async fn turn(&self) -> Result<Turn, StoreError> {
        let _backlog = self.gate.reenter();
        let turn = timeout(self.max_wait, Arc::clone(&self.turns).acquire_owned()).await;
        // The semaphore is never closed.
        turn.map(Result::ok)
            .map_err(|elapsed| StoreError::with_source(StoreErrorKind::Refused, NO_TURN, elapsed))
    }
}

const NO_TURN: &str = "no turn for a transaction came within the pool's `acquire_timeout`";
