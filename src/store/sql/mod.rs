//! The SQL stores, written once over a [`Dialect`](dialect::Dialect).

mod acquire;
mod batch;
mod dialect;
mod driver;
mod failure;
mod migrate;
#[cfg(feature = "mysql")]
mod mysql;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod purge;
mod records;
mod scan;
#[cfg(feature = "sqlite")]
mod sqlite;
mod store;
mod table;
mod transaction;

#[cfg(feature = "mysql")]
pub use mysql::MySqlStore;
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use table::TableNameError;
