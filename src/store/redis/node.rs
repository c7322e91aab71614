//! A server that holds records, and the connections to it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::{Cmd, Value};

use super::batch::Batcher;
use super::endpoint::Endpoint;
use super::eviction::Eviction;
use super::large;
use super::link::Link;
use super::replication::{Acks, Replicator};
use super::server::{self, Abilities, Needs, Role};
use crate::store::{StoreError, StoreErrorKind};

/// The settings that every node of a store shares.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) response_timeout: Duration,
    pub(super) acks: Acks,
}

/// What decides on the connection that a command takes.
#[derive(Clone, Copy, Default)]
pub(super) struct Load {
    pub(super) starts_run: bool,
    pub(super) waits_for_replicas: bool,
    /// The bytes of the values that it carries, or is expected to get.
    pub(super) size: usize,
}

pub(super) struct Node {
    role: Role,
    settings: Settings,
    small: Lane,
    /// Opened for the first large value, so that those never hold up the small ones.
    large: OnceLock<Lane>,
    batcher: Option<Batcher>,
    eviction: Arc<Eviction>,
    _eviction_watch: super::Task,
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    late_check: OnceLock<super::Task>,
}

/// A connection, and another for claims if those wait for replicas.
struct Lane {
    link: Arc<Link>,
    replicator: Option<Replicator>,
}

impl Lane {
    fn open(endpoint: Endpoint, role: Role, settings: Settings) -> Self {
        let Settings { response_timeout, acks } = settings;
        let replicator = (acks.replicas > 0).then(|| {
            let needs = Needs { role, waits_for_replicas: true };
            let link = Link::open(endpoint.clone(), needs, response_timeout + acks.timeout);
            Replicator::start(link, acks)
        });
        Self { link: Arc::new(Link::open(endpoint, role, response_timeout)), replicator }
    }

    fn is_down(&self) -> bool {
        self.link.is_down() || self.replicator.as_ref().is_some_and(|it| it.link.is_down())
    }
}

impl Node {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, role: Role, settings: Settings) -> Self {
        let small = Lane::open(endpoint, role, settings);
        // In a cluster a script's keys must share a slot, which two records almost never do.
        let batcher = (role == Role::Primary).then(|| Batcher::start(Arc::clone(&small.link)));
        let eviction = Arc::new(Eviction::default());
        let watch = Arc::clone(&eviction).watch(Arc::clone(&small.link));
        Self {
            role,
            settings,
            small,
            large: OnceLock::new(),
            batcher,
            eviction,
            _eviction_watch: super::Task::spawn(watch),
            #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
            late_check: OnceLock::new(),
        }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.small.link.endpoint()
    }

    /// Waits for the first attempt to connect, and warns of what the server may do wrong.
    pub(super) async fn check(&self) -> Result<Abilities, StoreError> {
        if let Some(replicator) = &self.small.replicator {
            replicator.link.session().await?;
        }
        warn_of_risks(&self.small.link, self.role, &self.eviction).await
    }

    /// Gives the warnings of [`check`](Self::check) in the background, once the server answers.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn check_later(&self) {
        let (link, role) = (Arc::clone(&self.small.link), self.role);
        let eviction = Arc::clone(&self.eviction);
        let check = super::Task::spawn(async move {
            while warn_of_risks(&link, role, &eviction).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        self.late_check.get_or_init(|| check);
    }

    pub(super) async fn send(&self, command: &Cmd, load: Load) -> Result<Value, StoreError> {
        if let Some(full) = load.starts_run.then(|| self.eviction.refusal()).flatten() {
            return Ok(full);
        }
        let lane = self.lane(load);
        match &lane.replicator {
            Some(replicator) if load.waits_for_replicas => {
                replicator.send(vec![command.clone()]).await
            }
            _ => lane.link.send(command).await,
        }
    }

    /// Sends commands of a scan. Gives the connection's number, and each reply.
    pub(super) async fn exchange(
        &self,
        commands: Vec<Cmd>,
    ) -> Result<(u64, Vec<Value>), StoreError> {
        let link = &self.small.link;
        let session = link.session().await?;
        if session.hangs_up {
            let message = "the proxy in front of Redis has no SCAN, so records cannot be listed";
            return Err(StoreError::new(StoreErrorKind::Unsupported, message));
        }
        Ok((session.number, link.exchange(&session, commands).await?))
    }

    /// The queue for swaps that can share a call, if this server takes those.
    pub(super) fn batcher(&self) -> Option<&Batcher> {
        self.batcher.as_ref().filter(|_| self.small.link.swaps_together())
    }

    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn is_down(&self) -> bool {
        self.small.link.is_down()
    }

    /// A server that takes no further connection still gets its large values.
    fn lane(&self, load: Load) -> &Lane {
        if !large::is_large(load.size) || self.small.is_down() {
            return &self.small;
        }
        let open = || Lane::open(self.endpoint().clone(), self.role, self.settings);
        Some(self.large.get_or_init(open)).filter(|lane| !lane.is_down()).unwrap_or(&self.small)
    }

    /// Sends a command for a slot that this node is still taking over.
    #[cfg(feature = "redis-cluster")]
    pub(super) async fn send_asking(&self, command: &Cmd, load: Load) -> Result<Value, StoreError> {
        if let Some(full) = load.starts_run.then(|| self.eviction.refusal()).flatten() {
            return Ok(full);
        }
        let (lane, commands) = (self.lane(load), vec![redis::cmd("ASKING"), command.clone()]);
        if let Some(replicator) = lane.replicator.as_ref().filter(|_| load.waits_for_replicas) {
            return replicator.send(commands).await;
        }
        let session = lane.link.session().await?;
        lane.link.exchange(&session, commands).await?.pop().ok_or_else(super::failure::unreadable)
    }
}

async fn warn_of_risks(
    link: &Link,
    role: Role,
    eviction: &Eviction,
) -> Result<Abilities, StoreError> {
    let (session, server) = (link.session().await?, link.endpoint().to_string());
    if !session.hangs_up {
        eviction.note(&server, link.send(&Eviction::question()).await?);
    }
    if role == Role::Primary && session.role.is_none() {
        server::warn_of_hidden_role(&server);
    }
    Ok(session.abilities)
}
