//! SQLite, where the one write lock stands in for row locks.

use sqlx::error::DatabaseError;
use sqlx::sqlite::SqliteTransactionManager;
use sqlx::{Executor, SqlStr, Sqlite, SqliteConnection};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Commits, Dialect, HEAD_LENGTH, Statements, settled};
use super::driver::{Arg, Query, SqlDriver, driver, statement};
use super::failure::Fault;
use super::store::sql_store;
use super::table::TableName;
use super::transaction::{CommitHalt, HeldRow, Transacting, Undone};
use crate::RecordId;
use crate::store::Write;

sql_store! {
    /// Records in a table of SQLite: embedded and durable. Transactions run one at a time.
    ///
    /// Needs the feature `sqlite`.
    SqliteStore, Sqlite
}

driver!(Sqlite);

const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";

impl Dialect for Sqlite {
    const SCHEMA: &str = include_str!("sqlite.sql");
    const BEGIN_MIGRATION: &str = "BEGIN IMMEDIATE";
    const IS_EMBEDDED: bool = true;
    const PLACEHOLDERS: [&str; 4] = ["?1", "?2", "?3", "?4"];

    fn literal(hex: &str) -> String {
        format!("x'{hex}'")
    }

    fn statements(table: &TableName) -> Statements {
        let left = format!("expires_at - {NOW}");
        let update = |value: &str, ttl: &str, condition: &str| {
            statement(format!(
                r#"UPDATE "{table}" SET value = {value}, expires_at = {NOW} + {ttl}
                WHERE {condition}"#
            ))
        };
        let replace = update("?1", "?2", "id = ?3 AND value = ?4");
        Statements {
            read: statement(format!(r#"SELECT value, {left} FROM "{table}" WHERE id = ?1"#)),
            read_unlocked: None,
            insert_nothing: statement(format!(
                r#"INSERT INTO "{table}" (id, value, expires_at) SELECT '', '', 0 WHERE false"#
            )),
            revive: update("?2", "?3", &format!("id = ?1 AND expires_at <= {NOW}")),
            swap: update("?3", "?4", &format!("id = ?1 AND value = ?2 AND expires_at > {NOW}")),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE rowid IN (
                    SELECT rowid FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT ?1)"#
            )),
            delete: statement(format!(r#"DELETE FROM "{table}" WHERE id = ?1"#)),
            skip: statement(format!(
                r#"SELECT id FROM "{table}" WHERE id >= ?1 ORDER BY id LIMIT 1 OFFSET ?2"#
            )),
            unsettled: statement(format!(
                r#"SELECT id, CASE WHEN length(value) <= ?1 THEN value END, {left} FROM "{table}"
                WHERE id BETWEEN ?2 AND ?3 AND {} IS NOT TRUE AND {left} > 0
                ORDER BY id LIMIT ?4"#,
                settled(Self::literal)
            )),
            mark: replace.clone(),
            complete: replace,
        }
    }

    fn read(table: &TableName, ids: &[RecordId]) -> Query<Self> {
        let list = vec!["?"; ids.len()].join(", ");
        let sql =
            format!(r#"SELECT id, value, expires_at - {NOW} FROM "{table}" WHERE id IN ({list})"#);
        Self::bind(&statement(sql), &Vec::from_iter(ids.iter().map(Arg::id)))
    }

    fn insert(table: &TableName, writes: &[Write], _: &[RecordId]) -> Query<Self> {
        let rows = vec![format!("(?, ?, {NOW} + ?)"); writes.len()].join(", ");
        let sql = format!(r#"INSERT INTO "{table}" (id, value, expires_at) VALUES {rows}"#);
        Self::bind(&statement(sql), &Vec::from_iter(writes.iter().flat_map(Arg::of)))
    }

    /// Without the claim, the subquery gives a null, which the table does not accept.
    fn completion(table: &TableName, ttl: i64, _slack: u64) -> String {
        format!(
            r#"REPLACE INTO "{table}" (id, value, expires_at) VALUES (?1, (SELECT ?4 FROM "{table}"
            WHERE id = ?2 AND substr(value, 1, {HEAD_LENGTH}) = ?3), {NOW} + {ttl})"#
        )
    }

    async fn reset(connection: &mut SqliteConnection) -> sqlx::Result<Commits> {
        match connection.execute("ROLLBACK").await {
            // It fails if nothing is open.
            Ok(_) | Err(sqlx::Error::Database(_)) => Ok(Commits::Automatically),
            Err(error) => Err(error),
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
            8 => Fault::ReadOnly,
            // A bad statement; a broken constraint.
            1 | 19 => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }
}

/// A deferred transaction that reads and then writes fails without waiting for the lock.
const BEGIN: &str = "BEGIN IMMEDIATE; SAVEPOINT tower_once";
/// Fails if the transaction has ended.
const RELEASE: SqlStr = SqlStr::from_static("RELEASE tower_once");

/// Some errors roll the transaction back, after which each write would commit by itself. So a hook
/// vetoes every commit but the layer's, and only a handler that replaces it can publish the marker.
impl Transacting for Sqlite {
    async fn begin(connection: &mut SqliteConnection, held: &HeldRow) -> sqlx::Result<bool> {
        SqliteTransactionManager::begin(connection, Some(SqlStr::from_static(BEGIN))).await?;
        connection.lock_handle().await?.set_commit_hook(|| false);
        if !is_in_memory(connection).await? {
            return held.mark::<Self>(connection).await;
        }
        let read = format!(r#"SELECT 1 FROM "{}" WHERE id = ?1 AND value = ?2"#, held.table);
        let read = sqlx::query(sqlx::AssertSqlSafe(read)).bind(&held.marker.id.as_bytes()[..]);
        Ok(!read.bind(&held.claimed[..]).fetch_all(connection).await?.is_empty())
    }

    async fn commit(
        connection: &mut SqliteConnection,
        held: &HeldRow,
        done: &Write,
    ) -> Result<(), CommitHalt> {
        Self::script(connection, RELEASE).await.map_err(sqlx::Error::from)?;
        let completed = async {
            // A database in memory has no marker.
            if !held.complete::<Self>(connection, done).await?
                && !held.replace::<Self>(connection, &held.complete, &held.claimed, done).await?
            {
                return Err(sqlx::Error::RowNotFound);
            }
            connection.lock_handle().await?.remove_commit_hook();
            Ok(())
        };
        completed.await.map_err(CommitHalt::BeforeCommit)?;
        SqliteTransactionManager::commit(connection).await.map_err(CommitHalt::AtCommit)
    }

    async fn rollback(connection: &mut SqliteConnection, _: &HeldRow) -> sqlx::Result<Undone> {
        let is_whole = Self::script(connection, RELEASE).await.is_ok();
        Self::clear(connection).await?;
        Ok(if is_whole { Undone::Whole } else { Undone::Earlier })
    }

    async fn clear(connection: &mut SqliteConnection) -> sqlx::Result<()> {
        // Taking the handle waits for the calls that are queued, a dropped `begin` among them.
        connection.lock_handle().await?.remove_commit_hook();
        // Fails if nothing is open. Either way, sqlx's own rollback then sets its count right.
        let _ = connection.execute("ROLLBACK").await;
        Self::unwind(connection).await
    }

    fn is_deferred_refusal(error: &dyn DatabaseError) -> bool {
        error.is_foreign_key_violation()
    }
}

/// Such a database needs no marker, since a crash loses all of it. Its connections also share
/// locks on whole tables, so a marker would hold up every read.
async fn is_in_memory(connection: &mut SqliteConnection) -> sqlx::Result<bool> {
    let file = "SELECT file = '' FROM pragma_database_list WHERE name = 'main'";
    sqlx::query_scalar(file).fetch_one(connection).await
}
