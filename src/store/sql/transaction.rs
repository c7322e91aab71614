//! The transaction behind a `Tx`, which marks the record's row first and completes it last.
//!
//! Each database writes the marker and sets a savepoint before the handler's first query. The
//! savepoint lasts exactly as long as the transaction, so it tells a rollback whether the
//! transaction is still the layer's own.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::error::DatabaseError;
use sqlx::{Connection, SqlStr};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::acquire::finish;
use super::dialect::Dialect;
use super::driver::{Arg, Pending, SqlDriver};
use super::failure::{Fault, TRANSACTION_GONE};
use super::pool::{Borrowed, OpenRecord};
use super::records::{Backoff, SqlRecords};
use super::table::TableName;
use crate::RecordId;
use crate::store::transaction::{Begun, Transaction, TransactionError};
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// How long to look for the marker after a connection has broken. The server may well be down,
/// and a marker that is missed here still keeps the record from being freed.
const MARKER_PATIENCE: Duration = Duration::from_secs(3);
/// Each savepoint that a handler drops can leave one error for the next statement to meet.
const MOST_STALE_ERRORS: usize = 64;
/// Longer than SQLite's default wait for its write lock.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) const ENDED_BY_HAND: &str = "the transaction was ended outside the layer, so some of \
    the handler's writes may be committed: look for COMMIT, ROLLBACK or BEGIN, or on MySQL for DDL \
    or LOCK TABLES, in the handler and in the procedures that it calls";
const ENDED_BY_SQLX: &str = "the transaction was ended outside the layer, so some of the \
    handler's writes may be committed: sqlx ends it when a nested `begin` fails or is cancelled";

/// What differs from one database to the next in a handler's transaction.
pub(super) trait Transacting: Dialect {
    /// Rolls back whatever is open, opens a transaction and writes the marker. False if the row
    /// does not hold the claim.
    ///
    /// However this ends, the connection needs a `commit`, a `rollback` or a `clear`.
    fn begin(connection: &mut Self::Connection, held: &HeldRow) -> impl Pending<bool>;

    /// Writes `done` and commits the transaction that `begin` opened and no other. Unless it
    /// fails, it undoes the settings of `begin`.
    fn commit(
        connection: &mut Self::Connection,
        held: &HeldRow,
        done: &Write,
    ) -> impl Pending<(), CommitHalt>;

    /// As `clear`, but finds out what had become of the transaction that `begin` opened.
    fn rollback(connection: &mut Self::Connection, held: &HeldRow) -> impl Pending<Undone>;

    /// Ends whatever is open, and undoes the settings of `begin`.
    fn clear(connection: &mut Self::Connection) -> impl Pending<()>;

    /// What is left to do before the pool gets the connection, for which no caller need wait.
    fn tidy(_: &mut Self::Connection) -> impl Pending<()> {
        async { Ok(()) }
    }

    /// Whether this error of a `COMMIT` is the answer of a deferred constraint.
    fn is_deferred_refusal(_: &dyn DatabaseError) -> bool {
        false
    }
}

/// The row that a transaction holds, and how to reach it.
pub(super) struct HeldRow {
    pub(super) table: TableName,
    pub(super) claimed: Bytes,
    pub(super) marker: Write,
    /// These two are the table's [`Statements`](super::dialect::Statements).
    pub(super) mark: SqlStr,
    pub(super) complete: SqlStr,
    pub(super) keeps_statements: bool,
}

impl HeldRow {
    /// Writes the marker. False if the row does not hold the claim.
    pub(super) async fn mark<D: SqlDriver>(
        &self,
        connection: &mut D::Connection,
    ) -> sqlx::Result<bool> {
        self.replace::<D>(connection, &self.mark, &self.claimed, &self.marker).await
    }

    /// Writes `done`. False if the row does not hold the marker.
    pub(super) async fn complete<D: SqlDriver>(
        &self,
        connection: &mut D::Connection,
        done: &Write,
    ) -> sqlx::Result<bool> {
        self.replace::<D>(connection, &self.complete, &self.marker.value, done).await
    }

    pub(super) async fn replace<D: SqlDriver>(
        &self,
        connection: &mut D::Connection,
        sql: &SqlStr,
        expected: &[u8],
        write: &Write,
    ) -> sqlx::Result<bool> {
        let [id, value, ttl] = Arg::of(write);
        let query = D::bind(sql, &[value, ttl, id, Arg::Bytes(expected)]);
        let reply = D::run(connection, query, self.keeps_statements).await?;
        Ok(reply.changed > 0 && reply.rows.iter().all(|row| !row.id.is_empty()))
    }
}

/// Where a commit stopped.
pub(super) enum CommitHalt {
    /// Before the transaction was known to be the layer's own. There is no error if a check
    /// merely failed.
    Unchecked(Option<sqlx::Error>),
    /// In the layer's own transaction, before the `COMMIT`.
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    BeforeCommit(sqlx::Error),
    /// At the `COMMIT`, which the error may or may not rule out.
    AtCommit(sqlx::Error),
}

impl From<sqlx::Error> for CommitHalt {
    fn from(error: sqlx::Error) -> Self {
        Self::Unchecked(Some(error))
    }
}

/// What a rollback found.
pub(super) enum Undone {
    /// The layer's transaction was still there, and all its writes are gone.
    Whole,
    /// It had ended already, and nothing was committed after that. The marker tells how it ended.
    #[cfg_attr(not(any(feature = "mysql", feature = "sqlite")), expect(dead_code))]
    Earlier,
    /// Some writes may have stayed, for this reason. The connection is not fit for further use.
    #[cfg_attr(not(any(feature = "mysql", feature = "postgres")), expect(dead_code))]
    Partly(&'static str),
}

impl<D: Transacting> SqlRecords<D> {
    pub(super) async fn begin(
        self: &Arc<Self>,
        claimed: Bytes,
        marker: Write,
    ) -> Result<Begun, StoreError> {
        let (id, mut backoff) = (marker.id, Backoff::default());
        loop {
            let open = self.pool.open(id);
            let connection = self.pool.for_transaction().await?;
            let held = HeldRow {
                table: self.table.clone(),
                claimed: claimed.clone(),
                marker: marker.clone(),
                mark: self.sql.mark.clone(),
                complete: self.sql.complete.clone(),
                keeps_statements: connection.keeps_statements(),
            };
            let mut session = TransactionConnection::new(connection, open);
            let result = async { D::begin(session.connection()?, &held).await }.await;
            match &result {
                Ok(true) => {
                    let records = Arc::clone(self);
                    return Ok(Begun::Open(Box::new(OpenTransaction { records, held, session })));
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

struct OpenTransaction<D: Transacting> {
    records: Arc<SqlRecords<D>>,
    held: HeldRow,
    session: TransactionConnection<D>,
}

impl<D: Transacting> OpenTransaction<D> {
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
            0 => Err(CommitHalt::Unchecked(None)),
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
            Err(CommitHalt::Unchecked(error)) => {
                self.undo().await?;
                error.map_or_else(|| refused(TRANSACTION_GONE), |error| self.not_completed(error))
            }
            Err(CommitHalt::BeforeCommit(error)) => {
                self.session.clear().await;
                self.not_completed(error)
            }
            Err(CommitHalt::AtCommit(error)) => {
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
                connection.reset().await?;
                let mut read =
                    connection.run(&self.records.sql.read, &[Arg::id(&marker.id)]).await?;
                let value = read.rows.pop().and_then(|row| row.value);
                value.is_some_and(|value| value == marker.value).then_some(ENDED_BY_HAND)
            }
        })
    }
}

impl<D: Transacting> Transaction for OpenTransaction<D> {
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

/// A connection that may be inside a transaction. It returns to the pool clean, or not at all.
struct TransactionConnection<D: Transacting>(Option<(Borrowed<D>, OpenRecord<D>)>);

impl<D: Transacting> TransactionConnection<D> {
    fn new(mut connection: Borrowed<D>, open: OpenRecord<D>) -> Self {
        connection.taint();
        Self(Some((connection, open)))
    }

    /// Fails once the session is over.
    fn connection(&mut self) -> sqlx::Result<&mut Borrowed<D>> {
        self.0.as_mut().map(|(connection, _)| connection).ok_or(sqlx::Error::PoolClosed)
    }

    /// For a connection whose transaction has ended.
    fn give_back(&mut self) {
        let Some((mut connection, _open)) = self.0.take() else { return };
        // What does not end at once goes on in a task.
        finish(async move {
            if D::tidy(&mut connection).await.is_ok() {
                connection.give_back();
            }
        })
        .now_or_never();
    }

    /// Ends whatever is open. If the statement fails, closing the connection has the same effect.
    async fn clear(&mut self) {
        let Ok(connection) = self.connection() else { return };
        match D::clear(connection).await {
            Ok(()) => self.give_back(),
            Err(error) => {
                tracing::debug!(%error, "cannot roll back; closing the connection");
                self.0 = None;
            }
        }
    }

    /// A server's connection is closed. An embedded database may live in its connection, and the
    /// next writer must not start before this one has let go.
    fn abandon(&mut self) {
        if let Some((mut connection, open)) = self.0.take()
            && D::IS_EMBEDDED
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                if let Ok(Ok(())) = timeout(CLEANUP_TIMEOUT, D::clear(&mut connection)).await {
                    connection.give_back();
                }
                drop(open);
            });
        }
    }
}

impl<D: Transacting> Drop for TransactionConnection<D> {
    fn drop(&mut self) {
        self.abandon();
    }
}
