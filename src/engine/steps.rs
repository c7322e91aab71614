//! The store's part in a step: the write before it, and the one after.

use std::error::Error;

use super::context::Context;
use super::lease::{MAX_TRIES, Signal};
use super::machine::{Hold, Renewed, StepRefusal, Swap};
use super::terms::Terms;
use crate::BoxError;
use crate::store::{StoreError, StoreErrorKind};

/// Why a step gave no value. Each message follows the step's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StepProblem {
    #[error("failed, and may have taken effect")]
    Failed(#[source] BoxError),
    #[error("failed without effect")]
    NoEffect(#[source] BoxError),
    #[error("may have taken effect, and its check failed")]
    CheckFailed(#[source] BoxError),
    #[error(transparent)]
    Refused(StepRefusal),
    #[error(
        "has a stored value of another type: keep a step's type readable across deploys, or replace \
         the value with `Resolution::step_done`"
    )]
    ValueUnreadable(#[source] serde_json::Error),
    #[error(
        "gave a value that cannot be read back from JSON, such as an infinite float: return another \
         type"
    )]
    ValueNotStorable(#[source] serde_json::Error),
    #[error("has no resumable layer: call `resumable()` on the builder")]
    NotResumable,
    #[error(
        "cannot run here: a doubt's steps run only in a resumable layer's reconciler, for a submit \
         whose effects are all in steps"
    )]
    ReadOnly,
    #[error("came after its run had ended or lost its lease: await every step in the handler")]
    Ended,
    #[error("did not start, because the store failed")]
    Store(#[source] StoreError),
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    #[error("takes a `Tx` of {0}: give the layer a store on it")]
    WrongStore(&'static str),
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    #[error("did not end its transaction as it should")]
    NotCommitted(#[source] StoreError),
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
    ) -> Result<T, StepProblem> {
        let lease = &self.context.lease;
        let is_lost = lease.is_lost();
        lease.ask(|hold, terms| {
            if is_lost || lease.has(Signal::Ended) {
                return Err(StepProblem::Ended);
            }
            question(hold, terms).map_err(StepProblem::Refused)
        })
    }

    /// Records the step as open. Its effect may start only if this succeeds.
    pub(crate) async fn open(self) -> Result<(), StepProblem> {
        let open = async {
            self.begin().await?;
            self.write(|hold, terms| hold.open_step(terms, self.name)).await?;
            // The reply may have taken a whole lease to come.
            self.start_effect()
        };
        open.await.inspect_err(|_| self.context.lease.ask(|hold, _| hold.fail_step()))
    }

    async fn begin(self) -> Result<(), StepProblem> {
        // A second step in the same `join!` is polled now, and stops both before any effect.
        tokio::task::yield_now().await;
        self.context.lease.note_progress();
        self.decide(Hold::begin_step)
    }

    fn start_effect(self) -> Result<(), StepProblem> {
        self.decide(|hold, _| {
            hold.start_effect();
            Ok(())
        })
    }

    /// Notes that the effect gave an error. `is_harmless` says that this try did nothing.
    pub(crate) fn fail(self, cause: BoxError, is_harmless: bool) -> StepProblem {
        self.context.lease.ask(|hold, _| {
            if is_harmless && hold.undo_step() {
                return StepProblem::NoEffect(cause);
            }
            hold.fail_step();
            StepProblem::Failed(cause)
        })
    }

    /// Records the step's value, or that it was lost. If the write fails, the next one holds the
    /// value: a renewal, another step's, or the last.
    pub(crate) async fn finish(self, value: Option<Vec<u8>>) {
        let (lease, had_value) = (&self.context.lease, value.is_some());
        if !lease.ask(|hold, terms| hold.finish_step(terms, self.name, value)) && had_value {
            self.report_lost_value();
        }
        if let Err(StepProblem::Store(error)) = self.write(Hold::renew).await {
            tracing::warn!(record_id = %lease.id, step = self.name, error = &error as &dyn Error, "recording a step failed");
        }
        lease.note_progress();
    }

    async fn write(self, next: impl Fn(&mut Hold, &Terms) -> Swap) -> Result<(), StepProblem> {
        let lease = &self.context.lease;
        for _ in 0..MAX_TRIES {
            let swap = self.decide(|hold, terms| Ok(next(hold, terms)))?;
            match lease.send(swap).await.map_err(StepProblem::Store)? {
                Renewed::Landed => return Ok(()),
                Renewed::Again => {}
                Renewed::Displaced => {
                    lease.lose();
                    return Err(StepProblem::Ended);
                }
            }
        }
        let error = StoreError::new(StoreErrorKind::Uncertain, "the record kept changing");
        Err(StepProblem::Store(error))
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

    use super::{Context, Signal, StepProblem, StepWriter};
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
        pub(crate) async fn open_transaction(self) -> Result<StepTransaction<'a>, StepProblem> {
            let open = async {
                self.begin().await?;
                self.start_effect()?;
                let transaction = RunTransaction::new(&self.context.lease);
                let open = StepTransaction { step: self, transaction };
                open.transaction.open().await.map_err(|error| match error {
                    NoConnection::Store(error) => StepProblem::Store(error),
                    _ => StepProblem::Ended,
                })?;
                Ok(open)
            };
            open.await.inspect_err(|_| self.context.lease.ask(|hold, _| hold.fail_step()))
        }
    }

    impl StepTransaction<'_> {
        /// Commits the rows together with the step's value.
        pub(crate) async fn commit(self, value: Vec<u8>) -> Result<(), StepProblem> {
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
        pub(crate) async fn roll_back(self) -> Result<bool, StepProblem> {
            self.transaction.roll_back().await.map_err(|error| self.failed(error))?;
            Ok(self.step.context.lease.ask(|hold, _| hold.undo_step()))
        }

        fn failed(&self, error: TransactionError) -> StepProblem {
            self.step.context.lease.ask(|hold, _| match error {
                TransactionError::Store(_) => hold.fail_step(),
                TransactionError::Rejected(_) => hold.stop_steps(),
                TransactionError::EndedEarly(_) => hold.escape_step(self.step.name),
            });
            StepProblem::NotCommitted(error.into_cause())
        }
    }

    impl Drop for StepTransaction<'_> {
        fn drop(&mut self) {
            self.transaction.abandon();
            self.step.context.lease.lower(Signal::InTransaction);
        }
    }
}
