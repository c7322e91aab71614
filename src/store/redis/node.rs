//! A server that holds records, and the connections to it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::{Cmd, Value};
use tokio::time::Instant;

use super::endpoint::Endpoint;
use super::handshake::{LinkNeeds, ServerRole};
use super::link::Link;
use super::replication::Replicator;
use super::runtimes::until;
use super::session::RedisSession;
use super::settings::RedisSettings;
use super::watch::{KnownServers, ServerWatch};
use super::{failure, large};
use crate::store::StoreError;

/// What decides on the way that a command is sent.
#[derive(Clone, Copy, Default)]
pub(super) struct CallLoad {
    pub(super) starts_run: bool,
    pub(super) waits_for_replicas: bool,
    /// It is for a slot that a cluster's node is still taking over.
    pub(super) is_asking: bool,
    /// The bytes of the values that it carries, or is expected to get.
    pub(super) size: usize,
}

pub(super) struct Node {
    role: ServerRole,
    small: Lane,
    /// Opened for the first large value, so that those never hold up the small ones.
    large: OnceLock<Lane>,
    pub(super) watch: Arc<ServerWatch>,
}

/// A connection, and another for claims if those wait for replicas.
struct Lane {
    link: Link,
    replicator: Option<Replicator>,
}

impl Lane {
    fn open(endpoint: &Endpoint, role: ServerRole, watch: &Arc<ServerWatch>) -> Self {
        let RedisSettings { response_timeout, replica_acks, replica_timeout, .. } = *watch.settings;
        let open = |waits_for_replicas, timeout| {
            let needs = LinkNeeds { role, waits_for_replicas, watch: Arc::clone(watch) };
            Link::open(endpoint.clone(), Some(needs), timeout)
        };
        let replicator = (replica_acks > 0).then(|| {
            Replicator::start(open(true, response_timeout + replica_timeout), Arc::clone(watch))
        });
        Self { link: open(false, response_timeout), replicator }
    }

    fn is_down(&self) -> bool {
        self.link.is_down() || self.replicator.as_ref().is_some_and(|it| it.link.is_down())
    }
}

impl Node {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: &Endpoint, role: ServerRole, servers: &KnownServers) -> Arc<Self> {
        let watch = servers.watch(endpoint.to_string());
        #[cfg(feature = "redis-cluster")]
        if let ServerRole::Member(probe) = role {
            watch.place_canary(probe);
        }
        let small = Lane::open(endpoint, role, &watch);
        Arc::new(Self { role, small, large: OnceLock::new(), watch })
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.small.link.endpoint()
    }

    /// The connection for small values.
    pub(super) async fn session(&self) -> Result<Arc<RedisSession>, StoreError> {
        self.small.link.session().await
    }

    /// Waits for the first attempt to connect, and fails if the server can evict records.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        if let Some(replicator) = &self.small.replicator {
            replicator.link.session().await?;
        }
        self.session().await?;
        self.watch.rule_out_eviction()
    }

    pub(super) async fn send(&self, command: &Cmd, load: CallLoad) -> Result<Value, StoreError> {
        let Lane { link, replicator } = self.lane(load);
        let commands = || {
            let asking = load.is_asking.then(|| redis::cmd("ASKING"));
            asking.into_iter().chain([command.clone()]).collect()
        };
        if let Some(replicator) = replicator.as_ref().filter(|_| load.waits_for_replicas) {
            return replicator.send(commands(), load.starts_run).await;
        }
        let session = link.session().await?;
        if load.starts_run {
            self.watch.admit_claim()?;
        }
        if load.is_asking {
            let mut replies = Box::pin(session.exchange(commands())).await?;
            return replies.pop().ok_or_else(failure::unreadable);
        }
        session.send(command).await
    }

    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn is_down(&self) -> bool {
        self.small.link.is_down()
    }

    /// A server that takes no further connection still gets its large values.
    fn lane(&self, load: CallLoad) -> &Lane {
        if !large::is_large(load.size) || self.small.is_down() {
            return &self.small;
        }
        let open = || Lane::open(self.endpoint(), self.role, &self.watch);
        Some(self.large.get_or_init(open)).filter(|lane| !lane.is_down()).unwrap_or(&self.small)
    }
}

/// Checks the nodes until `enough` have passed, or no longer can, and then gives the others `grace`
/// to show what they are. Gives those that have not passed, with the silent ones last.
pub(super) async fn check_all(
    nodes: &[Arc<Node>],
    enough: usize,
    grace: Duration,
) -> Vec<(Arc<Node>, StoreError)> {
    let mut checks = FuturesUnordered::new();
    for node in nodes {
        checks.push(async move { (node, node.check().await) });
    }
    let (mut silent, mut failed, mut deadline) = (nodes.to_vec(), Vec::new(), None);
    while let Some((node, checked)) = until(deadline, checks.next()).await {
        silent.retain(|other| !Arc::ptr_eq(other, node));
        failed.extend(checked.err().map(|error| (Arc::clone(node), error)));
        let passed = nodes.len() - silent.len() - failed.len();
        if passed >= enough || passed + silent.len() < enough {
            deadline.get_or_insert(Instant::now() + grace);
        }
    }
    failed.extend(silent.iter().map(|node| (Arc::clone(node), failure::silent(node.endpoint()))));
    failed
}
