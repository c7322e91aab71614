//! The transaction that a handler writes through.
//!
//! It begins when the handler first asks for it. So a lock inside is taken before a connection is
//! held, and a handler that calls other services first holds none meanwhile.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::mem;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::timeout;

use super::admission::Turn;
use super::lease::{Lease, Signal};
use crate::store::transaction::{Begun, Transaction};
use crate::store::{StoreError, Written};

/// Each try after the first follows a renewal that was already on its way.
const MAX_TRIES: usize = 3;
/// A wait this long for the connection is most likely a handler that waits for itself.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(2);

pub(crate) struct RunTransaction {
    lease: Arc<Lease>,
    stage: Mutex<Stage>,
}

pub(super) enum Stage {
    NotBegun,
    /// The handler asked for the transaction and did not get it.
    Denied,
    Open(Box<dyn Transaction>, Turn),
    Ended,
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
        Arc::new(Self { lease: Arc::clone(lease), stage: Mutex::new(Stage::NotBegun) })
    }

    /// Notes that the handler has taken the transaction, if its connection is of type `C`.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn take_as<C: 'static>(&self) -> bool {
        let fits = self.lease.engine.shared.is_on::<C>();
        self.lease.hold.lock().is_covered |= fits;
        fits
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
        let turn = admission.turn().await.map_err(NoConnection::Store)?;
        lease.raise(Signal::InTransaction);
        for _ in 0..MAX_TRIES {
            let (claimed, marker) = {
                let hold = lease.hold.lock();
                (hold.value.clone(), hold.marker(&lease.engine.terms))
            };
            match transactor.begin(claimed, marker).await.map_err(NoConnection::Store)? {
                Begun::Open(transaction) => return Ok(Stage::Open(transaction, turn)),
                Begun::Displaced(Written::Found(found)) if lease.hold.lock().adopt(&found) => {}
                Begun::Displaced(_) => break,
            }
        }
        lease.lose();
        Err(NoConnection::Displaced)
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
    pub(super) async fn end(self: Arc<Self>) -> Stage {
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
