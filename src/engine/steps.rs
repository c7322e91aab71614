//! The store's part in a step: the write before it, and the one after.

use std::error::Error;
use std::sync::Arc;

use tokio::time::Instant;

use super::lease::{Lease, Signal};
use super::machine::{Hold, Obstacle, Recovery, Renewed, Swap};
use super::terms::Terms;
use super::transaction::{NoConnection, RunTransaction, Stage};
use crate::store::transaction::TransactionError;
use crate::store::{StoreError, StoreErrorKind};

/// Allows for a few renewals to land between the tries.
const MAX_TRIES: usize = 8;

/// Why a step's write did not land.
pub(crate) enum Unwritten {
    /// The run has ended, or lost its lease.
    Ended,
    Store(StoreError),
}

impl Lease {
    /// Asks the machine, unless the run is over. A run that ends takes the same lock afterwards,
    /// so it sees every step that has begun.
    pub(crate) fn decide<T>(
        &self,
        ask: impl FnOnce(&mut Hold, &Terms) -> T,
    ) -> Result<T, Unwritten> {
        let is_lost = self.is_lost();
        let mut hold = self.hold.lock();
        if is_lost || self.has(Signal::Ended) {
            return Err(Unwritten::Ended);
        }
        Ok(ask(&mut hold, &self.engine.terms))
    }

    /// The step may start only if this succeeds.
    pub(crate) async fn open_step(&self, name: &str, recovery: Recovery) -> Result<(), Unwritten> {
        let opened = self.write_steps(|hold, terms| hold.open_step(terms, name)).await;
        // The reply may have taken a whole lease to come.
        opened.and_then(|()| self.decide(|_, _| ())).inspect_err(|_| {
            let mut hold = self.hold.lock();
            hold.undo_step(recovery);
            hold.obstruct(Obstacle::Passing);
        })
    }

    /// If the write fails, the next one holds the value: a renewal, a step's, or the last.
    pub(crate) async fn finish_step(&self, name: &str, value: Option<Vec<u8>>) {
        if !self.hold.lock().finish_step(&self.engine.terms, name, value) {
            self.report_lost_value(name);
        }
        if let Err(Unwritten::Store(error)) = self.write_steps(Hold::renew).await {
            tracing::warn!(record_id = %self.id, step = name, error = &error as &dyn Error, "recording a step failed");
        }
    }

    async fn write_steps(&self, next: impl Fn(&mut Hold, &Terms) -> Swap) -> Result<(), Unwritten> {
        for _ in 0..MAX_TRIES {
            match self.send(self.decide(&next)?).await.map_err(Unwritten::Store)? {
                Renewed::Landed => return Ok(()),
                Renewed::Again => {}
                Renewed::Displaced => {
                    self.lose();
                    return Err(Unwritten::Ended);
                }
            }
        }
        Err(Unwritten::Store(StoreError::new(
            StoreErrorKind::Uncertain,
            "the record kept changing",
        )))
    }

    fn report_lost_value(&self, step: &str) {
        tracing::error!(
            record_id = %self.id,
            step,
            "the step's value is not JSON or is past `max_step_values`, so a later run would stop \
             here in doubt: return less, or raise the limit"
        );
    }
}

/// A step's open transaction, which stands in for the lease's renewals. Dropping it rolls back.
pub(crate) struct StepTransaction<'a> {
    lease: &'a Arc<Lease>,
    name: &'a str,
    pub(crate) transaction: Arc<RunTransaction>,
}

#[cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]
impl<'a> StepTransaction<'a> {
    pub(crate) async fn begin(lease: &'a Arc<Lease>, name: &'a str) -> Result<Self, Unwritten> {
        lease.decide(Hold::begin_step)?;
        let step = Self { lease, name, transaction: RunTransaction::new(lease) };
        match step.transaction.open().await {
            Ok(()) => Ok(step),
            Err(error) => {
                lease.hold.lock().fail_step();
                Err(match error {
                    NoConnection::Store(error) => Unwritten::Store(error),
                    _ => Unwritten::Ended,
                })
            }
        }
    }

    /// Commits the rows together with the step's value.
    pub(crate) async fn commit(self, value: Option<Vec<u8>>) -> Result<(), TransactionError> {
        let lease = self.lease;
        let refused = |message| StoreError::new(StoreErrorKind::Refused, message);
        let Stage::Open(transaction, _turn) = Arc::clone(&self.transaction).end().await else {
            return Err(self.failed(refused("the step still holds its connection").into()));
        };
        let Ok((write, is_kept)) =
            lease.decide(|hold, terms| hold.transaction_step(terms, self.name, value))
        else {
            return Err(self.failed(refused("the step's run has ended").into()));
        };
        let sent = Instant::now();
        lease.raise(Signal::CommitUnanswered);
        let committed = lease.engine.call("commit", transaction.commit(write.clone())).await;
        if !matches!(&committed, Err(TransactionError::Store(error)) if error.kind() == StoreErrorKind::Uncertain)
        {
            lease.lower(Signal::CommitUnanswered);
        }
        committed.map_err(|error| self.failed(error))?;
        lease.hold.lock().after_transaction_step(&write);
        lease.renewed_at(sent);
        if !is_kept {
            lease.report_lost_value(self.name);
        }
        Ok(())
    }

    /// Gives whether the step is known to have had no effect.
    pub(crate) async fn roll_back(self, recovery: Recovery) -> Result<bool, TransactionError> {
        let Stage::Open(transaction, _turn) = Arc::clone(&self.transaction).end().await else {
            let message = "the step still holds its connection";
            return Err(self.failed(StoreError::new(StoreErrorKind::Refused, message).into()));
        };
        let rolled_back = self.lease.engine.call("rollback", transaction.rollback()).await;
        rolled_back.map_err(|error| self.failed(error))?;
        Ok(self.lease.hold.lock().undo_step(recovery))
    }

    fn failed(&self, error: TransactionError) -> TransactionError {
        let mut hold = self.lease.hold.lock();
        match error {
            TransactionError::Store(_) => hold.fail_step(),
            TransactionError::Rejected(_) => hold.obstruct(Obstacle::Lasting),
            TransactionError::EndedEarly(_) => hold.escape_step(self.name),
        }
        error
    }
}

impl Drop for StepTransaction<'_> {
    fn drop(&mut self) {
        self.transaction.abandon();
        self.lease.lower(Signal::InTransaction);
        if self.lease.has(Signal::CommitUnanswered) {
            self.lease.warn_outer_of_commit();
        }
    }
}
