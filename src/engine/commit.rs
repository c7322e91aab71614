//! Ending a run whose record is completed in the handler's own transaction.

use std::sync::Arc;

use super::machine::{Answer, Ending, Settled};
use super::run::{InnerLocks, Run};
use super::transaction::Stage;
use crate::store::transaction::TransactionError;
use crate::store::{StoreError, StoreErrorKind};

impl Run {
    /// Commits the handler's writes with the done record. After an error a retry is safe.
    pub(crate) async fn commit(mut self, answer: Answer) -> Result<(), StoreError> {
        let lease = Arc::clone(&self.lease);
        let refused = |message| StoreError::new(StoreErrorKind::Refused, message);
        let mut done = self.end(&Ending::Done(answer));
        let (stage, locks) = self.take_transaction().await;
        let result = match stage {
            Stage::Open(transaction) => {
                let committed = lease.engine.call("commit", transaction.commit(done.swap.write));
                committed.await.map_err(TransactionError::into_cause)
            }
            Stage::NotBegun => match lease.settle(&mut done).await {
                Ok(Settled::Displaced) => Err(refused("another run took the record over")),
                written => written.map(drop),
            },
            Stage::Denied => Err(refused("the handler went on without its transaction")),
            Stage::Ended => Err(refused("the handler still holds the transaction's connection")),
        };
        let Err(error) = result else {
            release(locks, true).await;
            lease.wake_waiters();
            return Ok(());
        };

        // A swap from the claimed value. It gets an answer only once the transaction has ended,
        // and so tells whether the commit landed after all.
        let mut undo = lease.settlement(&Ending::Failed);
        let is_uncertain = error.kind() == StoreErrorKind::Uncertain;
        let may_have_committed = move |settled| is_uncertain && settled != Some(Settled::AsAsked);
        match lease.settle(&mut undo).await {
            Ok(settled) => {
                release(locks, may_have_committed(Some(settled))).await;
                return if settled == Settled::DoneEarlier { Ok(()) } else { Err(error) };
            }
            Err(_) if is_uncertain => self.engine().shared.tasks.spawn(async move {
                release(locks, may_have_committed(lease.keep_settling(undo).await)).await;
            }),
            Err(_) => {
                lease.settle_in_background(undo);
                release(locks, false).await;
            }
        }
        Err(error)
    }

    /// Undoes the handler's writes, if it has a transaction, and settles the record by itself.
    pub(crate) async fn roll_back(mut self, ending: Ending) {
        let (stage, locks) = self.take_transaction().await;
        if let Stage::Open(transaction) = stage {
            // A transaction that cannot be reached is never committed either.
            let _ = self.engine().call("rollback", transaction.rollback()).await;
        }
        release(locks, false).await;
        self.settle(ending).await;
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
