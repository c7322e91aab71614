//! What differs from one database to the next, outside a handler's transaction.

use sqlx::SqlStr;
use sqlx::error::DatabaseError;

use super::driver::{Pending, Query, SqlDriver, SqlReply, StoredRow};
use super::failure::Fault;
use super::table::TableName;
use crate::RecordId;
use crate::store::{Scan, StoreError, Write};

pub(super) trait Dialect: SqlDriver {
    const SCHEMA: &str;
    /// Opens the transaction in which one instance at a time runs [`SCHEMA`](Self::SCHEMA).
    const BEGIN_MIGRATION: &str;
    /// The database runs in this process, and has one write lock in place of row locks.
    const IS_EMBEDDED: bool = false;
    /// [`insert`](Self::insert) also reads, so that no read has to come first.
    const INSERT_READS: bool = false;
    /// How a statement names its first four parameters.
    const PLACEHOLDERS: [&str; 4];

    /// Spells bytes in SQL, from their hexadecimal digits.
    fn literal(hex: &str) -> String;

    fn statements(table: &TableName) -> Statements;

    /// Gives the rows of `ids`, with their ids.
    fn read(table: &TableName, ids: &[RecordId]) -> Query<Self>;

    /// Adds a row for each of `writes`, or fails if one is there.
    ///
    /// If it [reads](Self::INSERT_READS), it gives the rows that are there instead, and those of
    /// `reads`. It then also gives a row with no value for each that it has added.
    fn insert(table: &TableName, writes: &[Write], reads: &[RecordId]) -> Query<Self>;

    /// The statement of a completion, with its write's milliseconds.
    fn completion(table: &TableName, ttl: i64, slack: u64) -> String;

    fn fault(error: &dyn DatabaseError) -> Fault;

    /// Whether a statement that is prepared on this connection will be found there again.
    fn keeps_statements(_: &mut Self::Connection) -> impl Pending<bool> {
        async { Ok(true) }
    }

    /// Rolls back whatever the connection's last borrower left open. Otherwise the store's writes
    /// would join that transaction and never be committed.
    fn reset(connection: &mut Self::Connection) -> impl Pending<Commits>;

    /// Runs and commits a statement for [`Commits::Explicitly`].
    fn run_and_commit(
        connection: &mut Self::Connection,
        query: Query<Self>,
        is_kept: bool,
    ) -> impl Pending<SqlReply> {
        Self::run(connection, query, is_kept)
    }

    /// The statement that deletes the rows which [`Statements::purge`] has listed, if it lists any.
    fn delete_listed(_: &TableName, _: &[StoredRow]) -> Option<SqlStr> {
        None
    }

    fn fault_of(error: &sqlx::Error) -> Fault {
        error.as_database_error().map_or(Fault::Unknown, Self::fault)
    }

    fn failed(table: &TableName, error: sqlx::Error) -> StoreError {
        Self::fault_of(&error).error(Self::NAME, table, error)
    }

    /// Turns an error that a retry can get past into `None`.
    fn unless_conflict<T>(
        table: &TableName,
        result: sqlx::Result<T>,
    ) -> Result<Option<T>, StoreError> {
        match result {
            Err(error) if Self::fault_of(&error) == Fault::Conflict => Ok(None),
            result => result.map(Some).map_err(|error| Self::failed(table, error)),
        }
    }
}

/// How the store's short statements are committed on a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Commits {
    Automatically,
    /// The session's settings do not suit a statement that stands alone.
    Explicitly,
}

/// The statements for one table, each with its parameters.
pub(super) struct Statements {
    /// `id`. Gives a row.
    pub(super) read: SqlStr,
    /// `id`. Gives a row unless it is locked. `None` where rows have no locks.
    pub(super) read_unlocked: Option<SqlStr>,
    /// Needs the privilege to insert, and changes nothing.
    pub(super) insert_nothing: SqlStr,
    /// `id, value, ttl`. Overwrites an expired row.
    pub(super) revive: SqlStr,
    /// `id, expected, value, ttl`. Overwrites a live row.
    pub(super) swap: SqlStr,
    /// `limit`. Deletes the oldest expired rows, or lists them for [`Dialect::delete_listed`].
    pub(super) purge: SqlStr,
    /// `id`. Used only to check the privilege to delete.
    pub(super) delete: SqlStr,
    /// `first, count`. Gives the id that comes `count` after the first from `first` on.
    pub(super) skip: SqlStr,
    /// `longest, first, last, limit`. Gives the live rows in that range that are not [`settled`],
    /// in order and with their ids, but with no value that is longer than `longest`.
    pub(super) unsettled: SqlStr,
    /// `value, ttl, id, expected`. The first write of a handler's transaction. It has failed if it
    /// changes no row, or gives one with an empty id.
    pub(super) mark: SqlStr,
    /// As `mark`, for its last write.
    pub(super) complete: SqlStr,
}

/// The condition on `value` that a scan leaves out. `literal` spells bytes from their hex digits.
pub(super) fn settled(literal: fn(&str) -> String) -> String {
    let byte = |byte: u8| literal(&hex::encode([byte]));
    let (version, states) = (byte(Scan::VERSION), Scan::SETTLED.map(byte).join(", "));
    let state_at = Scan::STATE_AT + 1;
    format!("(substr(value, 1, 1) = {version} AND substr(value, {state_at}, 1) IN ({states}))")
}

/// The expiry that a completion gives to a row: `wanted`, or else the one that it `has` if that is
/// within the write's slack. That is the usual case, and it spares the database's indexes.
#[cfg(any(feature = "mysql", feature = "postgres"))]
pub(super) fn expiry(has: &str, wanted: &str, slack: u64) -> String {
    format!("CASE WHEN {has} - ({wanted}) BETWEEN 0 AND {slack} THEN {has} ELSE {wanted} END")
}

/// A value's version, owner and state, which together identify one run's pending claim.
pub(super) const HEAD_LENGTH: usize = Scan::STATE_AT + 1;
