//! Records in Redis or Valkey.

mod batch;
mod builder;
#[cfg(feature = "redis-cluster")]
mod cluster;
mod command;
mod connect;
mod credentials;
mod endpoint;
mod eviction;
mod failure;
mod handshake;
mod identity;
mod large;
mod link;
mod node;
mod operations;
mod own;
mod pipeline;
mod quorum;
mod replication;
#[cfg(all(test, any(feature = "redis-cluster", feature = "redis-sentinel")))]
#[allow(dead_code, reason = "each of the two features uses a part")]
mod replies;
mod route;
mod runtimes;
mod scan;
mod script;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod server;
mod store;
#[cfg(feature = "redis-tls")]
mod tls;

pub use builder::RedisStoreBuilder;
pub use credentials::RedisCredentials;
pub use own::RedisConnection;
pub use quorum::RedisQuorum;
pub use store::RedisStore;

use std::future::poll_fn;
use std::task::Poll;

use tokio::task::AbortHandle;

/// A background task that ends with its handle.
struct Task(AbortHandle);

impl Task {
    fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    /// It ends with its runtime, too.
    fn has_ended(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Lets the tasks that are ready run first. Tokio's `yield_now` would wait for a poll of the sockets.
async fn give_way() {
    let mut has_given_way = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_given_way, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
