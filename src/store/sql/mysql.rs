//! MySQL and MariaDB, on InnoDB.

use sha2::{Digest, Sha256};
use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;
use sqlx::{Database, MySql, MySqlConnection, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Dialect, Driver, Statements, driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;
use crate::RecordId;

sql_store! {
    /// Records in a table of MySQL 8 or MariaDB 10.6, or later.
    ///
    /// Needs the feature `mysql`.
    MySqlStore, MySql
}

driver!(MySql);

type Manager = <MySql as Database>::TransactionManager;

/// Unlike `UNIX_TIMESTAMP(NOW())`, this does not depend on the session's time zone.
const NOW: &str = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)";
const OUT_OF_RANGE: u16 = 1690;

/// The savepoint is gone, and stops the script, if the transaction has been rolled back.
const COMMIT: &str =
    "RELEASE SAVEPOINT tower_once; COMMIT; SET SESSION TRANSACTION READ WRITE; SET autocommit = 1";
const ROLLBACK: &str = "ROLLBACK; SET SESSION TRANSACTION READ WRITE; SET autocommit = 1";

impl Dialect for MySql {
    const SCHEMA: &str = include_str!("mysql.sql");
    // The schema is one statement, which the server serializes.
    const BEGIN_MIGRATION: &str = "BEGIN";

    fn statements(table: &Table) -> Statements {
        let read = format!("SELECT value, expires_at - {NOW} FROM `{table}` WHERE id = ?");
        // `UPDATE` has no `SKIP LOCKED`, so it joins a query that has. `LIMIT` keeps the two apart.
        // With a subquery in place of the join, MariaDB scans and locks the whole table.
        let update = |condition: &str| {
            statement(format!(
                "UPDATE (SELECT id FROM `{table}` WHERE id = ? AND {condition} \
                         LIMIT 1 FOR UPDATE SKIP LOCKED) AS unlocked \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = unlocked.id \
                 SET record.value = ?, record.expires_at = {NOW} + ?"
            ))
        };
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE SKIP LOCKED"))),
            read: statement(read),
            insert: statement(format!(
                "INSERT INTO `{table}` (id, value, expires_at) VALUES (?, ?, {NOW} + ?)"
            )),
            revive: update(&format!("expires_at <= {NOW}")),
            swap: update(&format!("value = ? AND expires_at > {NOW}")),
            complete: statement(format!(
                "UPDATE `{table}` SET value = ?, expires_at = {NOW} + ? WHERE id = ? AND value = ?"
            )),
            // Without a column from outside the index, MariaDB misses the lock and then waits.
            purge: statement(format!(
                "DELETE record FROM (SELECT id, LENGTH(value) FROM `{table}` FORCE INDEX (expiry) \
                                     WHERE expires_at <= {NOW} ORDER BY expires_at LIMIT ? \
                                     FOR UPDATE SKIP LOCKED) AS expired \
                 STRAIGHT_JOIN `{table}` AS record FORCE INDEX (PRIMARY) ON record.id = expired.id"
            )),
        }
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match number(error) {
            // Changed since the snapshot; lock timeout; deadlock; locked.
            Some(1020 | 1205 | 1213 | 3572) => Fault::Conflict,
            // No such savepoint.
            Some(1305) => Fault::TransactionGone,
            Some(1146) => Fault::MissingTable,
            // Disk full; table full; packet too large.
            Some(1021 | 1114 | 1153) => Fault::Full,
            // Access denied; no database chosen; no such column; read-only.
            Some(1044 | 1142 | 1046 | 1054 | 1290 | 1792 | 1836) => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    /// After a deadlock the server forgets the transaction, and would commit each later write by
    /// itself. With autocommit off it does not, and with the session read-only, neither can a new
    /// transaction that the handler's retry loop opens.
    ///
    /// The lock is a shared one, which a racing duplicate's `INSERT` does not wait for. sqlx drops
    /// the rows of a custom `BEGIN`, so a row that does not match is reported by an overflow. The
    /// text can be logged, so it holds the value's digest only.
    async fn begin(
        connection: &mut MySqlConnection,
        table: &Table,
        id: RecordId,
        claimed: &[u8],
    ) -> sqlx::Result<bool> {
        let digest = hex::encode(Sha256::digest(claimed));
        let begin = statement(format!(
            "SET autocommit = 0; SET SESSION TRANSACTION READ ONLY; START TRANSACTION READ WRITE; \
             SELECT ~0 + (1 - COUNT(*)) FROM `{table}` \
             WHERE id = x'{id}' AND SHA2(value, 256) = '{digest}' LOCK IN SHARE MODE; \
             SAVEPOINT tower_once"
        ));
        match Manager::begin(connection, Some(begin)).await {
            Err(sqlx::Error::Database(error)) if number(&*error) == Some(OUT_OF_RANGE) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn commit(connection: &mut MySqlConnection) -> sqlx::Result<()> {
        end(connection, COMMIT).await
    }

    async fn rollback(connection: &mut MySqlConnection) -> sqlx::Result<()> {
        end(connection, ROLLBACK).await
    }
}

async fn end(connection: &mut MySqlConnection, script: &'static str) -> sqlx::Result<()> {
    MySql::script(connection, SqlStr::from_static(script)).await?;
    // Brings sqlx's count back to zero. What this queues is sent later, and has nothing to undo.
    for _ in 0..MySql::depth(connection) {
        Manager::start_rollback(connection);
    }
    Ok(())
}

fn number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}
