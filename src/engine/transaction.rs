//! The transaction that a handler writes through.
//!
//! It begins when the handler first asks for it. So a lock inside is taken before a connection is
//! held, and a handler that calls other services first holds none meanwhile.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::any::TypeId;
use std::mem;
use std::sync::Arc;

use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::timeout;

use super::lease::{Lease, Signal};
use crate::store::transaction::{Begun, Transaction};
use crate::store::{StoreError, Written};

/// Each try after the first follows a renewal that was already on its way.
const MAX_TRIES: usize = 3;

pub(crate) struct RunTransaction {
    lease: Arc<Lease>,
    stage: Mutex<Stage>,
}

pub(super) enum Stage {
    NotBegun,
    /// The handler asked for the transaction and did not get it.
    Denied,
    Open(Box<dyn Transaction>),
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

    pub(crate) fn connection_type(&self) -> Option<TypeId> {
        self.lease.engine.shared.transactor.as_ref().map(|transactor| transactor.connection_type())
    }

    /// The handler's connection, of type `C`. The first call begins the transaction.
    pub(crate) async fn connection<C: 'static>(
        &self,
    ) -> Result<MappedMutexGuard<'_, C>, NoConnection> {
        let mut stage = self.stage.lock().await;
        if self.lease.has(Signal::Ended) {
            return Err(NoConnection::Ended);
        }
        if matches!(*stage, Stage::NotBegun | Stage::Denied) {
            *stage = Stage::Denied;
            *stage = Stage::Open(self.begin().await?);
        }
        MutexGuard::try_map(stage, |stage| match stage {
            Stage::Open(transaction) => transaction.connection()?.downcast_mut(),
            _ => None,
        })
        .map_err(|_| NoConnection::RolledBack)
    }

    /// Waits its turn for a connection, so the pool and `max_run` bound it, not `store_timeout`.
    async fn begin(&self) -> Result<Box<dyn Transaction>, NoConnection> {
        let lease = &self.lease;
        let transactor = lease.engine.shared.transactor.as_ref().ok_or(NoConnection::Ended)?;
        lease.raise(Signal::InTransaction);
        for _ in 0..MAX_TRIES {
            let (claimed, marker) = {
                let hold = lease.hold.lock();
                (hold.value.clone(), hold.marker(&lease.engine.terms))
            };
            match transactor.begin(claimed, marker).await.map_err(NoConnection::Store)? {
                Begun::Open(transaction) => return Ok(transaction),
                Begun::Displaced(Written::Found(found)) if lease.hold.lock().adopt(&found) => {}
                Begun::Displaced(_) => break,
            }
        }
        lease.lose();
        Err(NoConnection::Displaced)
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
