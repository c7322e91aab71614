//! Statements and their results, in a form that is free of sqlx's bounds on encoding and decoding.

use std::time::Duration;

use sqlx::{AssertSqlSafe, Database, SqlSafeStr, SqlStr};
use sqlx_core::transaction::TransactionManager;

use crate::RecordId;
use crate::store::{Entry, Write, millis};

/// A deleted row is left to the purge, since inserts that race with deletes deadlock on InnoDB.
/// Its expiry is a century ago, so that no correction of the clock brings it back.
const DELETED: i64 = -100 * 365 * 86_400_000;
/// Far beyond what the contract allows, and far from an overflow.
const LONGEST: u64 = 1 << 60;

pub(super) trait Pending<T, E = sqlx::Error>: Future<Output = Result<T, E>> + Send {}

impl<T, E, F: Future<Output = Result<T, E>> + Send> Pending<T, E> for F {}

pub(super) trait SqlDriver: Database {
    fn bind(sql: &SqlStr, args: &[Arg<'_>]) -> Query<Self>;

    /// Reads to the end, since an error in committing comes after the rows. A statement that
    /// `is_kept` stays prepared on the connection.
    fn run(
        connection: &mut Self::Connection,
        query: Query<Self>,
        is_kept: bool,
    ) -> impl Pending<SqlReply>;

    /// Sends several statements in one round trip. The first error stops them.
    fn script(connection: &mut Self::Connection, sql: SqlStr) -> impl Pending<(), Halt>;

    /// How many transactions and savepoints sqlx counts as open.
    fn depth(connection: &Self::Connection) -> usize {
        Self::TransactionManager::get_transaction_depth(connection)
    }

    /// Rolls back every transaction and savepoint that sqlx counts as open.
    fn unwind(connection: &mut Self::Connection) -> impl Pending<()> {
        async {
            for _ in 0..Self::depth(connection) {
                Self::TransactionManager::rollback(connection).await?;
            }
            Ok(())
        }
    }
}

/// For text made of literals, a table's name and hexadecimal digits, none of which holds a quote.
pub(super) fn statement(text: String) -> SqlStr {
    AssertSqlSafe(text.as_str()).into_sql_str()
}

/// A statement with its parameters.
pub(super) type Query<D> = sqlx::query::Query<'static, D, <D as Database>::Arguments>;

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
        [Self::id(&write.id), Self::Bytes(&write.value), Self::Int(ttl(write))]
    }
}

/// The milliseconds from now to the expiry of what is written.
pub(super) fn ttl(write: &Write) -> i64 {
    match millis(write.ttl) {
        0 => DELETED,
        ttl => ttl.min(LONGEST).cast_signed(),
    }
}

#[derive(Default)]
pub(super) struct SqlReply {
    pub(super) rows: Vec<StoredRow>,
    /// How many rows a write changed.
    pub(super) changed: u64,
}

/// A row as it is stored, which may have expired. A statement gives `id`, or `value` and
/// `millis_left`, or all three.
#[derive(Default)]
pub(super) struct StoredRow {
    pub(super) id: Vec<u8>,
    pub(super) value: Option<Vec<u8>>,
    pub(super) millis_left: i64,
}

impl StoredRow {
    pub(super) fn live(self) -> Option<Entry> {
        let left = u64::try_from(self.millis_left).ok().filter(|&left| left > 0)?;
        Some(Entry::new(self.value?.into(), Duration::from_millis(left)))
    }
}

/// The error that stopped a script.
pub(super) struct Halt {
    /// How many of its statements are known to have run.
    #[cfg_attr(not(feature = "mysql"), expect(dead_code))]
    pub(super) done: usize,
    pub(super) error: sqlx::Error,
}

impl From<Halt> for sqlx::Error {
    fn from(halt: Halt) -> Self {
        halt.error
    }
}

macro_rules! driver {
    ($database:ty) => {
        const _: () = {
            use futures_util::TryStreamExt;
            use sqlx::{Either, Executor, Row as _, SqlStr};
            use $crate::store::sql::driver::{Arg, Halt, Query, SqlDriver, SqlReply, StoredRow};

            fn decode(row: &<$database as sqlx::Database>::Row) -> sqlx::Result<StoredRow> {
                let (mut decoded, first) = (StoredRow::default(), row.len() % 2);
                if first == 1 {
                    decoded.id = row.try_get(0)?;
                }
                if row.len() > 1 {
                    decoded.value = row.try_get(first)?;
                    decoded.millis_left = row.try_get(first + 1)?;
                }
                Ok(decoded)
            }

            impl SqlDriver for $database {
                fn bind(sql: &SqlStr, args: &[Arg<'_>]) -> Query<Self> {
                    args.iter().fold(sqlx::query(sql.clone()), |query, arg| match *arg {
                        Arg::Bytes(bytes) => query.bind(bytes),
                        Arg::Int(int) => query.bind(int),
                    })
                }

                async fn run(
                    connection: &mut Self::Connection,
                    query: Query<Self>,
                    is_kept: bool,
                ) -> sqlx::Result<SqlReply> {
                    let (mut results, mut reply) =
                        (connection.fetch_many(query.persistent(is_kept)), SqlReply::default());
                    while let Some(result) = results.try_next().await? {
                        match result {
                            Either::Left(end) => reply.changed += end.rows_affected(),
                            Either::Right(row) => reply.rows.push(decode(&row)?),
                        }
                    }
                    Ok(reply)
                }

                async fn script(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                ) -> Result<(), Halt> {
                    let (mut ends, mut done) = (connection.execute_many(sql), 0);
                    while ends.try_next().await.map_err(|error| Halt { done, error })?.is_some() {
                        done += 1;
                    }
                    Ok(())
                }
            }
        };
    };
}

pub(super) use driver;
