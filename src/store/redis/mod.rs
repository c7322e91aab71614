//! Records in Redis or Valkey.

mod builder;
#[cfg(feature = "redis-cluster")]
mod cluster;
mod command;
mod endpoint;
mod failure;
mod link;
mod node;
mod own;
mod pipeline;
mod quorum;
mod replication;
mod route;
mod scan;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod server;
mod store;
#[cfg(feature = "redis-tls")]
mod tls;

pub use builder::RedisStoreBuilder;
pub use own::RedisConnection;
pub use quorum::RedisQuorum;
pub use store::RedisStore;

use tokio::task::AbortHandle;

/// A background task that ends with its handle.
struct Task(AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    fn stop(&self) {
        self.0.abort();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.stop();
    }
}
