//! What differs from one database to the next.

use std::time::Duration;

use sqlx::error::DatabaseError;
use sqlx::{AssertSqlSafe, Database, SqlSafeStr, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::failure::Fault;
use super::table::Table;
use crate::RecordId;
use crate::store::{Entry, Write, millis};

/// A deleted row is left to the purge, since inserts that race with deletes deadlock on InnoDB.
/// Its expiry is a century ago, so that no correction of the clock brings it back.
const DELETED: i64 = -100 * 365 * 86_400_000;
/// Far beyond what the contract allows, and far from an overflow.
const LONGEST: u64 = 1 << 60;

pub(super) trait Pending<T>: Future<Output = sqlx::Result<T>> + Send {}

impl<T, F: Future<Output = sqlx::Result<T>> + Send> Pending<T> for F {}

/// A database's statements, and the way that it guards a handler's transaction.
pub(super) trait Dialect: Driver {
    const SCHEMA: &str;
    /// Opens the transaction in which one instance at a time runs [`SCHEMA`](Self::SCHEMA).
    const BEGIN_MIGRATION: &str;
    /// The database runs in this process, and has one write lock in place of row locks.
    const IS_EMBEDDED: bool = false;

    fn statements(table: &Table) -> Statements;

    fn fault(error: &dyn DatabaseError) -> Fault;

    /// Adds the row unless there is one, live or expired.
    fn insert(
        connection: &mut Self::Connection,
        sql: &Statements,
        write: &Write,
    ) -> impl Pending<Insert> {
        async move {
            if let Some(row) = Self::fetch(connection, &sql.read, &[Arg::id(&write.id)]).await? {
                return Ok(Insert::Present(row));
            }
            match Self::execute(connection, &sql.insert, &Arg::of(write)).await {
                Ok(_) => Ok(Insert::Applied),
                Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                    Ok(Insert::Raced)
                }
                Err(error) => Err(error),
            }
        }
    }

    /// Opens a transaction and locks the row. False if the row does not hold `claimed`.
    ///
    /// However this ends, the connection needs a `commit` or a `rollback`.
    fn begin(
        connection: &mut Self::Connection,
        table: &Table,
        id: RecordId,
        claimed: &[u8],
    ) -> impl Pending<bool>;

    /// Commits the transaction that `begin` opened and no other, and undoes its settings.
    fn commit(connection: &mut Self::Connection) -> impl Pending<()>;

    /// Ends whatever is open, and undoes the settings of `begin`.
    fn rollback(connection: &mut Self::Connection) -> impl Pending<()>;

    /// How many transactions and savepoints sqlx believes to be open.
    fn depth(connection: &Self::Connection) -> usize {
        Self::TransactionManager::get_transaction_depth(connection)
    }
}

/// The statements for one table, each with its parameters. Only `complete` waits for a row lock.
pub(super) struct Statements {
    /// `id`. Gives a [`Row`].
    pub(super) read: SqlStr,
    /// `id`. Gives a [`Row`] unless it is locked. `None` where rows have no locks.
    pub(super) read_unlocked: Option<SqlStr>,
    /// `id, value, ttl`.
    pub(super) insert: SqlStr,
    /// `id, value, ttl`. Overwrites an expired row.
    pub(super) revive: SqlStr,
    /// `id, expected, value, ttl`. Overwrites a live row.
    pub(super) swap: SqlStr,
    /// `value, ttl, id, claimed`. Overwrites the row that this transaction has locked.
    pub(super) complete: SqlStr,
    /// `limit`. Deletes the oldest expired rows.
    pub(super) purge: SqlStr,
}

/// For text made of literals, a [`Table`] and hexadecimal digits, none of which can hold a quote.
pub(super) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(text.as_str()).into_sql_str()
}

pub(super) enum Insert {
    Applied,
    Present(Row),
    /// Another's insert came between the read and the write.
    Raced,
}

/// A row as it is stored, which may have expired.
pub(super) struct Row {
    /// `None` only where a statement reports that it has inserted the row.
    pub(super) value: Option<Vec<u8>>,
    pub(super) millis_left: i64,
}

impl Row {
    pub(super) fn live(self) -> Option<Entry> {
        let left = u64::try_from(self.millis_left).ok().filter(|&left| left > 0)?;
        Some(Entry::new(self.value?.into(), Duration::from_millis(left)))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Arg<'a> {
    Bytes(&'a [u8]),
    Int(i64),
}

impl<'a> Arg<'a> {
    pub(super) fn id(id: &'a RecordId) -> Self {
        Self::Bytes(id.as_bytes())
    }

    /// The write's id, value and time to live.
    pub(super) fn of(write: &'a Write) -> [Self; 3] {
        let ttl = match millis(write.ttl) {
            0 => DELETED,
            ttl => ttl.min(LONGEST).cast_signed(),
        };
        [Self::id(&write.id), Self::Bytes(&write.value), Self::Int(ttl)]
    }
}

/// Runs statements. It keeps sqlx's bounds on encoding and decoding out of the generic code.
pub(super) trait Driver: Database {
    /// Gives the number of rows changed.
    fn execute(connection: &mut Self::Connection, sql: &SqlStr, args: &[Arg]) -> impl Pending<u64>;

    fn fetch(
        connection: &mut Self::Connection,
        sql: &SqlStr,
        args: &[Arg],
    ) -> impl Pending<Option<Row>>;

    /// Sends several statements in one round trip. The first error stops them.
    fn script(connection: &mut Self::Connection, sql: SqlStr) -> impl Pending<()>;
}

macro_rules! driver {
    ($database:ty) => {
        const _: () = {
            use sqlx::{Executor, Row as _, SqlStr, query::Query};
            use $crate::store::sql::dialect::{Arg, Driver, Row};

            type Arguments = <$database as sqlx::Database>::Arguments;

            fn bind(sql: &SqlStr, args: &[Arg]) -> Query<'static, $database, Arguments> {
                args.iter().fold(sqlx::query(sql.clone()), |query, arg| match *arg {
                    Arg::Bytes(bytes) => query.bind(bytes),
                    Arg::Int(int) => query.bind(int),
                })
            }

            impl Driver for $database {
                async fn execute(
                    connection: &mut Self::Connection,
                    sql: &SqlStr,
                    args: &[Arg<'_>],
                ) -> sqlx::Result<u64> {
                    Ok(connection.execute(bind(sql, args)).await?.rows_affected())
                }

                async fn fetch(
                    connection: &mut Self::Connection,
                    sql: &SqlStr,
                    args: &[Arg<'_>],
                ) -> sqlx::Result<Option<Row>> {
                    // Reads to the end, since an error in committing comes after the row.
                    let rows = connection.fetch_all(bind(sql, args)).await?;
                    let Some(row) = rows.first() else { return Ok(None) };
                    Ok(Some(Row { value: row.try_get(0)?, millis_left: row.try_get(1)? }))
                }

                async fn script(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                ) -> sqlx::Result<()> {
                    connection.execute(sql).await.map(drop)
                }
            }
        };
    };
}

pub(super) use driver;
