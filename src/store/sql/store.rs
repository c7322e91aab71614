//! The public type of each database, which one macro writes for all three.

macro_rules! sql_store {
    ($(#[$doc:meta])* $store:ident, $database:ty) => {
        $(#[$doc])*
        ///
        /// Clones share one count of open transactions, so make one store for a pool and clone
        /// it. Expired rows are purged in the background once the store is in use.
        #[derive(Clone)]
        pub struct $store(std::sync::Arc<$crate::store::sql::records::SqlRecords<$database>>);

        const _: () = {
            use std::fmt;
            use std::sync::Arc;

            use bytes::Bytes;
            use $crate::RecordId;
            use $crate::store::sql::dialect::Dialect;
            use $crate::store::sql::pool::SharedPool;
            use $crate::store::sql::records::SqlRecords;
            use $crate::store::sql::table::{TableName, TableNameError};
            use $crate::store::transaction::{Begun, CompletionStatement, Transactions, Transactor};
            use $crate::store::{Entry, Page, Scan, Store, StoreError, StoreFuture, Write, Written};

            impl $store {
                /// A store in the table `tower_once` of the pool's database.
                pub fn new(pool: sqlx::Pool<$database>) -> Self {
                    Self(SqlRecords::new(Arc::new(SharedPool::new(pool)), TableName::default()))
                }

                /// Keeps the records in the table `name` instead.
                ///
                /// # Errors
                ///
                /// If the name is invalid. It must have 1 to 48 lower-case ASCII letters, digits and
                /// underscores, and must not start with a digit, `pg_` or `sqlite_`.
                pub fn with_table(self, name: &str) -> Result<Self, TableNameError> {
                    Ok(Self(SqlRecords::new(Arc::clone(&self.0.pool), TableName::new(name)?)))
                }

                /// The SQL that creates this store's table, for a migration tool of your own.
                pub fn schema(&self) -> String {
                    self.0.schema()
                }

                /// Creates the table unless it exists, and checks that this user can write to it.
                /// Any number of instances may call this at once.
                ///
                /// # Errors
                ///
                /// If the database cannot be reached or is read-only, or the user lacks a privilege.
                pub async fn migrate(&self) -> Result<(), StoreError> {
                    self.0.migrate().await
                }
            }

            impl Store for $store {
                fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
                    Box::pin(self.0.insert(write))
                }

                fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
                    Box::pin(self.0.read(id))
                }

                fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
                    Box::pin(self.0.swap(expected, write))
                }

                fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
                    Box::pin(self.0.scan(scan))
                }

                fn transactions(&self) -> Option<Transactions> {
                    Some(Transactions(Arc::new(self.clone())))
                }
            }

            impl Transactor for $store {
                fn begin(&self, claimed: Bytes, marker: Write) -> StoreFuture<'_, Begun> {
                    Box::pin(self.0.begin(claimed, marker))
                }

                fn is_open(&self, id: RecordId) -> StoreFuture<'_, bool> {
                    Box::pin(self.0.is_open(id))
                }

                fn completion(
                    &self,
                    claimed: Bytes,
                    done: Write,
                ) -> Result<CompletionStatement, StoreError> {
                    Ok(self.0.completion(&claimed, done))
                }

                fn announce(&self, id: RecordId) -> Option<Box<dyn Send>> {
                    <$database>::IS_EMBEDDED.then(|| Box::new(self.0.pool.open(id)) as _)
                }

                fn turns(&self) -> Arc<tokio::sync::Semaphore> {
                    Arc::clone(&self.0.pool.turns)
                }

                fn max_open(&self) -> usize {
                    self.0.pool.max_transactions
                }

                fn max_wait(&self) -> std::time::Duration {
                    self.0.pool.pool().options().get_acquire_timeout()
                }

                fn recall(&self, claim: &Write) -> bool {
                    self.0.batcher.recall(claim)
                }

                fn connection_type(&self) -> std::any::TypeId {
                    std::any::TypeId::of::<<$database as sqlx::Database>::Connection>()
                }
            }

            impl fmt::Debug for $store {
                fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                    f.debug_struct(stringify!($store))
                        .field("table", &format_args!("{}", self.0.table))
                        .finish_non_exhaustive()
                }
            }
        };
    };
}

pub(super) use sql_store;
