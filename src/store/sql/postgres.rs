//! PostgreSQL. Every setting and lock here ends with its transaction, as a pooler needs.

use sqlx::error::DatabaseError;
use sqlx::postgres::PgTransactionManager;
use sqlx::{Connection, Executor, PgConnection, Postgres, Row as _, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Commits, Dialect, HEAD_LENGTH, Statements, expiry, settled};
use super::driver::{Query, SqlDriver, SqlReply, driver, statement, ttl};
use super::failure::Fault;
use super::store::sql_store;
use super::table::TableName;
use super::transaction::{CommitHalt, ENDED_BY_HAND, HeldRow, Transacting, Undone};
use crate::RecordId;
use crate::store::Write;

sql_store! {
    /// Records in a table of PostgreSQL.
    ///
    /// Needs the feature `postgres`.
    PostgresStore, Postgres
}

driver!(Postgres);

/// `now()` would stay at the start of the transaction.
const NOW: &str = "floor(date_part('epoch', statement_timestamp()) * 1000)::bigint";
/// A racing duplicate must not wait for the winner's transaction.
const NEVER_QUEUE: &str = "set_config('lock_timeout', '100ms', true) IS NOT NULL";
/// For a provisional claim.
const NO_SYNC: &str = "set_config('synchronous_commit', 'off', true)";
/// Whether the transaction began with this statement. The two times tell for a statement that is
/// sent as text. A prepared statement has a portal, which is made as its transaction begins.
const STANDS_ALONE: &str = "now() = statement_timestamp() \
    OR EXISTS (SELECT FROM pg_cursor() WHERE name = '' AND creation_time = now())";
/// Whether no transaction was open, and whether the next one would be serializable.
const SESSION_STATE: &str = "SELECT now() = statement_timestamp(), \
    current_setting('default_transaction_isolation') = 'serializable'";

/// A query for the row of `id`, which always goes by the primary key.
///
/// A plan that is made while the table is nearly empty would scan it, and a prepared statement keeps
/// its plan as the table grows. The planner expects a thousand rows from this join, so it prefers the
/// index, which gives the first of them with no sort.
fn by_id(table: &TableName, columns: &str, id: &str) -> String {
    format!(
        r#"SELECT {columns} FROM "{table}" AS stored, generate_series(1, (SELECT 1))
        WHERE stored.id BETWEEN {id} AND {id} ORDER BY stored.id LIMIT 1"#
    )
}

/// The start of an upsert, which is how every row is overwritten here. Unlike `UPDATE`, it always
/// goes by the primary key, and takes no predicate lock in a serializable transaction.
fn upsert(table: &TableName, row: &str) -> String {
    format!(
        r#"INSERT INTO "{table}" AS record (id, value, expires_at) {row}
        ON CONFLICT (id) DO UPDATE"#
    )
}

impl Dialect for Postgres {
    const SCHEMA: &str = include_str!("postgres.sql");
    // Racing `CREATE TABLE IF NOT EXISTS` statements fail. The key is "tow_once" in ASCII.
    const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
        SELECT pg_advisory_xact_lock(x'746f775f6f6e6365'::bigint)";
    const INSERT_READS: bool = true;
    const PLACEHOLDERS: [&str; 4] = ["$1", "$2", "$3", "$4"];

    fn literal(hex: &str) -> String {
        format!(r"E'\\x{hex}'::bytea")
    }

    fn statements(table: &TableName) -> Statements {
        let left = format!("expires_at - {NOW}");
        let read = by_id(table, &format!("value, {left}"), "$1");
        let update = |condition: &str, value: &str, ttl: &str| {
            let row = format!(
                "SELECT id, {value}, {NOW} + {ttl}
                FROM ({} FOR UPDATE OF stored SKIP LOCKED) AS unlocked WHERE {condition}",
                by_id(table, "id, value, expires_at", "$1")
            );
            let upsert = upsert(table, &row);
            statement(format!(
                "{upsert} SET value = excluded.value, expires_at = excluded.expires_at"
            ))
        };
        Statements {
            read_unlocked: Some(statement(format!("{read} FOR UPDATE OF stored SKIP LOCKED"))),
            insert_nothing: statement(format!(
                r#"INSERT INTO "{table}" (id, value, expires_at) SELECT NULL, NULL, 0 WHERE false"#
            )),
            read: statement(read),
            revive: update(&format!("expires_at <= {NOW}"), "$2", "$3"),
            swap: update(&format!("value = $2 AND expires_at > {NOW}"), "$3", "$4"),
            purge: statement(format!(
                r#"DELETE FROM "{table}" WHERE id = ANY (ARRAY(
                    SELECT id FROM "{table}" WHERE expires_at <= {NOW}
                    ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))"#
            )),
            delete: statement(format!(r#"DELETE FROM "{table}" WHERE id = $1"#)),
            skip: statement(format!(
                r#"SELECT id FROM "{table}" WHERE id >= $1 ORDER BY id LIMIT 1 OFFSET $2"#
            )),
            // The expiry is tested in a form that its index cannot serve, whatever the statistics.
            unsettled: statement(format!(
                r#"SELECT id, CASE WHEN length(value) <= $1 THEN value END, {left} FROM "{table}"
                WHERE id BETWEEN $2 AND $3 AND {} IS NOT TRUE AND {left} > 0
                ORDER BY id LIMIT $4"#,
                settled(Self::literal)
            )),
            mark: mark(table),
            complete: complete(table),
        }
    }

    /// Each array is in a subquery, where the planner cannot see its length. Otherwise it would plan
    /// the statement again for every short one.
    fn read(table: &TableName, ids: &[RecordId]) -> Query<Self> {
        let read = by_id(table, &format!("value, expires_at - {NOW}"), "wanted.id");
        let sql = format!(
            "SELECT * FROM unnest((SELECT $1)) AS wanted (id), LATERAL ({read}) AS present"
        );
        sqlx::query(statement(sql)).bind(Vec::from_iter(ids.iter().map(RecordId::as_bytes)))
    }

    /// The ids of `reads` come last, where the other arrays have run out.
    fn insert(table: &TableName, writes: &[Write], reads: &[RecordId]) -> Query<Self> {
        let read = by_id(table, &format!("value, expires_at - {NOW}"), "wanted.id");
        let sql = format!(
            r#"WITH found AS (
                SELECT * FROM unnest((SELECT $1), (SELECT $2), (SELECT $3)) AS wanted (id, new, ttl)
                LEFT JOIN LATERAL ({read}) AS present (held, millis_left) ON true
            ), inserted AS (
                INSERT INTO "{table}" (id, value, expires_at) SELECT id, new, {NOW} + ttl FROM found
                WHERE held IS NULL AND new IS NOT NULL AND {NEVER_QUEUE} ON CONFLICT DO NOTHING
                RETURNING id, CASE WHEN $4 THEN {NO_SYNC} END)
            SELECT id, held, millis_left FROM found WHERE held IS NOT NULL
            UNION ALL SELECT id, NULL, 0 FROM inserted"#
        );
        let ids = writes.iter().map(|write| &write.id).chain(reads);
        sqlx::query(statement(sql))
            .bind(Vec::from_iter(ids.map(RecordId::as_bytes)))
            .bind(Vec::from_iter(writes.iter().map(|write| &write.value[..])))
            .bind(Vec::from_iter(writes.iter().map(ttl)))
            .bind(writes.iter().all(Write::is_provisional))
    }

    /// An empty value marks a row that was absent or held something else. The failed cast then
    /// undoes the write, and its message quotes the reason.
    fn completion(table: &TableName, ttl: i64, slack: u64) -> String {
        format!(
            "{} SET expires_at = {},
                value = CASE WHEN record.id = $2 AND substr(record.value, 1, {HEAD_LENGTH}) = $3
                    THEN $4 ELSE ''::bytea END
            RETURNING CAST(CASE
                WHEN length(value) = 0 THEN 'tower-once: this run has no claim in this database'
                WHEN {STANDS_ALONE} THEN 'tower-once: run this statement inside the transaction'
                ELSE '1' END AS int)",
            upsert(table, &format!("VALUES ($1, '', {NOW} + {ttl})")),
            expiry("record.expires_at", "excluded.expires_at", slack)
        )
    }

    fn fault(error: &dyn DatabaseError) -> Fault {
        match error.code().unwrap_or_default().as_bytes() {
            // Serialization failure; deadlock; lock timeout.
            b"40001" | b"40P01" | b"55P03" => Fault::Conflict,
            // Aborted; no transaction; no such savepoint.
            b"25P02" | b"25P01" | b"3B001" => Fault::TransactionGone,
            b"42P01" => Fault::MissingTable,
            b"42501" => Fault::MissingPrivilege,
            b"25006" => Fault::ReadOnly,
            b"53100" => Fault::Full,
            // A bad value; a broken constraint; no such column.
            [b'2', b'2' | b'3', ..] | [b'4', b'2', ..] => Fault::Rejected,
            _ => Fault::Unknown,
        }
    }

    /// sqlx gives the statements of every connection the same names. Behind a pooler that does not
    /// track them, a name can stand for another client's statement, so none may be tried blindly.
    async fn keeps_statements(connection: &mut PgConnection) -> sqlx::Result<bool> {
        if connection.fetch_one(IS_DIRECT).await?.try_get(0)? {
            return Ok(true);
        }
        let mut transaction = connection.begin().await?;
        let is_renamed = match sqlx::query_scalar(IS_RENAMED).fetch_one(&mut *transaction).await {
            Err(error) if has_code(&error, NAME_IN_USE) => false,
            result => result?,
        };
        transaction.clear_cached_statements().await?;
        transaction.rollback().await?;
        Ok(is_renamed)
    }

    /// The reads of a serializable statement could make a handler's transaction fail.
    async fn reset(connection: &mut PgConnection) -> sqlx::Result<Commits> {
        let state = match connection.fetch_one(SESSION_STATE).await {
            Ok(state) if state.try_get(0)? => state,
            Ok(_) | Err(sqlx::Error::Database(_)) => {
                connection.execute("ROLLBACK").await?;
                return Ok(Commits::Explicitly);
            }
            Err(error) => return Err(error),
        };
        Ok(if state.try_get(1)? { Commits::Explicitly } else { Commits::Automatically })
    }

    /// This also serves a pooler. sqlx prepares an unnamed statement in one round trip and runs it
    /// in the next, and only a transaction keeps the pooler from changing the server in between.
    async fn run_and_commit(
        connection: &mut PgConnection,
        query: Query<Self>,
        is_kept: bool,
    ) -> sqlx::Result<SqlReply> {
        let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
        let reply = Self::run(&mut transaction, query, is_kept).await?;
        transaction.commit().await?;
        Ok(reply)
    }
}

/// sqlx sets these four as it connects. A pooler makes its own connections, and sets them later.
/// It can be told to set any but the last, and a user can tell sqlx to leave that one out.
const IS_DIRECT: &str = "SELECT count(*) = 3 OR coalesce(bool_or(name = 'extra_float_digits'), false) \
    FROM pg_settings WHERE source = 'client' \
    AND name IN ('DateStyle', 'TimeZone', 'client_encoding', 'extra_float_digits')";
/// A pooler that tracks statements gives them names of its own.
const IS_RENAMED: &str = "SELECT EXISTS (SELECT FROM pg_prepared_statements \
    WHERE statement = current_query() AND name NOT LIKE 'sqlx%')";
const NAME_IN_USE: &str = "42P05";

/// Takes the role and the path that the transaction began with, since the handler's may not reach
/// the table. They were noted for that transaction alone, so in any other this gives no row.
const LEAVE_THE_HANDLERS_ROLE: SqlStr = SqlStr::from_static(
    "SELECT WHERE CASE WHEN current_setting('tower_once.role', true) = current_setting('role')
        AND current_setting('tower_once.path', true) = current_setting('search_path') THEN true
    WHEN current_setting('tower_once.role', true) <> '' THEN concat(
        set_config('tower_once.handler_role', current_setting('role'), true),
        set_config('tower_once.handler_path', current_setting('search_path'), true),
        set_config('role', current_setting('tower_once.role'), true),
        set_config('search_path', current_setting('tower_once.path'), true)) IS NOT NULL END",
);
/// Fails in a transaction that the connection's last borrower left open.
const BEGIN: SqlStr = SqlStr::from_static("BEGIN; SELECT 1 / (now() = statement_timestamp())::int");
/// It leaves an empty transaction for `tidy`.
const ROLLBACK: &str = "ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; BEGIN";

/// Writes the marker, and notes the role and the path that the transaction began with.
fn mark(table: &TableName) -> SqlStr {
    replace_and_set(
        table,
        "set_config('tower_once.role', current_setting('role'), true),
        set_config('tower_once.path', current_setting('search_path'), true)",
    )
}

/// Writes the response, and takes the handler's role and path again if it had any of its own.
fn complete(table: &TableName) -> SqlStr {
    replace_and_set(
        table,
        "CASE WHEN current_setting('tower_once.handler_role', true) <> '' THEN concat(
            set_config('role', current_setting('tower_once.handler_role'), true),
            set_config('search_path', current_setting('tower_once.handler_path'), true)) END",
    )
}

/// If the row was absent, it inserts an empty value and gives an empty id, so the caller rolls back.
fn replace_and_set(table: &TableName, settings: &str) -> SqlStr {
    statement(format!(
        "{} SET value = $1, expires_at = {NOW} + $2 WHERE record.value = $4
        RETURNING CASE WHEN concat({settings}) IS NOT NULL AND value <> '' THEN id ELSE '' END",
        upsert(table, "VALUES ($3, '', 0)")
    ))
}

/// A handler may change its role and search path. The record is completed under those that the
/// transaction began with, and the commit's deferred triggers get the handler's again.
impl Transacting for Postgres {
    /// The savepoint comes last, since an error releases the locks that were taken after it. As one
    /// script this would save two round trips, but planning it each time costs the server more.
    async fn begin(connection: &mut PgConnection, held: &HeldRow) -> sqlx::Result<bool> {
        match PgTransactionManager::begin(connection, Some(BEGIN)).await {
            // sqlx rolls back after a `begin` that failed.
            Err(sqlx::Error::Database(_)) => {
                PgTransactionManager::begin(connection, Some(BEGIN)).await?
            }
            result => result?,
        }
        if !held.mark::<Self>(connection).await? {
            return Ok(false);
        }
        Self::script(connection, SqlStr::from_static("SAVEPOINT tower_once")).await?;
        Ok(true)
    }

    async fn commit(
        connection: &mut PgConnection,
        held: &HeldRow,
        done: &Write,
    ) -> Result<(), CommitHalt> {
        let leave = sqlx::query(LEAVE_THE_HANDLERS_ROLE);
        // Behind a pooler, `leave` can meet another's statement if the transaction has ended. So no
        // failure here is trusted until the rollback has found the savepoint.
        if Self::run(connection, leave, held.keeps_statements).await?.rows.is_empty()
            || !held.complete::<Self>(connection, done).await?
        {
            return Err(CommitHalt::Unchecked(None));
        }
        PgTransactionManager::commit(connection).await.map_err(CommitHalt::AtCommit)
    }

    /// Once the transaction has ended, a write commits by itself and leaves no sign.
    async fn rollback(connection: &mut PgConnection, _: &HeldRow) -> sqlx::Result<Undone> {
        if let Err(halt) = Self::script(connection, SqlStr::from_static(ROLLBACK)).await {
            let has_ended = Self::fault_of(&halt.error) == Fault::TransactionGone;
            return if has_ended { Ok(Undone::Partly(ENDED_BY_HAND)) } else { Err(halt.error) };
        }
        Ok(Undone::Whole)
    }

    async fn clear(connection: &mut PgConnection) -> sqlx::Result<()> {
        Self::unwind(connection).await
    }

    /// sqlx counts a transaction as open until it has ended one itself. A rollback would be
    /// cheaper, but operators watch the server's rate of those.
    async fn tidy(connection: &mut PgConnection) -> sqlx::Result<()> {
        for _ in 0..Self::depth(connection) {
            PgTransactionManager::commit(connection).await?;
        }
        Ok(())
    }

    /// A deferred trigger can raise any code, so this names the classes that speak of the server:
    /// its connection, transaction, conflicts, resources, locks, operator, system and own faults.
    fn is_deferred_refusal(error: &dyn DatabaseError) -> bool {
        const PASSING: [&str; 8] = ["08", "25", "40", "53", "55", "57", "58", "XX"];
        error.code().is_some_and(|code| !PASSING.iter().any(|class| code.starts_with(class)))
    }
}

fn has_code(error: &sqlx::Error, wanted: &str) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == wanted)
}
