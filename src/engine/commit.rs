//! Ending a run whose client may hear only what is stored: one in a transaction, or one with steps.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::machine::{Answer, Ending, Settled, Verdict};
use super::run::{InnerLocks, Run};
use super::transaction::Stage;
use crate::store::transaction::TransactionError;
use crate::store::{StoreError, StoreErrorKind};
use crate::telemetry;

/// Why a success was not committed.
pub(crate) enum Uncommitted {
    /// A retry is safe.
    Unavailable(StoreError),
    /// The database turned the handler's writes down.
    Rejected(StoreError),
    InDoubt(StoreError),
}

impl Run {
    /// Commits the handler's writes with the done record.
    pub(crate) async fn commit(mut self, answer: Answer) -> Result<(), Uncommitted> {
        let lease = Arc::clone(&self.lease);
        let refused = |message| StoreError::new(StoreErrorKind::Refused, message).into();
        self.close();
        let (stage, locks) = self.take_transaction().await;
        if !lease.hold.lock().is_covered {
            // Whatever it did stands, so it is recorded as any other run's effect is.
            self.report_uncovered();
            release(locks, true).await;
            self.settle(Ending::Done(answer)).await;
            return Ok(());
        }
        let mut done = self.end(&Ending::Done(answer));
        let result = match stage {
            Stage::Open(transaction, _turn) => {
                lease.engine.call("commit", transaction.commit(done.swap.write)).await
            }
            Stage::NotBegun => match lease.settle(&mut done).await {
                Ok(Settled::Displaced) => Err(refused("another run took the record over")),
                written => written.map(drop).map_err(TransactionError::Store),
            },
            Stage::Denied => Err(refused("the handler went on without its transaction")),
            Stage::Ended => Err(refused("the handler still holds the transaction's connection")),
        };
        match result {
            Ok(()) => {
                release(locks, true).await;
                lease.wake_waiters();
                Ok(())
            }
            Err(error) => self.undo(error, locks).await,
        }
    }

    /// Swaps from the claimed value. That gets an answer only once the transaction has ended, and
    /// so tells whether the commit landed after all.
    async fn undo(&self, error: TransactionError, locks: InnerLocks) -> Result<(), Uncommitted> {
        let lease = Arc::clone(&self.lease);
        let is_rejected = matches!(error, TransactionError::Rejected(_));
        let has_ended_early = self.note_early_end(&error);
        let cause = error.into_cause();
        let is_uncertain = cause.kind() == StoreErrorKind::Uncertain;
        let may_have_committed = move |settled| {
            has_ended_early
                || settled == Some(Settled::Marked)
                || (is_uncertain && settled != Some(Settled::AsAsked))
        };
        let mut undo = lease.settlement(&Ending::Unknown);
        let settled = lease.settle(&mut undo).await.ok();
        match settled {
            Some(_) => release(locks, may_have_committed(settled)).await,
            None if is_uncertain => {
                lease.warn_outer_of_commit();
                self.engine().shared.tasks.spawn(async move {
                    release(locks, may_have_committed(lease.keep_settling(undo).await)).await;
                });
            }
            None => {
                lease.settle_in_background(undo);
                release(locks, has_ended_early).await;
            }
        }
        Err(match settled {
            Some(Settled::DoneEarlier) => return Ok(()),
            Some(Settled::Marked) => Uncommitted::InDoubt(cause),
            _ if self.has_effect_begun() => Uncommitted::InDoubt(cause),
            _ if is_rejected => Uncommitted::Rejected(cause),
            _ => Uncommitted::Unavailable(cause),
        })
    }

    /// Undoes the handler's writes, if it has a transaction, and settles the record by itself.
    ///
    /// # Errors
    ///
    /// If the transaction had ended behind the layer's back, which leaves the record in doubt.
    pub(crate) async fn roll_back(mut self, ending: Ending) -> Result<(), StoreError> {
        let (stage, locks) = self.take_transaction().await;
        let mut early_end = None;
        if let Stage::Open(transaction, _turn) = stage {
            // A transaction that cannot be reached is never committed either.
            let rolled_back = self.engine().call("rollback", transaction.rollback()).await;
            early_end = rolled_back.err().filter(|error| self.note_early_end(error));
        }
        release(locks, early_end.is_some() || self.has_effect_begun()).await;
        if let Some(error) = early_end {
            self.settle(Ending::Unknown).await;
            return Err(error.into_cause());
        }
        match self.write_ending(ending).await {
            Some(Settled::Marked) => {
                let message = "the transaction was committed behind the layer's back";
                tracing::error!("{message}");
                Err(StoreError::new(StoreErrorKind::Uncertain, message))
            }
            _ => Ok(()),
        }
    }

    /// Ends a run that has begun a step. `answer` is the handler's, if it is of a kind that can
    /// end a submit.
    ///
    /// # Errors
    ///
    /// With what the client hears instead, if the submit is not known to be stored as done.
    pub(crate) async fn finish_steps(self, answer: Option<Answer>) -> Result<(), Verdict> {
        let (may_finish, unfinished) = {
            let hold = self.lease.hold.lock();
            (hold.may_finish(), hold.unfinished(&self.engine().terms, answer.is_some()))
        };
        let is_resumed = self.lease.submit.doubtful;
        match answer {
            Some(answer) if may_finish => {
                if !self.settle(Ending::Done(answer)).await {
                    return Err(Verdict::InDoubt(Some(Duration::ZERO)));
                }
                if is_resumed {
                    telemetry::resolved("retry", "done");
                }
                return Ok(());
            }
            Some(_) => tracing::error!(
                record_id = %self.lease.id,
                "the handler answered although a step had failed, was open, or was not met: \
                 pass every `StepError` on, and reach each recorded step by `step` or `get`"
            ),
            None => {}
        }
        self.settle(Ending::Unknown).await;
        Err(unfinished)
    }

    /// For a run that has succeeded. Says once that the layer is around a route it does not fit.
    pub(crate) fn report_uncovered(&self) {
        let engine = self.engine();
        if self.lease.hold.lock().is_covered || engine.covers_other_routes.swap(true, Relaxed) {
            return;
        }
        if engine.terms.transactional {
            tracing::warn!(
                "a handler under a transactional layer succeeded without taking its `Tx`, so after \
                 a crash it would run again: give its route a layer that is `non_transactional`"
            );
        } else {
            tracing::warn!(
                "a handler under a resumable layer succeeded without taking its `Steps`, so from \
                 now on a crash before a first step is in doubt: give its route a layer of its own"
            );
        }
    }

    fn note_early_end(&self, error: &TransactionError) -> bool {
        let TransactionError::EndedEarly(cause) = error else { return false };
        tracing::error!(
            record_id = %self.lease.id,
            error = cause as &dyn Error,
            "the transaction ended behind the layer's back, so its writes may have been committed"
        );
        self.note_effect();
        true
    }

    async fn take_transaction(&mut self) -> (Stage, InnerLocks) {
        match self.transaction.take() {
            Some((transaction, locks)) => (transaction.end().await, locks),
            None => (Stage::NotBegun, InnerLocks::default()),
        }
    }
}

async fn release(locks: InnerLocks, may_have_committed: bool) {
    let locks = locks.lock().take();
    for (lock, ending) in locks.into_iter().flatten() {
        // A success that was rolled back starts no cooldown, which would refuse its retry.
        let is_undone = matches!(ending, Ending::Done(_)) && !may_have_committed;
        lock.settle(if is_undone { Ending::Failed } else { ending }).await;
    }
}
