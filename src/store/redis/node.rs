//! A server that holds records, and the one or two connections to it.

use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Value};

use super::Task;
use super::endpoint::Endpoint;
use super::link::Link;
use super::replication::{Acks, Replicator};
use super::server::{self, Role};
use crate::store::StoreError;

/// The settings that every node of a store shares.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) response_timeout: Duration,
    pub(super) acks: Acks,
}

pub(super) struct Node {
    link: Arc<Link>,
    replicator: Option<Replicator>,
    _check: Option<Task>,
}

impl Node {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, role: Role, settings: Settings) -> Self {
        let Settings { response_timeout, acks } = settings;
        let replicator = (acks.replicas > 0).then(|| {
            let link = Link::open(endpoint.clone(), role, response_timeout + acks.timeout);
            Replicator::start(link, acks)
        });
        let link = Arc::new(Link::open(endpoint, role, response_timeout));
        Self { link, replicator, _check: None }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.link.endpoint()
    }

    /// Waits for the first attempt to connect, and warns if the server can evict records.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        check_eviction(&self.link).await?;
        if let Some(replicator) = &self.replicator {
            replicator.link.connection().await?;
        }
        Ok(())
    }

    /// Gives the warning of [`check`](Self::check) in the background, once the server answers.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) fn check_later(self) -> Self {
        let link = Arc::clone(&self.link);
        let check = Task::spawn(async move {
            while check_eviction(&link).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Self { _check: Some(check), ..self }
    }

    /// Sends commands of a scan. Gives the connection's number, and each reply.
    pub(super) async fn exchange(
        &self,
        commands: Vec<Cmd>,
    ) -> Result<(u64, Vec<Value>), StoreError> {
        self.link.exchange(commands).await
    }

    pub(super) async fn send(&self, command: &Cmd, is_claim: bool) -> Result<Value, StoreError> {
        match &self.replicator {
            Some(replicator) if is_claim => replicator.send(vec![command.clone()]).await,
            _ => self.link.send(command).await,
        }
    }
}

#[cfg(feature = "redis-cluster")]
impl Node {
    /// Sends a command for a slot that this node is still taking over.
    pub(super) async fn send_asking(
        &self,
        command: &Cmd,
        is_claim: bool,
    ) -> Result<Value, StoreError> {
        let commands = vec![redis::cmd("ASKING"), command.clone()];
        match &self.replicator {
            Some(replicator) if is_claim => replicator.send(commands).await,
            _ => self.link.exchange(commands).await?.1.pop().ok_or_else(super::failure::unreadable),
        }
    }

    pub(super) fn is_down(&self) -> bool {
        self.link.is_down()
    }
}

async fn check_eviction(link: &Link) -> Result<(), StoreError> {
    let settings = link.send(&server::memory_settings()).await?;
    server::warn_of_eviction(&link.endpoint().to_string(), settings);
    Ok(())
}
