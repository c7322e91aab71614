//! A connection that the application has opened itself.

use redis::aio::{ConnectionManager, MultiplexedConnection};
use redis::{Cmd, RedisResult, Value};

use super::route::Shard;
use super::{failure, pipeline};
use crate::store::{StoreError, StoreFuture};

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
        #[cfg(feature = "redis-cluster")]
        fn as_cluster(&self) -> Option<&redis::cluster_async::ClusterConnection> {
            None
        }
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
    fn as_cluster(&self) -> Option<&Self> {
        Some(self)
    }
}

/// A [`RedisConnection`] of any type. The server's errors are replies.
pub(super) trait Own: Send + Sync {
    fn send<'a>(&'a self, command: &'a Cmd) -> StoreFuture<'a, Value>;

    /// Sends commands to one primary, and gives each reply.
    fn exchange<'a>(&'a self, shard: &'a Shard, commands: Vec<Cmd>) -> StoreFuture<'a, Vec<Value>>;

    /// A cluster's connection sends a command again by itself after a connection broke.
    fn is_cluster(&self) -> bool;
}

impl<C: RedisConnection> Own for C {
    fn send<'a>(&'a self, command: &'a Cmd) -> StoreFuture<'a, Value> {
        Box::pin(async { as_reply(self.clone().req_packed_command(command).await) })
    }

    fn exchange<'a>(
        &'a self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] shard: &'a Shard,
        commands: Vec<Cmd>,
    ) -> StoreFuture<'a, Vec<Value>> {
        #[cfg(feature = "redis-cluster")]
        if let (Some(cluster), &Shard::Of(slot, _)) = (self.as_cluster(), shard) {
            use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
            let send = move |command| async move {
                let node = SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master));
                as_reply(
                    cluster.clone().route_command(command, RoutingInfo::SingleNode(node)).await,
                )
            };
            return Box::pin(futures_util::future::try_join_all(commands.into_iter().map(send)));
        }
        Box::pin(async { pipeline::exchange(&mut self.clone(), commands).await })
    }

    fn is_cluster(&self) -> bool {
        #[cfg(feature = "redis-cluster")]
        if self.as_cluster().is_some() {
            return true;
        }
        false
    }
}

/// Some connections report the server's error as their own.
fn as_reply(result: RedisResult<Value>) -> Result<Value, StoreError> {
    result.or_else(|error| match error.clone().into_server_errors().as_deref() {
        Some([(_, reply)]) => Ok(Value::ServerError(reply.clone())),
        _ => Err(failure::unanswered(error)),
    })
}
