//! The handler's transaction, which holds the record's row and completes it last.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::dialect::{Arg, Dialect};
use super::failure::{Backoff, TRANSACTION_GONE};
use super::pool::{Borrowed, Turn};
use super::records::Records;
use crate::RecordId;
use crate::store::transaction::{Begun, Transaction, TransactionError};
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// Longer than SQLite's default wait for its write lock.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

impl<D: Dialect> Records<D> {
    pub(super) async fn begin(
        self: &Arc<Self>,
        id: RecordId,
        claimed: Bytes,
    ) -> Result<Begun, StoreError> {
        let mut backoff = Backoff::default();
        loop {
            let turn = self.pool.turn(id).await?;
            let mut session = Session::new(self.pool.writer().await?, turn);
            let result = D::begin(session.connection()?, &self.table, id, &claimed).await;
            if let Ok(true) = result {
                let records = Arc::clone(self);
                return Ok(Begun::Open(Box::new(Open { records, claimed, session })));
            }
            session.rollback().await;
            self.unless_conflict(result.map(Some))?;
            match self.read(id).await? {
                None => return Ok(Begun::Displaced(Written::Absent)),
                Some(entry) if entry.value != claimed => {
                    return Ok(Begun::Displaced(Written::Found(entry.value)));
                }
                Some(_) => backoff.pause().await?,
            }
        }
    }

    pub(super) async fn is_open(&self, id: RecordId) -> Result<bool, StoreError> {
        if self.pool.is_open(id) {
            return Ok(true);
        }
        let Some(read_unlocked) = &self.sql.read_unlocked else { return Ok(false) };
        Ok(self.fetch(read_unlocked, id).await?.is_none()
            && self.fetch(&self.sql.read, id).await?.is_some())
    }
}

struct Open<D: Dialect> {
    records: Arc<Records<D>>,
    claimed: Bytes,
    session: Session<D>,
}

impl<D: Dialect> Open<D> {
    async fn complete_and_commit(&mut self, done: &Write) -> Result<(), StoreError> {
        let records = &self.records;
        let connection = self.session.connection()?;
        let [id, value, ttl] = Arg::of(done);
        let args = [value, ttl, id, Arg::Bytes(&self.claimed)];
        match D::execute(connection, &records.sql.complete, &args).await {
            Ok(0) => Err(gone()),
            // Counted only now, when the rollback that a dropped savepoint queues has been run.
            Ok(_) => match D::depth(connection) {
                0 => Err(gone()),
                1 => D::commit(connection).await.map_err(|error| records.failed(error)),
                _ => Err(refused("the handler left a nested transaction open")),
            },
            Err(error) => Err(match records.failed(error) {
                error if error.kind() != StoreErrorKind::Uncertain => error,
                // Whatever became of the statement, no commit follows it.
                error => {
                    let message = "cannot complete the record, so nothing was committed";
                    StoreError::with_source(StoreErrorKind::Refused, message, error)
                }
            }),
        }
    }
}

impl<D: Dialect> Transaction for Open<D> {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        let connection = self.session.connection().ok()?;
        // sqlx rolls back the outer transaction when a nested `begin` fails or is dropped.
        (D::depth(connection) > 0).then_some(connection)
    }

    fn commit(
        mut self: Box<Self>,
        done: Write,
    ) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(async move {
            let result = self.complete_and_commit(&done).await;
            match result {
                Ok(()) => self.session.give_back(),
                Err(_) => self.session.rollback().await,
            }
            result.map_err(TransactionError::Store)
        })
    }

    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(async move {
            self.session.rollback().await;
            Ok(())
        })
    }
}

fn gone() -> StoreError {
    refused(TRANSACTION_GONE)
}

fn refused(message: &'static str) -> StoreError {
    StoreError::new(StoreErrorKind::Refused, message)
}

/// A connection that may be inside a transaction. It returns to the pool clean, or not at all.
struct Session<D: Dialect>(Option<(Borrowed<D>, Turn<D>)>);

impl<D: Dialect> Session<D> {
    fn new(mut connection: Borrowed<D>, turn: Turn<D>) -> Self {
        connection.taint();
        Self(Some((connection, turn)))
    }

    fn connection(&mut self) -> Result<&mut D::Connection, StoreError> {
        self.0.as_mut().map(|(connection, _)| &mut **connection).ok_or_else(gone)
    }

    fn give_back(mut self) {
        if let Some((connection, _turn)) = self.0.take() {
            connection.give_back();
        }
    }

    /// If the statement fails, closing the connection has the same effect.
    async fn rollback(mut self) {
        let Ok(connection) = self.connection() else { return };
        match D::rollback(connection).await {
            Ok(()) => self.give_back(),
            Err(error) => {
                tracing::debug!(%error, "cannot roll back; closing the connection");
                self.0 = None;
            }
        }
    }
}

impl<D: Dialect> Drop for Session<D> {
    fn drop(&mut self) {
        // A server's connection is closed. An embedded database may live in its connection, and
        // the next writer must not start before this one has let go.
        if D::IS_EMBEDDED
            && let Some((mut connection, turn)) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                if let Ok(Ok(())) = timeout(CLEANUP_TIMEOUT, D::rollback(&mut connection)).await {
                    connection.give_back();
                }
                drop(turn);
            });
        }
    }
}
