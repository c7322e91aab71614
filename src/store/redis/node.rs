//! A server that holds records, and the connections to it.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::{Cmd, Value};

use super::endpoint::Endpoint;
use super::handshake::{self, Abilities, LinkNeeds, RedisSession, ServerRole};
use super::large;
use super::link::Link;
use super::replication::{Acks, Replicator};
use super::watch::{ServerWatch, Watches};
use crate::store::{StoreError, StoreErrorKind};

/// What every node of a store shares.
#[derive(Clone)]
pub(super) struct RedisSettings {
    pub(super) response_timeout: Duration,
    pub(super) acks: Acks,
    pub(super) watches: Arc<Watches>,
}

/// What decides on the connection that a command takes.
#[derive(Clone, Copy, Default)]
pub(super) struct CallLoad {
    pub(super) starts_run: bool,
    pub(super) waits_for_replicas: bool,
    /// The bytes of the values that it carries, or is expected to get.
    pub(super) size: usize,
}

pub(super) struct Node {
    role: ServerRole,
    settings: RedisSettings,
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
    fn open(
        endpoint: Endpoint,
        role: ServerRole,
        watch: &Arc<ServerWatch>,
        settings: &RedisSettings,
    ) -> Self {
        let RedisSettings { response_timeout, acks, .. } = *settings;
        let needs = |waits_for_replicas| {
            Some(LinkNeeds { role, waits_for_replicas, watch: Arc::clone(watch) })
        };
        let replicator = (acks.replicas > 0).then(|| {
            let link = Link::open(endpoint.clone(), needs(true), response_timeout + acks.timeout);
            Replicator::start(link, acks)
        });
        Self { link: Link::open(endpoint, needs(false), response_timeout), replicator }
    }

    async fn session(&self, load: CallLoad) -> Result<Arc<RedisSession>, StoreError> {
        let session = self.link.session().await?;
        if load.starts_run {
            session.admit_claim()?;
        }
        Ok(session)
    }

    fn is_down(&self) -> bool {
        self.link.is_down() || self.replicator.as_ref().is_some_and(|it| it.link.is_down())
    }
}

impl Node {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, role: ServerRole, settings: &RedisSettings) -> Self {
        let watch = settings.watches.of(endpoint.to_string());
        #[cfg(feature = "redis-cluster")]
        if let ServerRole::Member(probe) = role {
            watch.place_canary(probe);
        }
        let small = Lane::open(endpoint, role, &watch, settings);
        Self { role, settings: settings.clone(), small, large: OnceLock::new(), watch }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.small.link.endpoint()
    }

    /// Waits for the first attempt to connect, and fails if the server can evict records.
    pub(super) async fn check(&self) -> Result<Abilities, StoreError> {
        if let Some(replicator) = &self.small.replicator {
            replicator.link.session().await?;
        }
        let session = self.small.link.session().await?;
        self.watch.rule_out_eviction()?;
        if session.hides_role {
            handshake::warn_of_hidden_role(&self.endpoint().to_string());
        }
        Ok(session.abilities)
    }

    pub(super) async fn send(&self, command: &Cmd, load: CallLoad) -> Result<Value, StoreError> {
        let lane = self.lane(load);
        match &lane.replicator {
            Some(replicator) if load.waits_for_replicas => {
                replicator.send(vec![command.clone()], load.starts_run).await
            }
            _ => lane.link.send(&*lane.session(load).await?, command).await,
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

    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn is_down(&self) -> bool {
        self.small.link.is_down()
    }

    /// A server that takes no further connection still gets its large values.
    fn lane(&self, load: CallLoad) -> &Lane {
        if !large::is_large(load.size) || self.small.is_down() {
            return &self.small;
        }
        let open = || Lane::open(self.endpoint().clone(), self.role, &self.watch, &self.settings);
        Some(self.large.get_or_init(open)).filter(|lane| !lane.is_down()).unwrap_or(&self.small)
    }

    /// Sends a command for a slot that this node is still taking over.
    #[cfg(feature = "redis-cluster")]
    pub(super) async fn send_asking(
        &self,
        command: &Cmd,
        load: CallLoad,
    ) -> Result<Value, StoreError> {
        let (lane, commands) = (self.lane(load), vec![redis::cmd("ASKING"), command.clone()]);
        if let Some(replicator) = lane.replicator.as_ref().filter(|_| load.waits_for_replicas) {
            return replicator.send(commands, load.starts_run).await;
        }
        let session = lane.session(load).await?;
        lane.link.exchange(&session, commands).await?.pop().ok_or_else(super::failure::unreadable)
    }
}
