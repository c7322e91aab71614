//! MySQL and MariaDB, on InnoDB.
//!
//! With `binlog_format=STATEMENT` a replica runs each write again, in a session of its own. So no
//! write here skips a row because it is locked, and every check of the session passes on a replica.

use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlDatabaseError, MySqlTransactionManager};
use sqlx::{Executor, MySql, MySqlConnection, Row as _, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Commits, Dialect, HEAD_LENGTH, Statements, expiry, settled};
use super::driver::{Arg, Halt, Query, SqlDriver, SqlReply, StoredRow, driver, statement};
use super::failure::Fault;
use super::store::sql_store;
use super::table::TableName;
use super::transaction::{CommitHalt, ENDED_BY_HAND, HeldRow, Transacting, Undone};
use crate::RecordId;
use crate::store::Write;

sql_store! {
    /// Records in a table of MySQL 8 or MariaDB 10.6, or later.
    ///
    /// Needs the feature `mysql`.
    MySqlStore, MySql
}

driver!(MySql);

/// Unlike `UNIX_TIMESTAMP(NOW())`, this does not depend on the session's time zone.
const NOW: &str = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)";
/// `sql_safe_updates` takes a join for a change of the whole table. Each server reads its own form.
const JOIN_ON_MYSQL: &str = "/*+ SET_VAR(sql_safe_updates = 0) */";
/// It also makes the statement fail at a locked row, as `NOWAIT` does on MySQL.
const NO_WAIT_ON_MARIADB: &str =
    "/*M! SET STATEMENT sql_safe_updates = 0, innodb_lock_wait_timeout = 0 FOR */";
const NO_WAIT_ON_MYSQL: &str = "/*!80001 NOWAIT */";
/// MySQL has no such variable.
const IN_TRANSACTION: &str = "/*M! AND (@@in_transaction OR NOT @@autocommit) */";
/// The nearest that MySQL has. A statement that is replayed from the binary log passes too.
const NO_AUTOCOMMIT: &str =
    "/*!80014 AND (NOT @@autocommit OR @@original_server_version <> 999999) */";
/// A plain `ROLLBACK` would obey the session's `completion_type`.
const RESET: &str = "ROLLBACK AND NO CHAIN NO RELEASE; SELECT CAST(@@autocommit AS SIGNED)";

impl Dialect for MySql {
    const SCHEMA: &str = include_str!("mysql.sql");
    // The schema is one statement, which the server serializes.
    const BEGIN_MIGRATION: &str = "BEGIN";
    const PLACEHOLDERS: [&str; 4] = ["?"; 4];

    fn literal(hex: &str) -> String {
        format!("x'{hex}'")
    }

    fn statements(table: &TableName) -> Statements {
        let left = format!("expires_at - {NOW}");
        let read = format!("SELECT value, {left} FROM `{table}` WHERE id = ?");
        let by_id = format!("FROM `{table}` FORCE INDEX (PRIMARY) WHERE id >= ?");
        // `UPDATE` has no `NOWAIT`, so it joins a query that has. `LIMIT` keeps the two apart.
        // With a subquery in place of the join, MariaDB scans and locks the whole table.
        let update = |condition: &str| {
            statement(format!(
                "{NO_WAIT_ON_MARIADB} UPDATE {JOIN_ON_MYSQL} \
                 (SELECT id FROM `{table}` WHERE id = ? AND {condition} \
                  LIMIT 1 FOR UPDATE {NO_WAIT_ON_MYSQL}) AS unlocked \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = unlocked.id \
                 SET record.value = ?, record.expires_at = {NOW} + ?"
            ))
        };
        // A handler that has turned autocommit on has committed, and is in no transaction.
        let replace = statement(format!(
            "UPDATE `{table}` SET value = ?, expires_at = {NOW} + ? \
             WHERE id = ? AND value = ? {IN_TRANSACTION} {NO_AUTOCOMMIT}"
        ));
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE SKIP LOCKED"))),
            read: statement(read),
            insert_nothing: statement(format!(
                "INSERT INTO `{table}` (id, value, expires_at) SELECT '', '', 0 FROM DUAL WHERE FALSE"
            )),
            revive: update(&format!("expires_at <= {NOW}")),
            swap: update(&format!("value = ? AND expires_at > {NOW}")),
            // Without a column from outside the index, MariaDB misses the lock and then waits.
            purge: statement(format!(
                "SELECT id, LEFT(value, 1), 0 FROM `{table}` FORCE INDEX (expiry) \
                 WHERE expires_at <= {NOW} ORDER BY expires_at LIMIT ? FOR UPDATE SKIP LOCKED"
            )),
            delete: statement(format!("DELETE FROM `{table}` WHERE id = ?")),
            skip: statement(format!("SELECT id {by_id} ORDER BY id LIMIT 1 OFFSET ?")),
            unsettled: statement(format!(
                "SELECT id, IF(LENGTH(value) <= ?, value, NULL), {left} {by_id} AND id <= ? \
                 AND {} IS NOT TRUE AND {left} > 0 ORDER BY id LIMIT ?",
                settled(Self::literal)
            )),
            mark: replace.clone(),
            complete: replace,
        }
    }

    /// The last id is repeated up to a power of two, so that few statements have to be prepared.
    fn read(table: &TableName, ids: &[RecordId]) -> Query<Self> {
        let padded = ids.iter().chain(ids.last().into_iter().cycle());
        let args = Vec::from_iter(padded.take(ids.len().next_power_of_two()).map(Arg::id));
        let list = vec!["?"; args.len()].join(", ");
        let sql = format!(
            "SELECT id, value, expires_at - {NOW} FROM `{table}` FORCE INDEX (PRIMARY) \
             WHERE id IN ({list})"
        );
        Self::bind(&statement(sql), &args)
    }

    /// A racing duplicate must not wait for the winner's transaction. MariaDB can be told so. On
    /// MySQL only a read can, so one goes first and adds nothing to the expiry.
    fn insert(table: &TableName, writes: &[Write], _: &[RecordId]) -> Query<Self> {
        let row = format!(
            "(?, ?, {NOW} + ? + 0 * (/*M! LENGTH(?) */ /*!80001 SELECT COUNT(*) \
             FROM (SELECT 1 FROM `{table}` WHERE id = ? LIMIT 1 FOR SHARE NOWAIT) AS winner */))"
        );
        let sql = format!(
            "/*M! SET STATEMENT innodb_lock_wait_timeout = 0 FOR */ \
             INSERT INTO `{table}` (id, value, expires_at) VALUES {}",
            vec![row.as_str(); writes.len()].join(", ")
        );
        let args = writes.iter().map(Arg::of).flat_map(|[id, value, ttl]| [id, value, ttl, id]);
        Self::bind(&statement(sql), &Vec::from_iter(args))
    }

    /// The first row only makes sure that there is a record, so that the second always gets to check
    /// it. An `UPDATE` could do that only with a join, which costs MariaDB a temporary table on disk.
    /// An overflow is an error in every `sql_mode`, and its message quotes the expression.
    fn completion(table: &TableName, ttl: i64, slack: u64) -> String {
        let check = format!(
            "~0 + LENGTH('tower-once: not in a transaction, or this run has no claim here') \
             * ((LEFT(value, {HEAD_LENGTH}) = ? {IN_TRANSACTION}) IS NOT TRUE) > 0"
        );
        format!(
            "INSERT INTO `{table}` (id, value, expires_at) VALUES (?, '', 0), (?, '', 1) \
             ON DUPLICATE KEY UPDATE \
             expires_at = IF(VALUES(expires_at), IF({check}, {}, 0), expires_at), \
             value = IF(VALUES(expires_at), ?, value)",
            expiry("expires_at", &format!("{NOW} + {ttl}"), slack)
        )
    }

    fn delete_listed(table: &TableName, rows: &[StoredRow]) -> Option<SqlStr> {
        let ids = Vec::from_iter(rows.iter().map(|row| Self::literal(&hex::encode(&row.id))));
        let (count, ids) = (ids.len(), ids.join(", "));
        (count > 0).then(|| {
            statement(format!(
                "{NO_WAIT_ON_MARIADB} DELETE {JOIN_ON_MYSQL} record \
                 FROM (SELECT id FROM `{table}` FORCE INDEX (PRIMARY) \
                       WHERE id IN ({ids}) AND expires_at <= {NOW} \
                       LIMIT {count} FOR UPDATE {NO_WAIT_ON_MYSQL}) AS expired \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = expired.id"
            ))
        })
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match number(error) {
            // Changed since the snapshot; lock timeout; deadlock; locked.
            Some(1020 | 1205 | 1213 | 3572) => Fault::Conflict,
            // No such savepoint.
            Some(1305) => Fault::TransactionGone,
            Some(1146) => Fault::MissingTable,
            // On the database; on the table; on a column.
            Some(1044 | 1142 | 1143) => Fault::MissingPrivilege,
            // The server; the session; the engine.
            Some(1290 | 1792 | 1836) => Fault::ReadOnly,
            // Disk full; table full; packet too large.
            Some(1021 | 1114 | 1153) => Fault::Full,
            // No database chosen; no such column.
            Some(1046 | 1054) => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    async fn reset(connection: &mut MySqlConnection) -> sqlx::Result<Commits> {
        let rows = connection.fetch_all(RESET).await?;
        Ok(match rows.first().map(|row| row.try_get(0)).transpose()? {
            Some(1_i64) => Commits::Automatically,
            _ => Commits::Explicitly,
        })
    }

    /// Autocommit is off, so it is turned on for this one statement.
    async fn run_and_commit(
        connection: &mut MySqlConnection,
        query: Query<Self>,
        is_kept: bool,
    ) -> sqlx::Result<SqlReply> {
        Self::script(connection, SqlStr::from_static("SET autocommit = 1")).await?;
        let result = Self::run(connection, query, is_kept).await;
        if let Ok(_) | Err(sqlx::Error::Database(_)) = result {
            Self::script(connection, SqlStr::from_static("SET autocommit = 0")).await?;
        }
        result
    }
}

macro_rules! then_restore {
    ($script:literal) => {
        concat!(
            $script,
            "; SET SESSION TRANSACTION READ WRITE; SET autocommit = @tower_once_autocommit"
        )
    };
}

const BEGIN: &str = "ROLLBACK AND NO CHAIN NO RELEASE; \
    SET @tower_once_autocommit = @@autocommit, autocommit = 0; \
    SET SESSION TRANSACTION READ ONLY; START TRANSACTION READ WRITE; SAVEPOINT tower_once";
const COMMIT: &str = then_restore!("RELEASE SAVEPOINT tower_once; COMMIT");
const ROLLBACK: &str = then_restore!("ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; SHOW WARNINGS");
const CLEAR: &str = then_restore!("ROLLBACK");

const NO_SAVEPOINT: u16 = 1305;
const READ_ONLY: u16 = 1792;
const INCOMPLETE_ROLLBACK: u32 = 1196;

const NOT_INNODB: &str = "the handler wrote to a table that cannot be rolled back: use InnoDB";

/// After a deadlock the server forgets the transaction, and would commit each later write by
/// itself. So autocommit is off. The session is read-only too, and only this transaction is not.
/// That permission to write outlasts a deadlock, but no `COMMIT`, `ROLLBACK`, `BEGIN` or DDL,
/// which makes it the evidence that none of those has run.
impl Transacting for MySql {
    async fn begin(connection: &mut MySqlConnection, held: &HeldRow) -> sqlx::Result<bool> {
        MySqlTransactionManager::begin(connection, Some(SqlStr::from_static(BEGIN))).await?;
        held.mark::<Self>(connection).await
    }

    async fn commit(
        connection: &mut MySqlConnection,
        held: &HeldRow,
        done: &Write,
    ) -> Result<(), CommitHalt> {
        if !held.complete::<Self>(connection, done).await? {
            return Err(CommitHalt::Unchecked(None));
        }
        Self::script(connection, SqlStr::from_static(COMMIT)).await.map_err(uncommitted)?;
        forget_depth(connection);
        Ok(())
    }

    async fn rollback(connection: &mut MySqlConnection, held: &HeldRow) -> sqlx::Result<Undone> {
        match connection.fetch_all(ROLLBACK).await {
            Ok(warnings) => {
                forget_depth(connection);
                let mut codes = warnings.iter().map(|warning| warning.try_get_unchecked(1));
                let is_incomplete = codes.any(|code| matches!(code, Ok(INCOMPLETE_ROLLBACK)));
                Ok(if is_incomplete { Undone::Partly(NOT_INNODB) } else { Undone::Whole })
            }
            Err(error) if has_number(&error, NO_SAVEPOINT) => after_the_end(connection, held).await,
            Err(error) => Err(error),
        }
    }

    async fn clear(connection: &mut MySqlConnection) -> sqlx::Result<()> {
        Self::script(connection, SqlStr::from_static(CLEAR)).await?;
        forget_depth(connection);
        Ok(())
    }
}

/// Where [`COMMIT`] stopped.
fn uncommitted(Halt { done, error }: Halt) -> CommitHalt {
    match done {
        // A connection that breaks loses the replies of statements that did run.
        _ if MySql::fault_of(&error) == Fault::Unknown => CommitHalt::AtCommit(error),
        0 => CommitHalt::Unchecked(Some(error)),
        1 => CommitHalt::AtCommit(error),
        // The commit has happened, so the server's error must not pass for a refusal of it.
        _ => CommitHalt::AtCommit(std::io::Error::other(error).into()),
    }
}

/// Nothing was committed after the end if the settings are as `begin` left them: autocommit off,
/// and permission to write still there, but gone with a `ROLLBACK`.
async fn after_the_end(connection: &mut MySqlConnection, held: &HeldRow) -> sqlx::Result<Undone> {
    let write = format!("SELECT 1 FROM `{}` WHERE FALSE FOR UPDATE", held.table);
    let check = statement(format!("SELECT ~0 + @@autocommit; {write}; ROLLBACK; {write}"));
    match MySql::script(connection, check).await {
        Err(Halt { done: 3, error }) if has_number(&error, READ_ONLY) => {
            MySql::clear(connection).await.map(|()| Undone::Earlier)
        }
        _ => Ok(Undone::Partly(ENDED_BY_HAND)),
    }
}

/// Brings sqlx's count back to zero. What this queues is sent later, and has nothing to undo.
fn forget_depth(connection: &mut MySqlConnection) {
    for _ in 0..MySql::depth(connection) {
        MySqlTransactionManager::start_rollback(connection);
    }
}

fn number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

fn has_number(error: &sqlx::Error, wanted: u16) -> bool {
    error.as_database_error().and_then(number) == Some(wanted)
}
