//! What differs from one database to the next, outside a handler's transaction.

use sqlx::SqlStr;
use sqlx::error::DatabaseError;

use super::driver::{Arg, Driver, Pending, Query, Reply};
use super::failure::Fault;
use super::table::Table;
use crate::store::{Scan, StoreError, Write};

/// Each size of batch is a statement of its own, which every connection keeps prepared.
pub(super) const MOST_IN_A_BATCH: usize = 8;

pub(super) trait Dialect: Driver {
    const SCHEMA: &str;
    /// Opens the transaction in which one instance at a time runs [`SCHEMA`](Self::SCHEMA).
    const BEGIN_MIGRATION: &str;
    /// The database runs in this process, and has one write lock in place of row locks.
    const IS_EMBEDDED: bool = false;
    /// [`Statements::insert`] also gives the row that is in its way.
    const INSERT_READS: bool = false;

    fn statements(table: &Table) -> Statements;

    fn fault(error: &dyn DatabaseError) -> Fault;

    /// One row's parameters for [`Statements::insert`].
    fn insert_args(write: &Write) -> Vec<Arg<'_>> {
        Arg::of(write).into()
    }

    /// Whether a statement that is prepared on this connection will be found there again.
    fn keeps_statements(_: &mut Self::Connection) -> impl Pending<bool> {
        async { Ok(true) }
    }

    /// Runs a statement in a transaction of its own, however the session is set up.
    fn run_alone(connection: &mut Self::Connection, query: Query<'_>) -> impl Pending<Reply> {
        Self::run(connection, query)
    }

    fn fault_of(error: &sqlx::Error) -> Fault {
        error.as_database_error().map_or(Fault::Unknown, Self::fault)
    }

    fn failed(table: &Table, error: sqlx::Error) -> StoreError {
        Self::fault_of(&error).error(Self::NAME, table, error)
    }

    /// Turns an error that a retry can get past into `None`.
    fn unless_conflict<T>(table: &Table, result: sqlx::Result<T>) -> Result<Option<T>, StoreError> {
        match result {
            Err(error) if Self::fault_of(&error) == Fault::Conflict => Ok(None),
            result => result.map(Some).map_err(|error| Self::failed(table, error)),
        }
    }
}

/// The statements for one table, each with its parameters.
pub(super) struct Statements {
    /// `id`. Gives a row.
    pub(super) read: SqlStr,
    /// `id`. Gives a row unless it is locked. `None` where rows have no locks.
    pub(super) read_unlocked: Option<SqlStr>,
    /// If it also reads, it gives a row with no value for the one that it has inserted.
    pub(super) insert: SqlStr,
    /// As `insert` for one provisional claim, for two, and so on. Their rows have ids. There are
    /// none for an embedded database.
    pub(super) insert_several: Vec<SqlStr>,
    /// As `read` for one id, for two, and so on, where `insert_several` does not read.
    pub(super) read_several: Vec<SqlStr>,
    /// Needs the right to insert, and changes nothing.
    pub(super) insert_nothing: SqlStr,
    /// `id, value, ttl`. Overwrites an expired row.
    pub(super) revive: SqlStr,
    /// `id, expected, value, ttl`. Overwrites a live row.
    pub(super) swap: SqlStr,
    /// `limit`. Deletes the oldest expired rows.
    pub(super) purge: SqlStr,
    /// `first, count`. Gives the id that comes `count` after the first from `first` on.
    pub(super) skip: SqlStr,
    /// `longest, first, last, limit`. Gives the live rows in that range that are not [`settled`],
    /// in order and with their ids, but with no value that is longer than `longest`.
    pub(super) unsettled: SqlStr,
    /// `value, ttl, id, expected`. The first write of a handler's transaction.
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
