//! A connection that the application has opened itself.

use redis::aio::{ConnectionLike, ConnectionManager, MultiplexedConnection};
use redis::{Cmd, RedisFuture, Value};

use super::failure;
use crate::store::StoreError;

/// A connection of the `redis` crate that [`RedisStore::from_connection`] takes.
///
/// Needs the feature `redis`.
///
/// It is implemented for `ConnectionManager`, `MultiplexedConnection` and, with the
/// `redis-cluster` feature, `ClusterConnection`. The trait is sealed.
///
/// [`RedisStore::from_connection`]: super::RedisStore::from_connection
pub trait RedisConnection: sealed::Sealed {}

mod sealed {
    pub trait Sealed: redis::aio::ConnectionLike + Clone + Send + Sync + 'static {
        /// Whether it sends a command again by itself after a connection broke.
        const RESENDS: bool = false;
    }
}

impl RedisConnection for MultiplexedConnection {}
impl sealed::Sealed for MultiplexedConnection {}

impl RedisConnection for ConnectionManager {}
impl sealed::Sealed for ConnectionManager {}

#[cfg(feature = "redis-cluster")]
impl RedisConnection for redis::cluster_async::ClusterConnection {}
#[cfg(feature = "redis-cluster")]
impl sealed::Sealed for redis::cluster_async::ClusterConnection {
    const RESENDS: bool = true;
}

/// A [`RedisConnection`] of any type.
pub(super) trait Own: Send + Sync {
    fn request<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value>;

    fn resends(&self) -> bool;
}

impl<C: RedisConnection> Own for C {
    fn request<'a>(&'a self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        Box::pin(async { ConnectionLike::req_packed_command(&mut self.clone(), command).await })
    }

    fn resends(&self) -> bool {
        C::RESENDS
    }
}

impl dyn Own {
    /// Sends one command. The server's errors are replies, however the connection reports them.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, StoreError> {
        self.request(command).await.or_else(|error| {
            match error.clone().into_server_errors().as_deref() {
                Some([(_, reply)]) => Ok(Value::ServerError(reply.clone())),
                _ => Err(failure::unanswered(error)),
            }
        })
    }
}
