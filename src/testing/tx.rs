//! A `Tx` over a transaction that the test has begun.

use std::any::{Any, TypeId};
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use sqlx::Database;

use crate::engine::Mode;
use crate::engine::testing::TestSubmit;
use crate::store::transaction::{
    Begun, CompletionStatement, Transaction, TransactionError, Transactions, Transactor,
};
use crate::store::{Entry, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written};
use crate::sync::Mutex;
use crate::{RecordId, Tx};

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
pub fn tx_over<DB: Database>(transaction: sqlx::Transaction<'static, DB>) -> Tx<DB> {
    let lender = Lender(Arc::new(Mutex::new(Some(transaction))));
    Tx::new(TestSubmit::new(Arc::new(lender), None, Mode::Steps).transaction())
}

/// A store that has no records, and one transaction to give.
struct Lender<DB: Database>(Arc<Mutex<Option<sqlx::Transaction<'static, DB>>>>);

fn refused() -> StoreError {
    let message = "a test's own transaction is lent once, keeps no record, and is never committed";
    StoreError::new(StoreErrorKind::Refused, message)
}

impl<DB: Database> Store for Lender<DB> {
    fn insert(&self, _: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(Err(refused())))
    }

    fn read(&self, _: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(ready(Err(refused())))
    }

    fn swap(&self, _: Bytes, _: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(Err(refused())))
    }

    fn transactions(&self) -> Option<Transactions> {
        Some(Transactions(Arc::new(Self(Arc::clone(&self.0)))))
    }
}

impl<DB: Database> Transactor for Lender<DB> {
    fn begin(&self, _: Bytes, _: Write) -> StoreFuture<'_, Begun> {
        let transaction = self.0.lock().take().ok_or_else(refused);
        Box::pin(ready(transaction.map(|transaction| Begun::Open(Box::new(Lent(transaction))))))
    }

    fn is_open(&self, _: RecordId) -> StoreFuture<'_, bool> {
        Box::pin(ready(Ok(true)))
    }

    fn completion(&self, _: Bytes, _: Write) -> Result<CompletionStatement, StoreError> {
        Err(refused())
    }

    fn turns(&self) -> Arc<tokio::sync::Semaphore> {
        Arc::new(tokio::sync::Semaphore::new(1))
    }

    fn max_open(&self) -> usize {
        1
    }

    fn max_wait(&self) -> Duration {
        Duration::ZERO
    }

    fn recall(&self, _: &Write) -> bool {
        false
    }

    fn connection_type(&self) -> TypeId {
        TypeId::of::<DB::Connection>()
    }
}

struct Lent<DB: Database>(sqlx::Transaction<'static, DB>);

impl<DB: Database> Transaction for Lent<DB> {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        let connection: &mut DB::Connection = &mut self.0;
        Some(connection)
    }

    fn commit(self: Box<Self>, _: Write) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(ready(Err(refused().into())))
    }

    /// Dropping it rolls back.
    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(ready(Ok(())))
    }
}
