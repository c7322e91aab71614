//! SQLite, where the one write lock stands in for row locks.

use sqlx::error::DatabaseError;
use sqlx::{Database, SqlStr, Sqlite, SqliteConnection};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Arg, Dialect, Driver, Statements, driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;
use crate::RecordId;

sql_store! {
    /// Records in a table of SQLite: embedded and durable. Transactions run one at a time.
    ///
    /// Needs the feature `sqlite`.
    SqliteStore, Sqlite
}

driver!(Sqlite);

type Manager = <Sqlite as Database>::TransactionManager;

const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";
/// A deferred transaction that reads and then writes fails without waiting for the lock.
const BEGIN: &str = "BEGIN IMMEDIATE; SAVEPOINT tower_once";
/// Fails if the transaction has been rolled back.
const RELEASE: &str = "RELEASE tower_once";

impl Dialect for Sqlite {
    const SCHEMA: &str = include_str!("sqlite.sql");
    const BEGIN_MIGRATION: &str = "BEGIN IMMEDIATE";
    const IS_EMBEDDED: bool = true;

    fn statements(table: &Table) -> Statements {
        let update = |value: &str, ttl: &str, condition: &str| {
            statement(format!(
                r#"UPDATE "{table}" SET value = {value}, expires_at = {NOW} + {ttl}
                WHERE {condition}"#
            ))
        };
        Statements {
            read: read(table),
            read_unlocked: None,
            insert: statement(format!(
                r#"INSERT INTO "{table}" (id, value, expires_at) VALUES (?1, ?2, {NOW} + ?3)"#
            )),
            revive: update("?2", "?3", &format!("id = ?1 AND expires_at <= {NOW}")),
            swap: update("?3", "?4", &format!("id = ?1 AND value = ?2 AND expires_at > {NOW}")),
            complete: update("?1", "?2", "id = ?3 AND value = ?4"),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE rowid IN (
                    SELECT rowid FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT ?1)"#
            )),
        }
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        const VETOED_COMMIT: i32 = 531;
        let code = error.code().and_then(|code| code.parse().ok()).unwrap_or(0);
        // The low byte is the primary code. Code 1 is told apart only by its message.
        match code & 0xff {
            _ if code == VETOED_COMMIT => Fault::TransactionGone,
            1 if error.message().starts_with("no such savepoint") => Fault::TransactionGone,
            1 if error.message().starts_with("no such table") => Fault::MissingTable,
            // Busy; locked.
            5 | 6 => Fault::Conflict,
            // Full; too big.
            13 | 18 => Fault::Full,
            // A bad statement; read-only; a broken constraint.
            1 | 8 | 19 => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    /// Some errors roll the transaction back, after which each write would commit by itself. So
    /// a hook vetoes every commit but ours.
    async fn begin(
        connection: &mut SqliteConnection,
        table: &Table,
        id: RecordId,
        claimed: &[u8],
    ) -> sqlx::Result<bool> {
        Manager::begin(connection, Some(SqlStr::from_static(BEGIN))).await?;
        connection.lock_handle().await?.set_commit_hook(|| false);
        let row = Self::fetch(connection, &read(table), &[Arg::id(&id)]).await?;
        Ok(row.and_then(|row| row.value).is_some_and(|value| value == claimed))
    }

    async fn commit(connection: &mut SqliteConnection) -> sqlx::Result<()> {
        Self::script(connection, SqlStr::from_static(RELEASE)).await?;
        connection.lock_handle().await?.remove_commit_hook();
        Manager::commit(connection).await
    }

    async fn rollback(connection: &mut SqliteConnection) -> sqlx::Result<()> {
        // Taking the handle waits for the calls that are queued, a dropped `begin` among them.
        connection.lock_handle().await?.remove_commit_hook();
        for _ in 0..Self::depth(connection) {
            Manager::rollback(connection).await?;
        }
        Ok(())
    }
}

fn read(table: &Table) -> SqlStr {
    statement(format!(r#"SELECT value, expires_at - {NOW} FROM "{table}" WHERE id = ?1"#))
}
