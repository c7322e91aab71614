//! The handler's side of a transactional run.

use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, io};

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use http::Extensions;
use sqlx::{Database, Either, Error, Execute, Executor, SqlStr};
use tokio::sync::MappedMutexGuard;

use crate::engine::{Attempt, NoConnection, NotTaken, RunTransaction};
use crate::request::key::Keyless;
use crate::store::StoreError;

impl Attempt {
    /// The transaction of a transactional job or request.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    ///
    /// # Errors
    ///
    /// If the run is not transactional, or its store is on another kind of database.
    pub fn tx<DB: Database>(&self) -> Result<Tx<DB>, TxError> {
        let transaction = self.0.transaction.as_ref().ok_or(TxError::NotTransactional)?;
        transaction.take_as::<DB::Connection>().map_err(|error| match error {
            NotTaken::WrongDatabase => TxError::WrongDatabase { asked_for: DB::NAME },
            NotTaken::LeftToWork => TxError::CompletionTaken,
        })?;
        Ok(Tx::new(Arc::clone(transaction)))
    }
}

/// The transaction of a transactional run, or of a step. With axum it is an extractor.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
///
/// The layer commits it or rolls it back. A handler that commits or rolls back by itself leaves its
/// submit in doubt.
pub struct Tx<DB> {
    transaction: TxSource,
    database: PhantomData<fn() -> DB>,
}

#[derive(Clone)]
enum TxSource {
    Run(Arc<RunTransaction>),
    /// A test's own `sqlx::Transaction`, which nothing commits.
    #[cfg(feature = "testing")]
    Test(Arc<tokio::sync::Mutex<dyn std::any::Any + Send>>),
}

impl<DB: Database> Tx<DB> {
    /// Finds the transaction in a request's extensions.
    ///
    /// # Errors
    ///
    /// If the request has no key, no transactional layer guards it, or the layer's store is on
    /// another kind of database.
    pub fn from_extensions(extensions: &Extensions) -> Result<Self, TxError> {
        if extensions.get::<Keyless>().is_some() {
            return Err(TxError::KeyMissing);
        }
        extensions.get::<Attempt>().ok_or(TxError::NotTransactional)?.tx()
    }

    pub(crate) fn new(transaction: Arc<RunTransaction>) -> Self {
        Self { transaction: TxSource::Run(transaction), database: PhantomData }
    }

    /// Gives the connection, to one holder at a time. The first call begins the transaction.
    ///
    /// # Errors
    ///
    /// If the transaction cannot begin or has been rolled back, or the run has ended.
    pub async fn lock(&self) -> Result<TxConnection<'_, DB>, TxError> {
        let connection = match &self.transaction {
            TxSource::Run(transaction) => transaction.connection().await,
            #[cfg(feature = "testing")]
            TxSource::Test(own) => tokio::sync::MutexGuard::try_map(own.lock().await, |own| {
                own.downcast_mut::<sqlx::Transaction<'static, DB>>().map(|own| &mut **own)
            })
            .map_err(|_| NoConnection::Ended),
        };
        connection.map(TxConnection).map_err(|error| match error {
            NoConnection::Ended => TxError::Ended,
            NoConnection::RolledBack => TxError::RolledBack,
            NoConnection::Displaced => TxError::TakenOver,
            NoConnection::Store(error) => TxError::Store(error),
        })
    }
}

/// A [`Tx`] for calling a handler directly. It needs no layer and no table of records.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
///
/// Nothing commits it, and it rolls back when its last clone is dropped. So give the handler a
/// clone, and look at its rows through your own.
///
/// ```
/// # #[cfg(feature = "sqlite")]
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_once::BoxError> {
/// use sqlx::{Sqlite, SqlitePool, query, query_scalar};
/// use tower_once::{Tx, testing::tx_over};
///
/// async fn deposit(tx: Tx<Sqlite>) -> Result<(), tower_once::BoxError> {
///     query("INSERT INTO deposits VALUES (500)").execute(&mut *tx.lock().await?).await?;
///     Ok(())
/// }
///
/// let pool = SqlitePool::connect("sqlite::memory:").await?;
/// query("CREATE TABLE deposits (cents INTEGER)").execute(&pool).await?;
///
/// let tx = tx_over(pool.begin().await?);
/// deposit(tx.clone()).await?;
/// let select = query_scalar("SELECT cents FROM deposits");
/// let cents: i64 = select.fetch_one(&mut *tx.lock().await?).await?;
/// assert_eq!(cents, 500);
/// # Ok(())
/// # }
/// # #[cfg(not(feature = "sqlite"))]
/// # fn main() {}
/// ```
#[cfg(feature = "testing")]
pub fn tx_over<DB: Database>(transaction: sqlx::Transaction<'static, DB>) -> Tx<DB> {
    let transaction = TxSource::Test(Arc::new(tokio::sync::Mutex::new(transaction)));
    Tx { transaction, database: PhantomData }
}

impl<DB> Clone for Tx<DB> {
    fn clone(&self) -> Self {
        Self { transaction: self.transaction.clone(), database: PhantomData }
    }
}

impl<DB> fmt::Debug for Tx<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tx<{}>", type_name::<DB>())
    }
}

/// Each query takes the connection as [`Tx::lock`] does, until it or its stream of rows has ended.
///
/// If that fails, the error is [`Error::Io`], around the [`TxError`].
impl<'t, DB: Database> Executor<'t> for &'t Tx<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<DB::QueryResult, DB::Row>, Error>>
    where
        't: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(sqlx_core::try_stream! {
            let mut connection = lock(self).await?;
            let mut results = (&mut *connection).fetch_many(query);
            while let Some(result) = results.try_next().await? {
                r#yield!(result);
            }
            Ok(())
        })
    }

    fn fetch_optional<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<DB::Row>, Error>>
    where
        't: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(async move { (&mut *lock(self).await?).fetch_optional(query).await })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [DB::TypeInfo],
    ) -> BoxFuture<'e, Result<DB::Statement, Error>>
    where
        't: 'e,
    {
        Box::pin(async move { (&mut *lock(self).await?).prepare_with(sql, parameters).await })
    }

    // Required with sqlx's feature `macros`, which this crate therefore always turns on.
    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<sqlx::Describe<DB>, Error>>
    where
        't: 'e,
    {
        Box::pin(async move { (&mut *lock(self).await?).describe(sql).await })
    }
}

async fn lock<DB: Database>(tx: &Tx<DB>) -> Result<TxConnection<'_, DB>, Error> {
    tx.lock().await.map_err(|error| Error::Io(io::Error::other(error)))
}

/// The connection of a [`Tx`]. Give `&mut *connection` to a query.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
pub struct TxConnection<'a, DB: Database>(MappedMutexGuard<'a, DB::Connection>);

impl<DB: Database> Deref for TxConnection<'_, DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.0
    }
}

impl<DB: Database> DerefMut for TxConnection<'_, DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.0
    }
}

impl<DB: Database> fmt::Debug for TxConnection<'_, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TxConnection").finish_non_exhaustive()
    }
}

/// The handler cannot have its transaction. With axum it is a response.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TxError {
    /// The route or job is not transactional, or the layer skips this request.
    #[error("no transactional layer guards this request: use `.transactional()`")]
    NotTransactional,
    /// The request has no idempotency key, so the layer let it pass unguarded. As a response, this
    /// is the `key-missing` refusal.
    #[error("the request needs an idempotency key")]
    KeyMissing,
    /// The layer's store is on another kind of database.
    #[error(
        "the handler takes a `Tx` of {asked_for}, but the layer's store is on another database"
    )]
    #[non_exhaustive]
    WrongDatabase {
        /// The database that the handler named.
        asked_for: &'static str,
    },
    /// The run has already taken its [`Completion`](crate::Completion).
    #[error("a handler can take only one of `Tx` and `Completion`")]
    CompletionTaken,
    /// A retry took the record over before the transaction began.
    #[error("a retry has taken this submit over")]
    TakenOver,
    /// The transaction has been rolled back, as sqlx does when a nested `begin` fails.
    #[error("the transaction has been rolled back")]
    RolledBack,
    /// The response has been made, and the transaction is over.
    #[error("the `Tx` was used after its run had ended")]
    Ended,
    /// The transaction could not begin.
    #[error("the transaction could not begin")]
    Store(#[source] StoreError),
}

#[cfg(feature = "axum")]
impl<DB: Database, S: Sync> axum::extract::FromRequestParts<S> for Tx<DB> {
    type Rejection = TxError;

    async fn from_request_parts(head: &mut http::request::Parts, _: &S) -> Result<Self, TxError> {
        Self::from_extensions(&head.extensions)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for TxError {
    fn into_response(self) -> axum::response::Response {
        use crate::Rejection;
        let rejection = match self {
            Self::TakenOver | Self::RolledBack | Self::Store(_) => Rejection::unavailable(self),
            Self::KeyMissing => crate::request::key::missing(),
            _ => Rejection::misconfigured(&self.to_string()).caused_by(self),
        };
        // With no transaction nothing was written, so it keeps a refusal's `Outcome::Failed`.
        rejection.into_axum()
    }
}
