//! The store's three operations, as Redis commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use redis::{Cmd, Value};

use super::command::{self, Key};
use super::failure;
use super::large::{self, Budget, Sizes};
use super::node::Load;
use super::route::Route;
use super::script::Naming;
use super::server::Abilities;
use crate::RecordId;
use crate::store::{Entry, StoreError, StoreErrorKind, Write, Written};

/// A store as one runtime has it.
pub(super) struct Operations {
    pub(super) route: Route,
    waits_for_replicas: bool,
    /// Set once a server has shown that it lacks `SET NX GET`.
    inserts_by_script: AtomicBool,
    budget: Budget,
    sizes: Arc<Sizes>,
}

impl Operations {
    pub(super) fn new(
        route: Route,
        abilities: Abilities,
        waits_for_replicas: bool,
        sizes: Arc<Sizes>,
    ) -> Self {
        let inserts_by_script = abilities.inserts_by_script.into();
        Self { route, waits_for_replicas, inserts_by_script, budget: Budget::default(), sizes }
    }

    pub(super) async fn insert(&self, write: &Write) -> Result<Written, StoreError> {
        let (key, load) = (Key::new(write.id), self.load(write, 0));
        // Before the command is built, since that copies the value.
        let _room = self.budget.admit(load.size).await;
        let written = self.send_insert(&key, write, load).await;
        self.finish(&key, write, load, written).await
    }

    pub(super) async fn read(&self, id: RecordId) -> Result<Option<Entry>, StoreError> {
        let (key, load) = (Key::new(id), Load { size: self.sizes.expect(id), ..Load::default() });
        let _room = self.budget.admit(load.size).await;
        let entry = command::entry(self.script(&key, load, |by| command::read(by, &key)).await?)?;
        self.sizes.note(id, entry.as_ref().map_or(0, |entry| entry.value.len()));
        Ok(entry)
    }

    pub(super) async fn swap(
        &self,
        expected: &Bytes,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let load = self.load(write, expected.len());
        let can_share = !load.starts_run && !load.waits_for_replicas && !large::is_large(load.size);
        let node = if can_share { self.route.only_node()? } else { None };
        let batcher = node.as_ref().and_then(|node| node.batcher());
        let alone = batcher.and_then(|batcher| batcher.go_alone());
        if let (Some(batcher), None) = (batcher, &alone)
            && batcher.swap(expected.clone(), write.clone()).await?
        {
            return Ok(Written::Applied);
        }
        let (key, _room) = (Key::new(write.id), self.budget.admit(load.size).await);
        let written = self.send_swap(&key, expected, write, load).await;
        self.finish(&key, write, load, written).await
    }

    fn load(&self, write: &Write, expected: usize) -> Load {
        let size = (write.value.len() + expected).max(self.sizes.expect(write.id));
        self.sizes.note(write.id, write.value.len());
        let waits_for_replicas = self.waits_for_replicas && (write.is_claim || write.upholds_run);
        Load { starts_run: write.starts_run(), waits_for_replicas, size }
    }

    async fn script(
        &self,
        key: &Key,
        load: Load,
        call: impl Fn(Naming) -> Cmd,
    ) -> Result<Value, StoreError> {
        let reply = self.route.send(key, &call(Naming::Digest), load).await?;
        if failure::has_code(&reply, "NOSCRIPT") {
            return self.route.send(key, &call(Naming::Source), load).await;
        }
        Ok(reply)
    }

    async fn send_insert(
        &self,
        key: &Key,
        write: &Write,
        load: Load,
    ) -> Result<Written, StoreError> {
        let by_script = || Box::pin(self.script(key, load, |by| command::insert(by, key, write)));
        let mut reply = if self.inserts_by_script.load(Ordering::Relaxed) {
            by_script().await?
        } else {
            self.route.send(key, &command::set(key, &write.value, write.ttl), load).await?
        };
        if failure::is_syntax_error(&reply) {
            self.inserts_by_script.store(true, Ordering::Relaxed);
            reply = by_script().await?;
        }
        if failure::is_full(&reply) && !load.starts_run {
            reply = by_script().await?;
        }
        if failure::is_full(&reply) {
            reply = Box::pin(self.read_when_full(key, load)).await.unwrap_or(reply);
        }
        command::written(reply)
    }

    /// A full server turns `SET` down even where it would only have read.
    async fn read_when_full(&self, key: &Key, load: Load) -> Option<Value> {
        let load = Load { size: load.size, ..Load::default() };
        let mut reply = self.route.send(key, &command::get(key), load).await.ok()?;
        if failure::is_full(&reply) || failure::is_unknown_command(&reply) {
            reply = self.route.send(key, redis::cmd("GET").arg(key.as_bytes()), load).await.ok()?;
        }
        matches!(reply, Value::BulkString(_)).then_some(reply)
    }

    async fn send_swap(
        &self,
        key: &Key,
        expected: &[u8],
        write: &Write,
        load: Load,
    ) -> Result<Written, StoreError> {
        let call = |by| command::swap(by, key, expected, write);
        command::written(self.script(key, load, call).await?)
    }

    async fn finish(
        &self,
        key: &Key,
        write: &Write,
        load: Load,
        written: Result<Written, StoreError>,
    ) -> Result<Written, StoreError> {
        if let Ok(Written::Found(found)) = &written {
            self.sizes.note(write.id, found.len());
            // The claim has met an earlier copy of itself, which no replica may have.
            if load.waits_for_replicas && *found == write.value {
                return Box::pin(self.confirm(key, write, load)).await;
            }
        }
        written.map_err(|error| if self.route.resends() { uncertain(error) } else { error })
    }

    /// Writes the claim over itself, which gives `WAIT` something to cover.
    async fn confirm(&self, key: &Key, write: &Write, load: Load) -> Result<Written, StoreError> {
        match self.send_swap(key, &write.value, write, load).await {
            Ok(Written::Applied) => Ok(Written::Found(write.value.clone())),
            Ok(Written::Found(other)) => Ok(Written::Found(other)),
            Ok(Written::Absent) => {
                Err(StoreError::new(StoreErrorKind::Uncertain, "the claim has gone from Redis"))
            }
            Err(error) => Err(uncertain(error)),
        }
    }
}

fn uncertain(error: StoreError) -> StoreError {
    StoreError::with_source(StoreErrorKind::Uncertain, error.to_string(), error)
}
