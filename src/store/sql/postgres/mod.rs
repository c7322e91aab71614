//! PostgreSQL. Every setting and lock here ends with its transaction, as a pooler needs.

mod pooler;
mod syntax;
mod transaction;

use sqlx::error::DatabaseError;
use sqlx::{PgConnection, Postgres};

use self::syntax::{NOW, literal};
use super::dialect::{Dialect, MOST_IN_A_BATCH, Statements, settled};
use super::driver::{Arg, Driver, Query, Reply, driver, statement};
use super::failure::Fault;
use super::public::sql_store;
use super::table::Table;
use crate::store::Write;

sql_store! {
    /// Records in a table of PostgreSQL.
    ///
    /// Needs the feature `postgres`.
    PostgresStore, Postgres
}

driver!(Postgres);

/// A racing duplicate must not wait for the winner's transaction.
const NEVER_QUEUE: &str = "set_config('lock_timeout', '100ms', true) IS NOT NULL";
/// For a provisional claim.
const NO_SYNC: &str = "set_config('synchronous_commit', 'off', true)";

impl Dialect for Postgres {
    const SCHEMA: &str = include_str!("../postgres.sql");
    // Racing `CREATE TABLE IF NOT EXISTS` statements fail. The key is "tow_once" in ASCII.
    const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
        SELECT pg_advisory_xact_lock(x'746f775f6f6e6365'::bigint)";
    const INSERT_READS: bool = true;

    fn statements(table: &Table) -> Statements {
        let left = format!("expires_at - {NOW}");
        let read = format!(r#"SELECT value, {left} FROM "{table}" WHERE id = $1"#);
        let insert = format!(r#"INSERT INTO "{table}" (id, value, expires_at)"#);
        let update = |condition: &str, value: &str, ttl: &str| {
            statement(format!(
                r#"UPDATE "{table}" SET value = {value}, expires_at = {NOW} + {ttl} WHERE id = (
                    SELECT id FROM "{table}" WHERE id = $1 AND {condition} FOR UPDATE SKIP LOCKED)"#
            ))
        };
        let insert_rows = |count: usize| {
            let row = |at| format!("(${}, ${}, ${}, ${})", at + 1, at + 2, at + 3, at + 4);
            let rows = Vec::from_iter((0..count * 4).step_by(4).map(row)).join(", ");
            // As a subquery with `OFFSET`, each row is found by its key, whatever the statistics.
            statement(format!(
                r#"WITH claim AS (
                    SELECT id, value, ttl, held, millis_left
                    FROM (VALUES {rows}) AS claim (id, value, ttl, is_provisional)
                    LEFT JOIN LATERAL (SELECT value, {left} FROM "{table}" WHERE id = claim.id
                        OFFSET 0) AS present (held, millis_left) ON true
                ), inserted AS (
                    {insert} SELECT id, value, {NOW} + ttl FROM claim
                    WHERE held IS NULL AND {NEVER_QUEUE} ON CONFLICT DO NOTHING
                    RETURNING id, {NO_SYNC})
                SELECT id, held, millis_left FROM claim WHERE held IS NOT NULL
                UNION ALL SELECT id, NULL, 0 FROM inserted"#
            ))
        };
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE SKIP LOCKED"))),
            insert: statement(format!(
                "WITH present AS ({read}), inserted AS (
                    {insert} SELECT $1, $2, {NOW} + $3 WHERE NOT EXISTS (SELECT FROM present)
                        AND {NEVER_QUEUE} ON CONFLICT DO NOTHING
                    RETURNING CASE $4 WHEN 1 THEN {NO_SYNC} END)
                SELECT * FROM present UNION ALL SELECT NULL, 0 FROM inserted"
            )),
            insert_several: (1..=MOST_IN_A_BATCH).map(insert_rows).collect(),
            read_several: Vec::new(),
            insert_nothing: statement(format!("{insert} SELECT NULL, NULL, 0 WHERE false")),
            read: statement(read),
            revive: update(&format!("expires_at <= {NOW}"), "$2", "$3"),
            swap: update(&format!("value = $2 AND expires_at > {NOW}"), "$3", "$4"),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE id = ANY (ARRAY(
                    SELECT id FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))"#
            )),
            skip: statement(format!(
                r#"SELECT id FROM "{table}" WHERE id >= $1 ORDER BY id LIMIT 1 OFFSET $2"#
            )),
            // The expiry is tested in a form that its index cannot serve, whatever the statistics.
            unsettled: statement(format!(
                r#"SELECT id, CASE WHEN length(value) <= $1 THEN value END, {left} FROM "{table}"
                WHERE id BETWEEN $2 AND $3 AND {} IS NOT TRUE AND {left} > 0
                ORDER BY id LIMIT $4"#,
                settled(literal)
            )),
            mark: transaction::mark(table),
            complete: transaction::complete(table),
        }
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match error.code().unwrap_or_default().as_bytes() {
            // Serialization failure; deadlock; lock timeout.
            b"40001" | b"40P01" | b"55P03" => Fault::Conflict,
            // Aborted; no transaction; no such savepoint.
            b"25P02" | b"25P01" | b"3B001" => Fault::TransactionGone,
            b"42P01" => Fault::MissingTable,
            b"42501" => Fault::MissingRight,
            b"25006" => Fault::ReadOnly,
            b"53100" => Fault::Full,
            // A bad value; a broken constraint; no such column.
            [b'2', b'2' | b'3', ..] | [b'4', b'2', ..] => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    fn insert_args(write: &Write) -> Vec<Arg<'_>> {
        let [id, value, ttl] = Arg::of(write);
        vec![id, value, ttl, Arg::Int(write.is_provisional.into())]
    }

    async fn keeps_statements(connection: &mut PgConnection) -> sqlx::Result<bool> {
        pooler::keeps_statements(connection).await
    }

    async fn run_alone(connection: &mut PgConnection, query: Query<'_>) -> sqlx::Result<Reply> {
        if query.is_kept {
            Self::run(connection, query).await
        } else {
            pooler::run_on_one_server(connection, query).await
        }
    }
}
