//! How a command finds the server that holds its key.

use std::fmt;
use std::sync::Arc;

use redis::{Cmd, Value};

use super::command::Key;
use super::node::{Load, Node};
use super::own::Own;
use crate::store::StoreError;

pub(super) enum Route {
    Single(Arc<Node>),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(super::sentinel::Sentinel),
    #[cfg(feature = "redis-cluster")]
    Cluster(super::cluster::Cluster),
    Own(Arc<Own>),
}

/// A primary that a scan walks.
pub(super) enum Shard {
    Only,
    /// A cluster's node, by its first slot and its address.
    #[cfg(feature = "redis-cluster")]
    Of(u16, super::endpoint::Address),
}

impl Route {
    /// Sends one command. The server's errors are replies.
    pub(super) async fn send(
        &self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] key: &Key,
        command: &Cmd,
        load: Load,
    ) -> Result<Value, StoreError> {
        match self {
            Self::Single(node) => node.send(command, load).await,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary()?.send(command, load).await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.send(key, command, load).await,
            Self::Own(connection) => connection.send(command).await,
        }
    }

    /// The node that holds every record, if the store's own connections lead to just one.
    pub(super) fn only_node(&self) -> Result<Option<Arc<Node>>, StoreError> {
        match self {
            Self::Single(node) => Ok(Some(Arc::clone(node))),
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary().map(Some),
            _ => Ok(None),
        }
    }

    /// The primaries, and a number that changes when records move between them.
    pub(super) async fn shards(&self) -> Result<(u64, Vec<Shard>), StoreError> {
        match self {
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.shards().await,
            #[cfg(feature = "redis-cluster")]
            Self::Own(connection) if connection.is_cluster() => {
                use super::cluster::slots;
                // The connection finds a node by its slot, so a host that is left out stays out.
                let asked = super::endpoint::Address::Tcp(String::new(), 0);
                slots::shards(connection.send(&slots::question()).await?, &asked)
            }
            _ => Ok((0, vec![Shard::Only])),
        }
    }

    /// Sends commands to one primary. Gives each reply, after a number for the connection if it is
    /// the store's own.
    pub(super) async fn exchange(
        &self,
        shard: &Shard,
        commands: Vec<Cmd>,
    ) -> Result<(Option<u64>, Vec<Value>), StoreError> {
        let (number, replies) = match self {
            Self::Single(node) => node.exchange(commands).await?,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.usable_primary()?.exchange(commands).await?,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => match shard {
                Shard::Of(_, address) => cluster.node(address).exchange(commands).await?,
                Shard::Only => return Err(super::failure::unreadable()),
            },
            Self::Own(connection) => {
                return Ok((None, connection.exchange(shard, commands).await?));
            }
        };
        Ok((Some(number), replies))
    }

    /// Whether an error reply can be to the second copy of a command whose first has landed.
    pub(super) fn resends(&self) -> bool {
        matches!(self, Self::Own(connection) if connection.is_cluster())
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
            Self::Own(_) => f.write_str("the application's connection"),
        }
    }
}
