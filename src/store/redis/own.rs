//! A connection that the application has opened itself.

use futures_util::future::try_join_all;
use redis::aio::{ConnectionManager, MultiplexedConnection};
use redis::{Cmd, RedisResult, Value};

use super::eviction::Eviction;
use super::identity::{Question, ROLE_LASTS, RoleWatch};
use super::route::Shard;
use super::server::{self, Abilities, Role};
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

const NAME: &str = "the application's connection";

/// The application's connection, whose server has passed the checks.
pub(super) struct Own {
    connection: Box<dyn Connection>,
    role: Option<RoleWatch>,
}

impl Own {
    pub(super) async fn check(
        connection: impl RedisConnection,
    ) -> Result<(Self, Abilities), StoreError> {
        let connection: Box<dyn Connection> = Box::new(connection);
        // A cluster's connection answers for each of its nodes.
        match connection.send(&Eviction::question()).await? {
            Value::Map(nodes) => {
                nodes.into_iter().for_each(|(_, reply)| Eviction::default().note(NAME, reply));
            }
            reply => Eviction::default().note(NAME, reply),
        }
        let role = match connection.is_cluster() {
            #[cfg(feature = "redis-cluster")]
            true => Role::Member(super::command::PROBE),
            _ => Role::Primary,
        };
        let mut identity = None;
        for question in Question::IN_ORDER {
            if role == Role::Primary && identity.is_none() {
                identity = question.read(&connection.send(&question.command()).await?);
            }
        }
        let any = &*connection;
        let exchange = |commands: Vec<Cmd>| {
            try_join_all(
                commands.into_iter().map(move |command| async move { any.send(&command).await }),
            )
        };
        let abilities = server::check(role.into(), identity, exchange).await?;
        if role == Role::Primary && identity.is_none() {
            server::warn_of_hidden_role(NAME);
        }
        let role = identity.map(|identity| RoleWatch::new(identity.question));
        Ok((Self { connection, role }, abilities))
    }

    /// Sends one command. With no task to watch the server's role, a call asks when that is due.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, StoreError> {
        if let Some(role) = self.role.as_ref().filter(|role| role.is_older_than(ROLE_LASTS)) {
            let ask = |question| async move { self.connection.send(&question).await };
            Box::pin(role.confirm(ask)).await?;
        }
        self.connection.send(command).await
    }

    /// Sends commands to one primary, and gives each reply.
    pub(super) async fn exchange(
        &self,
        shard: &Shard,
        commands: Vec<Cmd>,
    ) -> Result<Vec<Value>, StoreError> {
        self.connection.exchange(shard, commands).await
    }

    /// A cluster's connection sends a command again by itself after a connection broke.
    pub(super) fn is_cluster(&self) -> bool {
        self.connection.is_cluster()
    }
}

/// A [`RedisConnection`] of any type. The server's errors are replies.
trait Connection: Send + Sync {
    fn send<'a>(&'a self, command: &'a Cmd) -> StoreFuture<'a, Value>;

    fn exchange<'a>(&'a self, shard: &'a Shard, commands: Vec<Cmd>) -> StoreFuture<'a, Vec<Value>>;

    fn is_cluster(&self) -> bool;
}

impl<C: RedisConnection> Connection for C {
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
            return Box::pin(try_join_all(commands.into_iter().map(send)));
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
