//! MySQL and MariaDB, on InnoDB.

mod syntax;
mod transaction;

use sqlx::error::DatabaseError;
use sqlx::{MySql, MySqlConnection, SqlStr};

use self::syntax::{NOW, OUT_OF_RANGE, has_number, literal, number};
use super::dialect::{Dialect, MOST_IN_A_BATCH, Statements, settled};
use super::driver::{Arg, Driver, Query, Reply, driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;
use crate::store::Write;

sql_store! {
    /// Records in a table of MySQL 8 or MariaDB 10.6, or later.
    ///
    /// Needs the feature `mysql`.
    MySqlStore, MySql
}

driver!(MySql);

/// True, or an overflow where the statement would not commit by itself. Every statement outside a
/// transaction has it, so the check costs no round trip and holds for each connection.
const COMMITS: &str = "~0 + (1 - @@autocommit) > 0";
/// `sql_safe_updates` takes a join for a change of the whole table. Each server reads its own form.
const UNSAFE_ON_MARIADB: &str = "/*M! SET STATEMENT sql_safe_updates = 0 FOR */";
const UNSAFE_ON_MYSQL: &str = "/*+ SET_VAR(sql_safe_updates = 0) */";

impl Dialect for MySql {
    const SCHEMA: &str = include_str!("../mysql.sql");
    // The schema is one statement, which the server serializes.
    const BEGIN_MIGRATION: &str = "BEGIN";

    fn statements(table: &Table) -> Statements {
        let left = format!("expires_at - {NOW}");
        let read = format!("SELECT value, {left} FROM `{table}` WHERE {COMMITS} AND id = ?");
        let by_id = format!("FROM `{table}` FORCE INDEX (PRIMARY) WHERE {COMMITS} AND id >= ?");
        let insert = format!("INSERT INTO `{table}` (id, value, expires_at)");
        // `UPDATE` has no `SKIP LOCKED`, so it joins a query that has. `LIMIT` keeps the two apart.
        // With a subquery in place of the join, MariaDB scans and locks the whole table.
        let update = |condition: &str| {
            statement(format!(
                "{UNSAFE_ON_MARIADB} UPDATE {UNSAFE_ON_MYSQL} \
                 (SELECT id FROM `{table}` WHERE {COMMITS} AND id = ? AND {condition} \
                  LIMIT 1 FOR UPDATE SKIP LOCKED) AS unlocked \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = unlocked.id \
                 SET record.value = ?, record.expires_at = {NOW} + ?"
            ))
        };
        // A racing duplicate must not wait for the winner's transaction. MariaDB can be told so.
        // On MySQL only a read can, so one goes first and adds nothing to the expiry.
        let row = format!(
            "(?, ?, IF({COMMITS}, {NOW} + ?, 0) + 0 * (/*M! LENGTH(?) */ /*!80001 SELECT COUNT(*) \
             FROM (SELECT 1 FROM `{table}` WHERE id = ? LIMIT 1 FOR SHARE NOWAIT) AS winner */))"
        );
        let insert_rows = |count: usize| {
            let rows = vec![row.as_str(); count].join(", ");
            statement(format!(
                "/*M! SET STATEMENT innodb_lock_wait_timeout = 0 FOR */ {insert} VALUES {rows}"
            ))
        };
        let read_rows = |count: usize| {
            let ids = vec!["?"; count].join(", ");
            statement(format!(
                "SELECT id, value, {left} FROM `{table}` WHERE {COMMITS} AND id IN ({ids})"
            ))
        };
        // A handler that has turned autocommit on has committed.
        let replace = statement(format!(
            "UPDATE `{table}` SET value = ?, expires_at = {NOW} + ? \
             WHERE id = ? AND value = ? AND @@autocommit = 0"
        ));
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE SKIP LOCKED"))),
            read: statement(read),
            insert: insert_rows(1),
            insert_several: (1..=MOST_IN_A_BATCH).map(insert_rows).collect(),
            read_several: (1..=MOST_IN_A_BATCH).map(read_rows).collect(),
            insert_nothing: statement(format!(
                "{insert} SELECT '', '', 0 FROM DUAL WHERE NOT ({COMMITS})"
            )),
            revive: update(&format!("expires_at <= {NOW}")),
            swap: update(&format!("value = ? AND expires_at > {NOW}")),
            // Without a column from outside the index, MariaDB misses the lock and then waits.
            purge: statement(format!(
                "{UNSAFE_ON_MARIADB} DELETE {UNSAFE_ON_MYSQL} record \
                 FROM (SELECT id, LENGTH(value) FROM `{table}` FORCE INDEX (expiry) \
                       WHERE {COMMITS} AND expires_at <= {NOW} ORDER BY expires_at LIMIT ? \
                       FOR UPDATE SKIP LOCKED) AS expired \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = expired.id"
            )),
            skip: statement(format!("SELECT id {by_id} ORDER BY id LIMIT 1 OFFSET ?")),
            unsettled: statement(format!(
                "SELECT id, IF(LENGTH(value) <= ?, value, NULL), {left} {by_id} AND id <= ? \
                 AND {} IS NOT TRUE AND {left} > 0 ORDER BY id LIMIT ?",
                settled(literal)
            )),
            mark: replace.clone(),
            complete: replace,
        }
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match number(error) {
            // Changed since the snapshot; lock timeout; deadlock; locked.
            Some(1020 | 1205 | 1213 | 3572) => Fault::Conflict,
            // No such savepoint.
            Some(1305) => Fault::TransactionGone,
            Some(1146) => Fault::MissingTable,
            // On the database; on the table; on a column.
            Some(1044 | 1142 | 1143) => Fault::MissingRight,
            // The server; the session; the engine.
            Some(1290 | 1792 | 1836) => Fault::ReadOnly,
            // Disk full; table full; packet too large.
            Some(1021 | 1114 | 1153) => Fault::Full,
            // No database chosen; no such column.
            Some(1046 | 1054) => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    fn insert_args(write: &Write) -> Vec<Arg<'_>> {
        let [id, value, ttl] = Arg::of(write);
        vec![id, value, ttl, id]
    }

    /// Where autocommit is off, it is turned on for this one statement.
    async fn run_alone(connection: &mut MySqlConnection, query: Query<'_>) -> sqlx::Result<Reply> {
        match Self::run(connection, query).await {
            Err(error) if has_number(&error, OUT_OF_RANGE) => {}
            result => return result,
        }
        Self::script(connection, SqlStr::from_static("SET autocommit = 1")).await?;
        let result = Self::run(connection, query).await;
        if let Ok(_) | Err(sqlx::Error::Database(_)) = result {
            Self::script(connection, SqlStr::from_static("SET autocommit = 0")).await?;
        }
        result
    }
}
