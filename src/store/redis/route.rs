//! How a command finds the server that holds its key.

use std::fmt;
use std::sync::Arc;

use redis::{Cmd, Value};

use super::command::RedisKey;
use super::endpoint::RedisShard;
use super::node::{CallLoad, Node};
use super::own::OwnConnection;
use crate::store::StoreError;

pub(super) enum Route {
    Single(Arc<Node>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(super::sentinel::Sentinel),
    #[cfg(feature = "redis-cluster")]
    Cluster(super::cluster::Cluster),
    OwnConnection(Arc<OwnConnection>),
}

impl Route {
    /// Sends one command. The server's errors are replies.
    pub(super) async fn send(
        &self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] key: &RedisKey,
        command: &Cmd,
        load: CallLoad,
    ) -> Result<Value, StoreError> {
        match self {
            Self::Single(node) => node.send(command, load).await,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary()?.send(command, load).await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.send(key, command, load).await,
            Self::OwnConnection(connection) => connection.send(command, load).await,
        }
    }

    /// The primaries, and a number that changes when records move between them.
    pub(super) async fn shards(&self) -> Result<(u64, Vec<RedisShard>), StoreError> {
        match self {
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.shards().await,
            #[cfg(feature = "redis-cluster")]
            Self::OwnConnection(connection) if connection.is_cluster() => {
                let (reply, asked) = connection.ask_for_slots().await?;
                super::cluster::slots::shards(reply, &asked)
            }
            _ => Ok((0, vec![RedisShard::Only])),
        }
    }

    /// Sends commands to one primary. Gives each reply, after a number for the connection if it is
    /// the store's own.
    pub(super) async fn exchange(
        &self,
        shard: &RedisShard,
        commands: Vec<Cmd>,
    ) -> Result<(Option<u64>, Vec<Value>), StoreError> {
        let (number, replies) = match self {
            Self::Single(node) => node.exchange(commands).await?,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary()?.exchange(commands).await?,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => match shard {
                RedisShard::Of(_, address) => cluster.node(address).exchange(commands).await?,
                RedisShard::Only => return Err(super::failure::unreadable()),
            },
            Self::OwnConnection(connection) => {
                return Ok((None, connection.exchange(shard, commands).await?));
            }
        };
        Ok((Some(number), replies))
    }

    /// Whether an error reply can be to the second copy of a command whose first has landed.
    pub(super) fn resends(&self) -> bool {
        matches!(self, Self::OwnConnection(connection) if connection.is_cluster())
    }
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Single(node) => write!(f, "{}", node.endpoint()),
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => write!(f, "{}, by Sentinel", sentinel.primary().endpoint()),
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => write!(f, "the cluster of {}", cluster.seed()),
            Self::OwnConnection(_) => f.write_str("the application's connection"),
        }
    }
}
