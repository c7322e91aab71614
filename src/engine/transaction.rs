//! A run whose record is completed in the handler's own transaction.
//!
//! The transaction begins when the handler first asks for it. So a lock inside is taken before a
//! connection is held, and a handler that calls other services first holds none meanwhile.

use std::mem;
use std::sync::Arc;

use futures_util::TryFutureExt;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::settle::Settled;
use super::{Answer, Claim, Ending};
use crate::store::transaction::{Transaction, TransactionError};
use crate::store::{StoreError, StoreErrorKind};

/// One run's transaction, shared with the handler and the layers inside.
pub(crate) struct Unit {
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    lease: Arc<super::lease::Lease>,
    stage: Arc<Mutex<Stage>>,
    /// Locks to release once the transaction has ended; `None` from then on.
    deferred: parking_lot::Mutex<Option<Vec<(Claim, Ending)>>>,
}

#[cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]
enum Stage {
    NotBegun,
    /// The handler asked for the transaction and did not get it.
    Denied,
    Open(Box<dyn Transaction>),
    Ended,
}

fn cause(error: TransactionError) -> StoreError {
    let (TransactionError::Store(cause)
    | TransactionError::Rejected(cause)
    | TransactionError::EndedEarly(cause)) = error;
    cause
}

impl Claim {
    /// The run's transaction, on a transactional engine.
    pub(crate) fn unit(&self) -> Option<Arc<Unit>> {
        self.lease.bid.submit.transactional.then(|| {
            Arc::new(Unit {
                #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
                lease: Arc::clone(&self.lease),
                stage: Arc::new(Mutex::new(Stage::NotBegun)),
                deferred: parking_lot::Mutex::new(Some(Vec::new())),
            })
        })
    }
}

impl Unit {
    /// Keeps `claim` until the transaction has ended, or gives it back if it has.
    pub(super) fn defer(&self, claim: Claim, ending: Ending) -> Option<(Claim, Ending)> {
        match &mut *self.deferred.lock() {
            Some(deferred) => {
                deferred.push((claim, ending));
                None
            }
            None => Some((claim, ending)),
        }
    }

    /// Commits the handler's writes with the done record. After an error a retry is safe.
    pub(crate) async fn commit(
        self: &Arc<Self>,
        mut claim: Claim,
        answer: Answer,
    ) -> Result<(), StoreError> {
        let lease = Arc::clone(&claim.lease);
        let refused = |message| StoreError::new(StoreErrorKind::Refused, message);
        let mut done = claim.conclude(&Ending::Done(answer));
        let result = match self.end(&claim).await {
            Stage::Open(transaction) => {
                let commit = transaction.commit(done.write.clone()).map_err(cause);
                lease.engine.call("commit", Box::pin(commit)).await
            }
            Stage::NotBegun => match done.try_write().await {
                Ok(Settled::Displaced) => Err(refused("another run took the record over")),
                written => written.map(drop),
            },
            Stage::Denied => Err(refused("the handler went on without its transaction")),
            Stage::Ended => Err(refused("the handler still holds the transaction's connection")),
        };
        let Err(error) = result else {
            self.release_locks(true).await;
            lease.engine.shared.rooms.wake((lease.id, lease.bid.submit.payload));
            return Ok(());
        };

        // A swap from the claimed value. It gets an answer only once the transaction has ended,
        // and so tells whether the commit landed after all.
        let mut undo = lease.settlement(&Ending::Failed);
        let is_uncertain = error.kind() == StoreErrorKind::Uncertain;
        let may_have_committed = move |settled| is_uncertain && settled != Some(Settled::AsAsked);
        match undo.try_write().await {
            Ok(settled) => {
                self.release_locks(may_have_committed(Some(settled))).await;
                if settled == Settled::DoneEarlier { Ok(()) } else { Err(error) }
            }
            Err(_) if is_uncertain => {
                let unit = Arc::clone(self);
                lease.engine.spawn(async move {
                    unit.release_locks(may_have_committed(undo.retry().await)).await;
                });
                Err(error)
            }
            Err(_) => {
                undo.in_background();
                self.release_locks(false).await;
                Err(error)
            }
        }
    }

    /// Undoes the handler's writes, and settles the record by itself.
    pub(crate) async fn roll_back(&self, claim: Claim, ending: Ending) {
        if let Stage::Open(transaction) = self.end(&claim).await {
            // A transaction that cannot be reached is never committed either.
            let _ = claim
                .engine()
                .call("rollback", Box::pin(transaction.rollback().map_err(cause)))
                .await;
        }
        self.release_locks(false).await;
        claim.settle(ending).await;
    }

    /// Takes the transaction from the handler. If a task of the handler's still holds the
    /// connection, the transaction is dropped as soon as that lets go.
    async fn end(&self, claim: &Claim) -> Stage {
        let engine = claim.engine();
        let stage = Arc::clone(&self.stage);
        let mut take =
            Box::pin(async move { mem::replace(&mut *stage.lock().await, Stage::Ended) });
        timeout(engine.terms.limits.store_timeout, &mut take).await.unwrap_or_else(|_| {
            let take = timeout(engine.max_run(), take);
            engine.spawn(async move { drop(take.await) });
            Stage::Ended
        })
    }

    async fn release_locks(&self, may_have_committed: bool) {
        let deferred = self.deferred.lock().take();
        for (claim, ending) in deferred.into_iter().flatten() {
            // A success that was rolled back starts no cooldown, which would refuse its retry.
            let is_undone = matches!(ending, Ending::Done(_)) && !may_have_committed;
            claim.settle(if is_undone { Ending::Failed } else { ending }).await;
        }
    }
}

#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) use begin::UnitError;

#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod begin {
    use tokio::sync::{MappedMutexGuard, MutexGuard};

    use super::{Stage, StoreError, Transaction, Unit};
    use crate::engine::lease::Signal;
    use crate::store::Written;
    use crate::store::transaction::Begun;

    /// Each try after the first follows a renewal that was already on its way.
    const MAX_TRIES: usize = 3;

    pub(crate) enum UnitError {
        Ended,
        RolledBack,
        Displaced,
        Store(StoreError),
    }

    impl Unit {
        pub(crate) fn connection_type(&self) -> Option<std::any::TypeId> {
            self.lease.engine.transactor.as_ref().map(|transactor| transactor.connection_type())
        }

        /// The handler's connection, of type `C`. The first call begins the transaction.
        pub(crate) async fn connection<C: 'static>(
            &self,
        ) -> Result<MappedMutexGuard<'_, C>, UnitError> {
            let mut stage = self.stage.lock().await;
            if self.lease.has(Signal::Ended) {
                return Err(UnitError::Ended);
            }
            if matches!(*stage, Stage::NotBegun | Stage::Denied) {
                *stage = Stage::Denied;
                *stage = Stage::Open(self.begin().await?);
            }
            MutexGuard::try_map(stage, |stage| match stage {
                Stage::Open(transaction) => transaction.connection()?.downcast_mut(),
                _ => None,
            })
            .map_err(|_| UnitError::RolledBack)
        }

        /// Waits its turn for a connection, so the pool and `max_run` bound it, not `store_timeout`.
        async fn begin(&self) -> Result<Box<dyn Transaction>, UnitError> {
            let lease = &self.lease;
            let transactor = lease.engine.transactor.as_ref().ok_or(UnitError::Ended)?;
            lease.raise(Signal::InTransaction);
            for _ in 0..MAX_TRIES {
                let marker = lease.marker();
                match transactor.begin(lease.value(), marker).await.map_err(UnitError::Store)? {
                    Begun::Open(transaction) => return Ok(transaction),
                    Begun::Displaced(Written::Found(found)) if lease.adopt(&found) => {}
                    Begun::Displaced(_) => break,
                }
            }
            lease.lose();
            Err(UnitError::Displaced)
        }
    }
}
