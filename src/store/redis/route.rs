//! How a command finds the server that holds its key.

use std::fmt;

use redis::{Cmd, Value};

use super::command::Key;
use super::node::Node;
use super::own::Own;
use crate::store::StoreError;

pub(super) enum Route {
    Single(Node),
    #[cfg(feature = "redis-sentinel")]
    Sentinel(super::sentinel::Sentinel),
    #[cfg(feature = "redis-cluster")]
    Cluster(super::cluster::Cluster),
    Own(Box<dyn Own>),
}

impl Route {
    /// Sends one command. The server's errors are replies.
    pub(super) async fn send(
        &self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] key: &Key,
        command: &Cmd,
        is_claim: bool,
    ) -> Result<Value, StoreError> {
        match self {
            Self::Single(node) => node.send(command, is_claim).await,
            #[cfg(feature = "redis-sentinel")]
            Self::Sentinel(sentinel) => sentinel.send(command, is_claim).await,
            #[cfg(feature = "redis-cluster")]
            Self::Cluster(cluster) => cluster.send(key, command, is_claim).await,
            Self::Own(connection) => connection.send(command).await,
        }
    }

    /// Whether an error reply can be to the second copy of a command whose first has landed.
    pub(super) fn resends(&self) -> bool {
        matches!(self, Self::Own(connection) if connection.resends())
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
