//! What differs from one database to the next in a handler's transaction.
//!
//! Each writes the marker and sets a savepoint before the handler's first query. The savepoint lasts
//! exactly as long as the transaction, so it tells a rollback whether this is still the layer's own.

use bytes::Bytes;
use sqlx::SqlStr;
use sqlx::error::DatabaseError;

use super::dialect::Dialect;
use super::driver::{Arg, Driver, Pending, Query};
use super::table::Table;
use crate::store::Write;

pub(super) trait Transacting: Dialect {
    /// Opens a transaction and writes the marker. False if the row does not hold the claim.
    ///
    /// However this ends, the connection needs a `commit`, a `rollback` or a `clear`.
    fn begin(connection: &mut Self::Connection, held: &Held) -> impl Pending<bool>;

    /// Writes `done` and commits the transaction that `begin` opened and no other. Unless it
    /// fails, it undoes the settings of `begin`.
    fn commit(
        connection: &mut Self::Connection,
        held: &Held,
        done: &Write,
    ) -> impl Pending<(), Uncommitted>;

    /// As `clear`, but finds out what had become of the transaction that `begin` opened.
    fn rollback(connection: &mut Self::Connection, held: &Held) -> impl Pending<Undone>;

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
pub(super) struct Held {
    pub(super) table: Table,
    pub(super) claimed: Bytes,
    pub(super) marker: Write,
    /// These two are the table's [`Statements`](super::dialect::Statements).
    pub(super) mark: SqlStr,
    pub(super) complete: SqlStr,
    pub(super) keeps_statements: bool,
}

impl Held {
    /// Writes the marker. False if the row does not hold the claim.
    pub(super) async fn mark<D: Driver>(
        &self,
        connection: &mut D::Connection,
    ) -> sqlx::Result<bool> {
        self.replace::<D>(connection, &self.mark, &self.claimed, &self.marker).await
    }

    /// Writes `done`. False if the row does not hold the marker.
    pub(super) async fn complete<D: Driver>(
        &self,
        connection: &mut D::Connection,
        done: &Write,
    ) -> sqlx::Result<bool> {
        self.replace::<D>(connection, &self.complete, &self.marker.value, done).await
    }

    pub(super) async fn replace<D: Driver>(
        &self,
        connection: &mut D::Connection,
        sql: &SqlStr,
        expected: &[u8],
        write: &Write,
    ) -> sqlx::Result<bool> {
        let [id, value, ttl] = Arg::of(write);
        let args = [value, ttl, id, Arg::Bytes(expected)];
        let query = Query { sql, args: &args, is_kept: self.keeps_statements };
        Ok(D::run(connection, query).await?.changed > 0)
    }
}

/// Where a commit stopped.
pub(super) enum Uncommitted {
    /// Before the transaction was known to be the layer's own. There is no error if a check
    /// merely failed.
    Unchecked(Option<sqlx::Error>),
    /// In the layer's own transaction, before the `COMMIT`.
    #[cfg_attr(not(feature = "sqlite"), expect(dead_code))]
    BeforeCommit(sqlx::Error),
    /// At the `COMMIT`, which the error may or may not rule out.
    AtCommit(sqlx::Error),
}

impl From<sqlx::Error> for Uncommitted {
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

pub(super) const ENDED_BY_HAND: &str = "the transaction ended behind the layer's back, so some of \
    the handler's writes may be committed: look for COMMIT, ROLLBACK or BEGIN, or on MySQL for DDL \
    or LOCK TABLES, in the handler and in the procedures that it calls";
