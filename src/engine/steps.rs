//! The store's part in a step: the write before it, and the one after.

use std::error::Error;

use super::context::Context;
use super::lease::{MAX_TRIES, Signal};
use super::machine::{Hold, Renewed, StepRefusal, Swap};
use super::terms::Terms;
use crate::store::{StoreError, StoreErrorKind};

/// Why a step could not start.
pub(crate) enum Unwritten {
    /// The run has ended, or lost its lease.
    Ended,
    Refused(StepRefusal),
    Store(StoreError),
}

/// Records one step of the run in this context.
#[derive(Clone, Copy)]
pub(crate) struct StepWriter<'a> {
    pub(crate) context: &'a Context,
    pub(crate) name: &'a str,
}

impl StepWriter<'_> {
    /// Asks the machine, unless the run is over. A run that ends takes the same lock afterwards,
    /// so it sees every step that has begun.
    pub(crate) fn decide<T>(
        self,
        question: impl FnOnce(&mut Hold, &Terms) -> Result<T, StepRefusal>,
    ) -> Result<T, Unwritten> {
        let lease = &self.context.lease;
        let is_lost = lease.is_lost();
        lease.ask(|hold, terms| {
            if is_lost || lease.has(Signal::Ended) {
                return Err(Unwritten::Ended);
            }
            question(hold, terms).map_err(Unwritten::Refused)
        })
    }

    /// Records the step as open. Its effect may start only if this succeeds.
    pub(crate) async fn open(self) -> Result<(), Unwritten> {
        let open = async {
            self.begin().await?;
            self.write(|hold, terms| hold.open_step(terms, self.name)).await?;
            // The reply may have taken a whole lease to come.
            self.start_effect()
        };
        open.await.inspect_err(|_| self.context.lease.ask(|hold, _| hold.fail_step()))
    }

    async fn begin(self) -> Result<(), Unwritten> {
        // A second step in the same `join!` is polled now, and stops both before any effect.
        tokio::task::yield_now().await;
        self.context.lease.note_progress();
        self.decide(Hold::begin_step)
    }

    fn start_effect(self) -> Result<(), Unwritten> {
        self.decide(|hold, _| {
            hold.start_effect();
            Ok(())
        })
    }

    /// Records the step's value, or that it was lost. If the write fails, the next one holds the
    /// value: a renewal, another step's, or the last.
    pub(crate) async fn finish(self, value: Option<Vec<u8>>) {
        let (lease, had_value) = (&self.context.lease, value.is_some());
        if !lease.ask(|hold, terms| hold.finish_step(terms, self.name, value)) && had_value {
            self.report_lost_value();
        }
        if let Err(Unwritten::Store(error)) = self.write(Hold::renew).await {
            tracing::warn!(record_id = %lease.id, step = self.name, error = &error as &dyn Error, "recording a step failed");
        }
        lease.note_progress();
    }

    async fn write(self, next: impl Fn(&mut Hold, &Terms) -> Swap) -> Result<(), Unwritten> {
        let lease = &self.context.lease;
        for _ in 0..MAX_TRIES {
            let swap = self.decide(|hold, terms| Ok(next(hold, terms)))?;
            match lease.send(swap).await.map_err(Unwritten::Store)? {
                Renewed::Landed => return Ok(()),
                Renewed::Again => {}
                Renewed::Displaced => {
                    lease.lose();
                    return Err(Unwritten::Ended);
                }
            }
        }
        let error = StoreError::new(StoreErrorKind::Uncertain, "the record kept changing");
        Err(Unwritten::Store(error))
    }

    fn report_lost_value(self) {
        tracing::error!(
            record_id = %self.context.lease.id,
            step = self.name,
            "the step's value exceeds `max_step_values`, so a later run would stop here in doubt: \
             return less, or raise the limit"
        );
    }
}

#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod in_transaction {
    use std::sync::Arc;

    use tokio::time::Instant;

    use super::{Context, Signal, StepWriter, Unwritten};
    use crate::engine::context::add_locks;
    use crate::engine::transaction::{NoConnection, RunTransaction};
    use crate::store::transaction::TransactionError;

    /// A step's open transaction, which stands in for the lease's renewals. Dropping it rolls back.
    pub(crate) struct StepTransaction<'a> {
        step: StepWriter<'a>,
        pub(crate) transaction: Arc<RunTransaction>,
    }

    impl<'a> StepWriter<'a> {
        /// In place of [`open`](Self::open), for a step whose effect commits with its value.
        pub(crate) async fn open_transaction(self) -> Result<StepTransaction<'a>, Unwritten> {
            let open = async {
                self.begin().await?;
                self.start_effect()?;
                let transaction = RunTransaction::new(&self.context.lease);
                let open = StepTransaction { step: self, transaction };
                open.transaction.open().await.map_err(|error| match error {
                    NoConnection::Store(error) => Unwritten::Store(error),
                    _ => Unwritten::Ended,
                })?;
                Ok(open)
            };
            open.await.inspect_err(|_| self.context.lease.ask(|hold, _| hold.fail_step()))
        }
    }

    impl StepTransaction<'_> {
        /// Commits the rows together with the step's value.
        pub(crate) async fn commit(self, value: Vec<u8>) -> Result<(), TransactionError> {
            let StepWriter { context, name } = self.step;
            let write =
                self.step.decide(|hold, terms| Ok(hold.transaction_step(terms, name, value)));
            let Ok((write, is_kept)) = write else {
                return Err(self.failed(TransactionError::refused("the step's run has ended")));
            };
            // The handler may have taken its steps before it took a lock.
            let mut locks = context.locks.clone();
            Context::current().iter().for_each(|current| add_locks(&mut locks, current));
            let sent = Instant::now();
            let committed = self.transaction.commit(write.clone(), locks).await;
            committed.map_err(|error| self.failed(error))?;
            context.lease.ask(|hold, _| hold.adopt(&write.value));
            context.lease.renewed_at(sent);
            context.lease.note_progress();
            if !is_kept {
                self.step.report_lost_value();
            }
            Ok(())
        }

        /// Gives whether the step is known to have had no effect.
        pub(crate) async fn roll_back(self) -> Result<bool, TransactionError> {
            self.transaction.roll_back().await.map_err(|error| self.failed(error))?;
            Ok(self.step.context.lease.ask(|hold, _| hold.undo_step()))
        }

        fn failed(&self, error: TransactionError) -> TransactionError {
            self.step.context.lease.ask(|hold, _| match error {
                TransactionError::Store(_) => hold.fail_step(),
                TransactionError::Rejected(_) => hold.stop_steps(),
                TransactionError::EndedEarly(_) => hold.escape_step(self.step.name),
            });
            error
        }
    }

    impl Drop for StepTransaction<'_> {
        fn drop(&mut self) {
            self.transaction.abandon();
            self.step.context.lease.lower(Signal::InTransaction);
        }
    }
}
