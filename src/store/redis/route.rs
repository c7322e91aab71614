//! How a command finds the server that holds its key.

use std::fmt;
use std::sync::Arc;

use redis::{Cmd, Value};

#[cfg(feature = "redis-cluster")]
use super::cluster::slots::SlotRange;
use super::command::RedisKey;
use super::endpoint::RedisShard;
use super::node::{CallLoad, Node};
use super::own::OwnConnection;
use crate::store::{StoreError, StoreErrorKind};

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
        #[cfg(feature = "redis-cluster")]
        let of_ranges = |(layout, ranges): (u64, Vec<SlotRange>)| {
            (layout, ranges.iter().map(SlotRange::shard).collect())
        };
        match self {
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.shards().await.map(of_ranges),
            #[cfg(feature = "redis-cluster")]
            Self::OwnConnection(own) if own.is_cluster() => own.shards().await.map(of_ranges),
            _ => Ok((0, vec![RedisShard::Any])),
        }
    }

    /// Sends commands of a scan to one primary. Gives each reply, after a number for the connection if it is
    /// the store's own.
    pub(super) async fn exchange(
        &self,
        shard: &RedisShard,
        commands: Vec<Cmd>,
    ) -> Result<(Option<u64>, Vec<Value>), StoreError> {
        let node = match self {
            Self::Single(node) => Arc::clone(node),
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary()?,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => match shard {
                RedisShard::Of(_, address) => cluster.node(address.clone()),
                RedisShard::Any => return Err(super::failure::unreadable()),
            },
            Self::OwnConnection(connection) => {
                return Ok((None, connection.exchange(shard, commands).await?));
            }
        };
        let session = node.session().await?;
        if session.hangs_up {
            let message = "the proxy in front of Redis has no SCAN, so records cannot be listed";
            return Err(StoreError::new(StoreErrorKind::Unsupported, message));
        }
        Ok((Some(session.number), session.exchange(commands).await?))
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
