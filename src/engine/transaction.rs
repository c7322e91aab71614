//! The transaction that a run or a step writes through, and the one way to end it.
//!
//! It begins when the handler first asks for it. So a lock inside is taken before a connection is
//! held, and a handler that calls other services first holds none meanwhile.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::error::Error;
use std::mem;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::timeout;

use super::admission::TransactionTurn;
use super::lease::{Lease, LockShare, Sharer, Signal};
use super::machine::{Event, Keep};
use crate::store::transaction::{Begun, Transaction, TransactionError};
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// Each try after the first follows a renewal that was already on its way.
const MAX_TRIES: usize = 3;
/// A wait this long for the connection is most likely a handler that waits for itself.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct RunTransaction {
    lease: Arc<Lease>,
    stage: Mutex<Stage>,
    /// What a completion keeps of its answer.
    pub(super) keep: OnceLock<Keep>,
}

enum Stage {
    NotBegun,
    /// The handler asked for the transaction and did not get it.
    Denied,
    Open(Box<dyn Transaction>, TransactionTurn),
    /// The work has a transaction of its own, which the store has been told of.
    Announced {
        _until_dropped: Box<dyn Send>,
    },
    Ended,
}

pub(super) enum Commit {
    Made,
    /// The work never used the transaction, so the record has not been written.
    NothingBegun,
}

/// Why the handler cannot take the transaction.
pub(crate) enum NotTaken {
    WrongDatabase,
    LeftToWork,
}

/// Why the handler cannot have the connection.
pub(crate) enum NoConnection {
    Ended,
    RolledBack,
    Displaced,
    Store(StoreError),
}

impl RunTransaction {
    pub(super) fn new(lease: &Arc<Lease>) -> Arc<Self> {
        Arc::new(Self {
            lease: Arc::clone(lease),
            stage: Mutex::new(Stage::NotBegun),
            keep: OnceLock::new(),
        })
    }

    /// Notes that the handler has taken the transaction, whose connection must be of type `C`.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn take_as<C: 'static>(&self) -> Result<(), NotTaken> {
        if !self.lease.engine.shared.is_on::<C>() {
            return Err(NotTaken::WrongDatabase);
        }
        self.lease.ask(|hold, _| match hold.completes_itself() {
            true => Err(NotTaken::LeftToWork),
            false => {
                hold.note(Event::TookCover);
                Ok(())
            }
        })
    }

    /// Notes that the work will use a transaction of its own instead. `None` if it has taken this one.
    pub(crate) fn leave_to_work(&self) -> Option<Keep> {
        let lease = &self.lease;
        lease.ask(|hold, _| hold.needs_heartbeat().then(|| hold.note(Event::TookCompletion)))?;
        if let Some(transactor) = &lease.engine.shared.transactor
            && let Ok(mut stage) = self.stage.try_lock()
            && matches!(*stage, Stage::NotBegun)
            && let Some(announced) = transactor.announce(lease.id)
        {
            *stage = Stage::Announced { _until_dropped: announced };
            lease.raise(Signal::InTransaction);
        }
        Some(self.keep.get().copied().unwrap_or(Keep::STATUS_ONLY))
    }

    /// Begins the transaction now.
    pub(super) async fn open(&self) -> Result<(), NoConnection> {
        self.opened().await.map(drop)
    }

    async fn opened(&self) -> Result<MutexGuard<'_, Stage>, NoConnection> {
        let mut lock = pin!(self.stage.lock());
        let mut stage = match timeout(SUSPICIOUS_WAIT, &mut lock).await {
            Ok(stage) => stage,
            Err(_) => {
                tracing::warn!(
                    record_id = %self.lease.id,
                    "`Tx::lock` is waiting for another holder of the connection. If that is its own \
                     caller, it waits until `max_run`: drop the guard first, or run queries on `&tx`"
                );
                lock.await
            }
        };
        if self.lease.has(Signal::Ended) || matches!(*stage, Stage::Ended) {
            return Err(NoConnection::Ended);
        }
        if matches!(*stage, Stage::NotBegun | Stage::Denied) {
            *stage = Stage::Denied;
            *stage = self.begin().await?;
        }
        Ok(stage)
    }

    /// The handler's connection, of type `C`. The first call begins the transaction.
    pub(crate) async fn connection<C: 'static>(
        &self,
    ) -> Result<MappedMutexGuard<'_, C>, NoConnection> {
        let stage = self.opened().await?;
        MutexGuard::try_map(stage, |stage| match stage {
            Stage::Open(transaction, _) => transaction.connection()?.downcast_mut(),
            _ => None,
        })
        .map_err(|_| NoConnection::RolledBack)
    }

    /// Waits its turn for a connection, so the pool and `max_run` bound it, not `store_timeout`.
    async fn begin(&self) -> Result<Stage, NoConnection> {
        let lease = &self.lease;
        let shared = &lease.engine.shared;
        let (Some(transactor), Some(admission)) = (&shared.transactor, &shared.admission) else {
            return Err(NoConnection::Ended);
        };
        let announced = transactor.announce(lease.id);
        if announced.is_some() {
            lease.raise(Signal::InTransaction);
        }
        let turn = admission.turn().await.map_err(NoConnection::Store)?;
        lease.raise(Signal::InTransaction);
        for _ in 0..MAX_TRIES {
            let (claimed, marker) =
                lease.ask(|hold, terms| (hold.value().clone(), hold.marker(terms)));
            match transactor.begin(claimed, marker).await.map_err(NoConnection::Store)? {
                Begun::Open(transaction) => return Ok(Stage::Open(transaction, turn)),
                Begun::Displaced(Written::Found(found))
                    if lease.ask(|hold, _| hold.adopt(&found)) => {}
                Begun::Displaced(_) => break,
            }
        }
        lease.lose();
        Err(NoConnection::Displaced)
    }

    /// Commits the rows together with `record`, unless a lock that guards them is known to be lost.
    /// `locks` are in force beside those that the run keeps.
    pub(super) async fn commit(
        self: &Arc<Self>,
        record: Write,
        locks: Vec<Arc<Lease>>,
    ) -> Result<Commit, TransactionError> {
        let lease = &self.lease;
        let Some((transaction, _turn)) = self.take().await? else {
            return Ok(Commit::NothingBegun);
        };
        if locks.iter().chain(&lease.kept_locks()).any(|lock| lock.is_lost()) {
            self.undo(transaction).await?;
            return Err(TransactionError::refused("a lock's lease was lost before the commit"));
        }
        let shares = locks.iter().filter_map(|lock| LockShare::new(lock, Sharer::Work)).collect();
        let mut unanswered = Unanswered { lease, shares: Some(shares) };
        let committed = lease.engine.call("commit", transaction.commit(record)).await;
        match &committed {
            Err(TransactionError::Store(error)) if error.kind() == StoreErrorKind::Uncertain => {}
            _ => unanswered.shares = None,
        }
        committed.map(|()| Commit::Made).inspect_err(|error| self.note_early_end(error))
    }

    pub(super) async fn roll_back(self: &Arc<Self>) -> Result<(), TransactionError> {
        let Some((transaction, _turn)) = self.take().await? else { return Ok(()) };
        self.undo(transaction).await
    }

    async fn undo(&self, transaction: Box<dyn Transaction>) -> Result<(), TransactionError> {
        let rolled_back = self.lease.engine.call("rollback", transaction.rollback()).await;
        rolled_back.inspect_err(|error| self.note_early_end(error))
    }

    fn note_early_end(&self, error: &TransactionError) {
        if let TransactionError::EndedEarly(cause) = error {
            tracing::error!(
                record_id = %self.lease.id,
                error = cause as &dyn Error,
                "the transaction ended before the layer ended it, so its writes may have been committed"
            );
            self.lease.ask(|hold, _| hold.note(Event::EffectBegins));
        }
    }

    /// `None` if it has not begun.
    async fn take(
        self: &Arc<Self>,
    ) -> Result<Option<(Box<dyn Transaction>, TransactionTurn)>, TransactionError> {
        Err(TransactionError::refused(match Arc::clone(self).end().await {
            Stage::Open(transaction, turn) => return Ok(Some((transaction, turn))),
            Stage::NotBegun | Stage::Announced { .. } => return Ok(None),
            Stage::Denied => "the handler went on without its transaction",
            Stage::Ended => "the handler still holds the transaction's connection",
        }))
    }

    /// Rolls back, if it is still open, without waiting.
    pub(super) fn abandon(self: &Arc<Self>) {
        match self.stage.try_lock() {
            Ok(mut stage) => *stage = Stage::Ended,
            Err(_) => self.lease.engine.shared.tasks.spawn(Arc::clone(self).end().map(drop)),
        }
    }

    /// Takes the transaction from the handler. If a task of the handler's still holds the
    /// connection, the transaction is dropped as soon as that lets go.
    async fn end(self: Arc<Self>) -> Stage {
        let engine = Arc::clone(&self.lease.engine);
        let limits = engine.terms.limits;
        let mut take =
            Box::pin(async move { mem::replace(&mut *self.stage.lock().await, Stage::Ended) });
        timeout(limits.store_timeout, &mut take).await.unwrap_or_else(|_| {
            let take = timeout(limits.max_run, take);
            engine.shared.tasks.spawn(async move { drop(take.await) });
            Stage::Ended
        })
    }
}

/// A commit on its way. If it is given up, its locks are kept until its result is known.
struct Unanswered<'a> {
    lease: &'a Lease,
    shares: Option<Vec<LockShare>>,
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        if let Some(shares) = self.shares.take() {
            self.lease.raise(Signal::CommitUnanswered);
            self.lease.keep_locks(shares);
        }
    }
}
