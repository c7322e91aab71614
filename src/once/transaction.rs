//! The handler's side of a transactional run.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use http::Extensions;
use sqlx::Database;
use tokio::sync::MappedMutexGuard;

use super::OnceBuilder;
use crate::Attempt;
use crate::engine::{NoConnection, RunTransaction};
use crate::store::StoreError;

macro_rules! transactional {
    ($feature:literal, $store:ident) => {
        #[cfg(feature = $feature)]
        impl OnceBuilder<crate::store::$store> {
            /// Completes each record in the transaction that the handler writes through, its
            /// [`Tx`], so that a submit takes effect exactly once and a retry is always safe.
            ///
            /// Needs the store's feature.
            ///
            /// The client hears of success only after the commit. Every other ending rolls back.
            /// Effects outside the database are not covered, and after a crash can happen again:
            /// use [`resumable`](Self::resumable) for a handler that has both.
            pub fn transactional(mut self) -> Self {
                self.options.transactional = true;
                self
            }
        }
    };
}

transactional!("mysql", MySqlStore);
transactional!("postgres", PostgresStore);
transactional!("sqlite", SqliteStore);

impl<S> OnceBuilder<S> {
    /// Undoes `transactional`, which [`to_builder`](crate::OnceLayer::to_builder) carries over. Use
    /// it for a route whose effect is outside the database.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    pub fn non_transactional(mut self) -> Self {
        self.options.transactional = false;
        self
    }
}

impl Attempt {
    /// The transaction of a transactional job or request.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    ///
    /// # Errors
    ///
    /// If the run is not transactional, or its store is on another kind of database.
    pub fn tx<DB: Database>(&self) -> Result<Tx<DB>, TxError> {
        let (transaction, _) = self.transaction.as_ref().ok_or(TxError::NotTransactional)?;
        if !transaction.take_as::<DB::Connection>() {
            return Err(TxError::WrongDatabase { asked_for: DB::NAME });
        }
        Ok(Tx::new(Arc::clone(transaction)))
    }
}

/// The transaction of a transactional run, or of a step. With axum it is an extractor.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
///
/// The layer commits it or rolls it back. A handler that does either leaves its submit in doubt.
pub struct Tx<DB> {
    transaction: Arc<RunTransaction>,
    database: PhantomData<fn() -> DB>,
}

impl<DB: Database> Tx<DB> {
    /// Finds the transaction in a request's extensions.
    ///
    /// # Errors
    ///
    /// If no transactional layer guards the request, or its store is on another kind of database.
    pub fn from_extensions(extensions: &Extensions) -> Result<Self, TxError> {
        extensions.get::<Attempt>().ok_or(TxError::NotTransactional)?.tx()
    }

    pub(crate) fn new(transaction: Arc<RunTransaction>) -> Self {
        Self { transaction, database: PhantomData }
    }

    /// Gives the connection, to one holder at a time. The first call begins the transaction.
    ///
    /// # Errors
    ///
    /// If the transaction cannot begin or has been rolled back, or the run has ended.
    pub async fn lock(&self) -> Result<TxConnection<'_, DB>, TxError> {
        self.transaction.connection().await.map(TxConnection).map_err(|error| match error {
            NoConnection::Ended => TxError::Ended,
            NoConnection::RolledBack => TxError::RolledBack,
            NoConnection::Displaced => TxError::TakenOver,
            NoConnection::Store(error) => TxError::Store(error),
        })
    }
}

impl<DB> Clone for Tx<DB> {
    fn clone(&self) -> Self {
        Self { transaction: Arc::clone(&self.transaction), database: PhantomData }
    }
}

impl<DB> fmt::Debug for Tx<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tx<{}>", type_name::<DB>())
    }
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
    /// The route or job is not transactional, or the layer let this request pass.
    #[error(
        "no transactional layer guards this request: use `.transactional()`, and require a key"
    )]
    NotTransactional,
    /// The layer's store is on another kind of database.
    #[error(
        "the handler takes a `Tx` of {asked_for}, but the layer's store is on another database"
    )]
    #[non_exhaustive]
    WrongDatabase {
        /// The database that the handler named.
        asked_for: &'static str,
    },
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
            _ => Rejection::misconfigured(&self.to_string()).caused_by(self),
        };
        // With no transaction nothing was written, so it keeps a refusal's `Outcome::Failed`.
        rejection.respond(None, false).map(axum::body::Body::from)
    }
}
