//! Records in Redis or Valkey. Each file uses only those that are listed before it.

mod failure;

mod command;
mod credentials;
mod info;
mod large;
mod runtimes;
mod settings;
#[cfg(feature = "redis-tls")]
mod tls;

mod endpoint;
mod watch;

mod checkup;

mod session;

mod handshake;

mod link;

mod replication;

mod node;

#[cfg(feature = "redis-cluster")]
mod cluster;
#[cfg(feature = "redis-sentinel")]
mod sentinel;

mod own;

mod route;

mod operations;

mod scan;

mod store;

mod quorum;

#[cfg(all(test, any(feature = "redis-cluster", feature = "redis-sentinel")))]
#[allow(dead_code, reason = "each of the two features uses a part")]
mod replies;

pub use credentials::RedisCredentials;
pub use own::RedisConnection;
pub use quorum::RedisQuorum;
pub use store::{RedisStore, RedisStoreBuilder};
