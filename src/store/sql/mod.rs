//! The SQL stores, written once over a [`Dialect`](dialect::Dialect).

mod acquire;
mod dialect;
mod failure;
#[cfg(feature = "mysql")]
mod mysql;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod public;
mod purge;
mod records;
#[cfg(feature = "sqlite")]
mod sqlite;
mod table;
mod transaction;

#[cfg(feature = "mysql")]
pub use mysql::MySqlStore;
#[cfg(feature = "postgres")]
pub use postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteStore;
pub use table::TableNameError;
