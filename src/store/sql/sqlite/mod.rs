//! SQLite, where the one write lock stands in for row locks.

mod transaction;

use sqlx::Sqlite;
use sqlx::error::DatabaseError;

use super::dialect::{Dialect, Statements, settled};
use super::driver::{driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;

sql_store! {
    /// Records in a table of SQLite: embedded and durable. Transactions run one at a time.
    ///
    /// Needs the feature `sqlite`.
    SqliteStore, Sqlite
}

driver!(Sqlite);

const NOW: &str = "CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER)";

impl Dialect for Sqlite {
    const SCHEMA: &str = include_str!("../sqlite.sql");
    const BEGIN_MIGRATION: &str = "BEGIN IMMEDIATE";
    const IS_EMBEDDED: bool = true;

    fn statements(table: &Table) -> Statements {
        let left = format!("expires_at - {NOW}");
        let insert = format!(r#"INSERT INTO "{table}" (id, value, expires_at)"#);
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
            insert: statement(format!("{insert} VALUES (?1, ?2, {NOW} + ?3)")),
            insert_several: Vec::new(),
            read_several: Vec::new(),
            insert_nothing: statement(format!("{insert} SELECT '', '', 0 WHERE false")),
            revive: update("?2", "?3", &format!("id = ?1 AND expires_at <= {NOW}")),
            swap: update("?3", "?4", &format!("id = ?1 AND value = ?2 AND expires_at > {NOW}")),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE rowid IN (
                    SELECT rowid FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT ?1)"#
            )),
            skip: statement(format!(
                r#"SELECT id FROM "{table}" WHERE id >= ?1 ORDER BY id LIMIT 1 OFFSET ?2"#
            )),
            unsettled: statement(format!(
                r#"SELECT id, CASE WHEN length(value) <= ?1 THEN value END, {left} FROM "{table}"
                WHERE id BETWEEN ?2 AND ?3 AND {} IS NOT TRUE AND {left} > 0
                ORDER BY id LIMIT ?4"#,
                settled(|hex| format!("x'{hex}'"))
            )),
            mark: replace.clone(),
            complete: replace,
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
