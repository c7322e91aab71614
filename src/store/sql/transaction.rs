//! The handler's transaction, which marks the record's row first and completes it last.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use sqlx::Connection;
use tokio::time::timeout;

use super::backoff::Backoff;
use super::driver::Arg;
use super::failure::{Fault, TRANSACTION_GONE};
use super::records::Records;
use super::session::Session;
use super::transacting::{ENDED_BY_HAND, Held, Transacting, Uncommitted, Undone};
use crate::RecordId;
use crate::store::transaction::{Begun, Transaction, TransactionError};
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// How long to look for the marker after a connection has broken. The server may well be down,
/// and a marker that is missed here still keeps the record from being freed.
const MARKER_PATIENCE: Duration = Duration::from_secs(3);
/// Each savepoint that a handler drops can leave one error for the next statement to meet.
const MOST_STALE_ERRORS: usize = 64;

const ENDED_BY_SQLX: &str = "the transaction ended behind the layer's back, so some of the \
    handler's writes may be committed: sqlx ends it when a nested `begin` fails or is cancelled";

impl<D: Transacting> Records<D> {
    pub(super) async fn begin(
        self: &Arc<Self>,
        claimed: Bytes,
        marker: Write,
    ) -> Result<Begun, StoreError> {
        let (id, mut backoff) = (marker.id, Backoff::default());
        loop {
            let turn = self.pool.turn(id).await?;
            let connection = self.pool.writer().await?;
            let held = Held {
                table: self.table.clone(),
                claimed: claimed.clone(),
                marker: marker.clone(),
                mark: self.sql.mark.clone(),
                complete: self.sql.complete.clone(),
                keeps_statements: connection.keeps_statements(),
            };
            let mut session = Session::new(connection, turn);
            let result = async { D::begin(session.connection()?, &held).await }.await;
            match &result {
                Ok(true) => {
                    let records = Arc::clone(self);
                    return Ok(Begun::Open(Box::new(Open { records, held, session })));
                }
                Err(error) if D::fault_of(error) == Fault::ReadOnly => session.abandon(),
                _ => session.clear().await,
            }
            D::unless_conflict(&self.table, result)?;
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

struct Open<D: Transacting> {
    records: Arc<Records<D>>,
    held: Held,
    session: Session<D>,
}

impl<D: Transacting> Open<D> {
    fn depth(&mut self) -> usize {
        self.session.connection().map_or(0, |connection| D::depth(connection))
    }

    async fn complete(&mut self, done: &Write) -> Result<(), TransactionError> {
        if D::IS_EMBEDDED
            && let Ok(connection) = self.session.connection()
        {
            // A dropped savepoint counts as open until its rollback has run. If the connection is
            // broken, the commit says so.
            let _ = connection.ping().await;
        }
        let result = match self.depth() {
            0 => Err(Uncommitted::Unchecked(None)),
            1 => async { D::commit(self.session.connection()?, &self.held, done).await }.await,
            _ => {
                self.undo().await?;
                let message = "the handler left a nested transaction open";
                return Err(TransactionError::Store(refused(message)));
            }
        };
        let error = match result {
            Ok(()) => {
                self.session.give_back();
                return Ok(());
            }
            Err(Uncommitted::Unchecked(error)) => {
                self.undo().await?;
                error.map_or_else(|| refused(TRANSACTION_GONE), |error| self.not_completed(error))
            }
            Err(Uncommitted::BeforeCommit(error)) => {
                self.session.clear().await;
                self.not_completed(error)
            }
            Err(Uncommitted::AtCommit(error)) => {
                self.session.clear().await;
                if error.as_database_error().is_some_and(D::is_deferred_refusal) {
                    let message = format!("{} refused the handler's writes at the commit", D::NAME);
                    let error = StoreError::with_source(StoreErrorKind::Refused, message, error);
                    return Err(TransactionError::Rejected(error));
                }
                D::failed(&self.held.table, error)
            }
        };
        Err(TransactionError::Store(error))
    }

    /// Whatever became of the statement that failed, no commit followed it.
    fn not_completed(&self, error: sqlx::Error) -> StoreError {
        if D::fault_of(&error) == Fault::ReadOnly {
            let message = "the transaction became read-only, so nothing was committed: look for \
                           `SET TRANSACTION READ ONLY` in the handler, or a demotion of the server";
            return StoreError::with_source(StoreErrorKind::Refused, message, error);
        }
        match D::failed(&self.held.table, error) {
            error if error.kind() != StoreErrorKind::Uncertain => error,
            error => {
                let message = "cannot complete the record, so nothing was committed";
                StoreError::with_source(StoreErrorKind::Refused, message, error)
            }
        }
    }

    /// Rolls back, and fails if some of the handler's writes may have been committed all the same.
    async fn undo(&mut self) -> Result<(), TransactionError> {
        let cause = match self.roll_back().await {
            Ok(None) => {
                self.session.give_back();
                return Ok(());
            }
            Ok(Some(cause)) => cause,
            Err(error) => {
                tracing::debug!(%error, "cannot roll back; closing the connection");
                self.session.abandon();
                let marker = &self.held.marker;
                match timeout(MARKER_PATIENCE, self.records.read(marker.id)).await {
                    Ok(Ok(Some(entry))) if entry.value == marker.value => ENDED_BY_HAND,
                    _ => return Ok(()),
                }
            }
        };
        self.session.abandon();
        Err(TransactionError::EndedEarly(refused(cause)))
    }

    /// Gives the reason to fear a commit, if there is one.
    async fn roll_back(&mut self) -> sqlx::Result<Option<&'static str>> {
        if self.depth() == 0 && !D::IS_EMBEDDED {
            return Ok(Some(ENDED_BY_SQLX));
        }
        let (connection, marker) = (self.session.connection()?, &self.held.marker);
        for _ in 0..MOST_STALE_ERRORS {
            if !matches!(connection.flush().await, Err(sqlx::Error::Database(_))) {
                break;
            }
        }
        Ok(match D::rollback(connection, &self.held).await? {
            Undone::Whole => None,
            Undone::Partly(cause) => Some(cause),
            Undone::Earlier => {
                let mut read =
                    connection.run(&self.records.sql.read, &[Arg::id(&marker.id)]).await?;
                let value = read.rows.pop().and_then(|row| row.value);
                value.is_some_and(|value| value == marker.value).then_some(ENDED_BY_HAND)
            }
        })
    }
}

impl<D: Transacting> Transaction for Open<D> {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        let connection: &mut D::Connection = self.session.connection().ok()?;
        // sqlx rolls back the outer transaction when a nested `begin` fails or is dropped.
        (D::depth(connection) > 0).then_some(connection)
    }

    fn commit(
        mut self: Box<Self>,
        done: Write,
    ) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(async move { self.complete(&done).await })
    }

    fn rollback(mut self: Box<Self>) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(async move { self.undo().await })
    }
}

fn refused(message: &'static str) -> StoreError {
    StoreError::new(StoreErrorKind::Refused, message)
}
