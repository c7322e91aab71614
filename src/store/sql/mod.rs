//! The SQL stores, written once over a [`Dialect`](dialect::Dialect).

mod acquire;
mod backoff;
mod batch;
mod dialect;
mod driver;
mod failure;
mod insert;
mod migrate;
#[cfg(feature = "mysql")]
mod mysql;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod public;
mod purge;
mod records;
mod scan;
mod session;
#[cfg(feature = "sqlite")]
mod sqlite;
mod table;
mod transacting;
mod transaction;

#[cfg(feature = "mysql")]
pub use mysql::MySqlStore;
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use table::TableNameError;
