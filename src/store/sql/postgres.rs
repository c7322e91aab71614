//! PostgreSQL. Every setting and lock here ends with its transaction, as a pooler needs.

use sha2::{Digest, Sha256};
use sqlx::error::DatabaseError;
use sqlx::{Database, PgConnection, Postgres};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Arg, Dialect, Driver, Insert, Row, Statements, driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;
use crate::RecordId;
use crate::store::Write;

sql_store! {
    /// Records in a table of PostgreSQL.
    ///
    /// Needs the feature `postgres`.
    PostgresStore, Postgres
}

driver!(Postgres);

type Manager = <Postgres as Database>::TransactionManager;

/// `now()` would stay at the start of the transaction.
const NOW: &str = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint";
const DIVISION_BY_ZERO: &str = "22012";

impl Dialect for Postgres {
    const SCHEMA: &str = include_str!("postgres.sql");
    // Racing `CREATE TABLE IF NOT EXISTS` statements fail. The key is "tow_once" in ASCII.
    const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
        SELECT pg_advisory_xact_lock(x'746f775f6f6e6365'::bigint)";

    fn statements(table: &Table) -> Statements {
        let read = format!(r#"SELECT value, expires_at - {NOW} FROM "{table}" WHERE id = $1"#);
        let update = |condition: &str, value: &str, ttl: &str| {
            statement(format!(
                r#"UPDATE "{table}" SET value = {value}, expires_at = {NOW} + {ttl} WHERE id = (
                    SELECT id FROM "{table}" WHERE id = $1 AND {condition} FOR UPDATE SKIP LOCKED)"#
            ))
        };
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE SKIP LOCKED"))),
            // Reads and inserts in one round trip. `$4` says that the commit need not be synced.
            insert: statement(format!(
                r#"WITH present AS ({read}), inserted AS (
                    INSERT INTO "{table}" (id, value, expires_at)
                    SELECT $1, $2, {NOW} + $3 WHERE NOT EXISTS (SELECT FROM present)
                    ON CONFLICT DO NOTHING
                    RETURNING CASE $4 WHEN 1 THEN set_config('synchronous_commit', 'off', true) END)
                SELECT * FROM present UNION ALL SELECT NULL, 0 FROM inserted"#
            )),
            read: statement(read),
            revive: update(&format!("expires_at <= {NOW}"), "$2", "$3"),
            swap: update(&format!("value = $2 AND expires_at > {NOW}"), "$3", "$4"),
            // Fails in an aborted transaction, whose `COMMIT` would roll back without an error.
            complete: statement(format!(
                r#"UPDATE "{table}" SET value = $1, expires_at = {NOW} + $2
                WHERE id = $3 AND value = $4 AND current_setting('tower_once.open', true) = 'on'"#
            )),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE id = ANY (ARRAY(
                    SELECT id FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))"#
            )),
        }
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match error.code().unwrap_or_default().as_bytes() {
            // Serialization failure; deadlock; lock timeout.
            b"40001" | b"40P01" | b"55P03" => Fault::Conflict,
            b"25P02" => Fault::TransactionGone,
            b"42P01" => Fault::MissingTable,
            b"53100" => Fault::Full,
            // Read-only; a broken constraint; no right, or no such column.
            b"25006" | [b'2', b'3', ..] | [b'4', b'2', ..] => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    async fn insert(
        connection: &mut PgConnection,
        sql: &Statements,
        write: &Write,
    ) -> sqlx::Result<Insert> {
        let [id, value, ttl] = Arg::of(write);
        let args = [id, value, ttl, Arg::Int(write.is_provisional.into())];
        Ok(match Self::fetch(connection, &sql.insert, &args).await? {
            Some(Row { value: None, .. }) => Insert::Applied,
            Some(row) => Insert::Present(row),
            // The winner's row is newer than this statement's snapshot.
            None => Insert::Raced,
        })
    }

    /// The row is locked but not yet changed, so a racing duplicate's insert does not wait. sqlx
    /// drops the rows of a custom `BEGIN`, so a row that does not match is reported by a division
    /// by zero. The text can be logged, so it holds the value's digest only.
    async fn begin(
        connection: &mut PgConnection,
        table: &Table,
        id: RecordId,
        claimed: &[u8],
    ) -> sqlx::Result<bool> {
        let digest = hex::encode(Sha256::digest(claimed));
        let begin = statement(format!(
            r#"BEGIN; SET LOCAL tower_once.open = 'on';
            SELECT 1 / count(*) FROM (
                SELECT FROM "{table}"
                WHERE id = E'\\x{id}' AND sha256(value) = E'\\x{digest}' FOR UPDATE) AS claim"#
        ));
        match Manager::begin(connection, Some(begin)).await {
            Err(sqlx::Error::Database(error))
                if error.code().as_deref() == Some(DIVISION_BY_ZERO) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    async fn commit(connection: &mut PgConnection) -> sqlx::Result<()> {
        Manager::commit(connection).await
    }

    async fn rollback(connection: &mut PgConnection) -> sqlx::Result<()> {
        for _ in 0..Self::depth(connection) {
            Manager::rollback(connection).await?;
        }
        Ok(())
    }
}
