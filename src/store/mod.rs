//! Where records are kept.

#[cfg(feature = "testing")]
pub mod conformance;
mod contract;
#[cfg(feature = "encryption")]
pub(crate) mod encrypted;
mod error;
pub(crate) mod id;
mod lock_store;
mod losses;
mod memory;
#[cfg(feature = "redis")]
mod redis;
mod scan;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql;
pub(crate) mod transaction;
mod write;

pub use contract::Store;
pub use error::{StoreError, StoreErrorKind};
pub use lock_store::LockStore;
#[doc(hidden)]
pub use losses::Losses;
pub(crate) use losses::Restorer;
pub use memory::MemoryStore;
#[cfg(feature = "redis")]
pub use redis::{RedisConnection, RedisCredentials, RedisQuorum, RedisStore, RedisStoreBuilder};
pub use scan::{Page, Scan};
#[cfg(feature = "mysql")]
pub use sql::MySqlStore;
#[cfg(feature = "postgres")]
pub use sql::PostgresStore;
#[cfg(feature = "sqlite")]
pub use sql::SqliteStore;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use sql::TableNameError;
pub use write::{Entry, StoreFuture, Write, Written};
pub(crate) use write::{Role, millis};
