//! A server that holds records, and the one or two connections to it.

use std::time::Duration;

use redis::{Cmd, Value};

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
    link: Link,
    replicator: Option<Replicator>,
}

impl Node {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, role: Role, settings: Settings) -> Self {
        let Settings { response_timeout, acks } = settings;
        let replicator = (acks.replicas > 0).then(|| {
            let link = Link::open(endpoint.clone(), role, response_timeout + acks.timeout);
            Replicator::start(link, acks)
        });
        Self { link: Link::open(endpoint, role, response_timeout), replicator }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        self.link.endpoint()
    }

    /// Waits for the first attempt to connect, and warns if the server can evict records.
    pub(super) async fn check(&self) -> Result<(), StoreError> {
        let settings = self.link.send(&server::memory_settings()).await?;
        server::warn_of_eviction(&self.endpoint().to_string(), settings);
        if let Some(replicator) = &self.replicator {
            replicator.link.connection().await?;
        }
        Ok(())
    }

    pub(super) async fn send(&self, command: &Cmd, is_claim: bool) -> Result<Value, StoreError> {
        match &self.replicator {
            Some(replicator) if is_claim => replicator.send(vec![command.clone()]).await,
            _ => self.link.send(command).await,
        }
    }
}
