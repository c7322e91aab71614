//! The store's three operations, as Redis commands.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use redis::{Cmd, Value};

use super::command::{self, RedisKey, ScriptNaming};
use super::failure::{self, uncertain};
use super::large::{LargeCallBudget, LargeSizes};
use super::node::CallLoad;
use super::route::Route;
use super::settings::RedisSettings;
use crate::RecordId;
use crate::store::{Entry, StoreError, StoreErrorKind, Write, Written};

/// A store as one runtime has it.
pub(super) struct Operations {
    pub(super) route: Route,
    settings: Arc<RedisSettings>,
    /// Set once a server has shown that it lacks `SET NX GET`, as before Redis 7.0.
    inserts_by_script: AtomicBool,
    budget: LargeCallBudget,
    sizes: Arc<LargeSizes>,
}

impl Operations {
    pub(super) fn new(route: Route, settings: Arc<RedisSettings>, sizes: Arc<LargeSizes>) -> Self {
        let (inserts_by_script, budget) = (false.into(), LargeCallBudget::default());
        Self { route, settings, inserts_by_script, budget, sizes }
    }

    pub(super) async fn insert(&self, write: &Write) -> Result<Written, StoreError> {
        let (key, load) = (RedisKey::new(write.id), self.load(write, 0));
        // Before the command is built, since that copies the value.
        let _room = self.budget.admit(load.size).await;
        let mut written = self.send_insert(&key, write, load).await;
        // A server that takes no claims still answers duplicates.
        let is_refused = |error: &StoreError| {
            error.kind() == StoreErrorKind::Full || failure::is_no_claims(error)
        };
        if written.as_ref().is_err_and(is_refused) {
            written = Box::pin(self.read_value(&key, load))
                .await
                .map_or(written, |found| Ok(Written::Found(found)));
        }
        self.finish(&key, write, load, written).await
    }

    pub(super) async fn read(&self, id: RecordId) -> Result<Option<Entry>, StoreError> {
        let (key, load) =
            (RedisKey::new(id), CallLoad { size: self.sizes.expect(id), ..CallLoad::default() });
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
        let (key, _room) = (RedisKey::new(write.id), self.budget.admit(load.size).await);
        let written = self.send_swap(&key, expected, write, load).await;
        self.finish(&key, write, load, written).await
    }

    fn load(&self, write: &Write, expected: usize) -> CallLoad {
        let size = (write.value.len() + expected).max(self.sizes.expect(write.id));
        self.sizes.note(write.id, write.value.len());
        let waits_for_replicas = self.settings.replica_acks > 0 && write.is_durable();
        CallLoad { starts_run: write.starts_run(), waits_for_replicas, is_asking: false, size }
    }

    async fn script(
        &self,
        key: &RedisKey,
        load: CallLoad,
        call: impl Fn(ScriptNaming) -> Cmd,
    ) -> Result<Value, StoreError> {
        let reply = self.route.send(key, &call(ScriptNaming::Digest), load).await?;
        if failure::has_code(&reply, "NOSCRIPT") {
            return self.route.send(key, &call(ScriptNaming::Source), load).await;
        }
        Ok(reply)
    }

    async fn send_insert(
        &self,
        key: &RedisKey,
        write: &Write,
        load: CallLoad,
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
        command::written(reply)
    }

    async fn read_value(&self, key: &RedisKey, load: CallLoad) -> Option<Bytes> {
        let load = CallLoad { size: load.size, ..CallLoad::default() };
        let mut reply = self.route.send(key, &command::get(key), load).await.ok()?;
        if failure::is_full(&reply) || failure::is_unknown_command(&reply) {
            reply = self.route.send(key, redis::cmd("GET").arg(key.as_bytes()), load).await.ok()?;
        }
        match reply {
            Value::BulkString(value) => Some(value.into()),
            _ => None,
        }
    }

    async fn send_swap(
        &self,
        key: &RedisKey,
        expected: &[u8],
        write: &Write,
        load: CallLoad,
    ) -> Result<Written, StoreError> {
        // `SET` cannot delete, and its `OK` is not the reply that the wait for replicas looks for.
        let is_plain = !write.ttl.is_zero() && !load.waits_for_replicas;
        if is_plain && self.settings.has_set_if_equal.load(Ordering::Relaxed) {
            let command = command::set_if_equal(key, expected, &write.value, write.ttl);
            match self.route.send(key, &command, load).await? {
                Value::Okay => return Ok(Written::Applied),
                // The script says what the record holds instead, and can write to a full server.
                Value::Nil => {}
                reply if failure::is_full(&reply) => {}
                reply if failure::is_syntax_error(&reply) => {
                    self.settings.has_set_if_equal.store(false, Ordering::Relaxed);
                }
                reply => return Err(failure::of_reply(reply)),
            }
        }
        let call = |by| command::swap(by, key, expected, write);
        command::written(self.script(key, load, call).await?)
    }

    async fn finish(
        &self,
        key: &RedisKey,
        write: &Write,
        load: CallLoad,
        written: Result<Written, StoreError>,
    ) -> Result<Written, StoreError> {
        if let Ok(Written::Found(found)) = &written {
            self.sizes.note(write.id, found.len());
            // The claim has met an earlier copy of itself, which no replica may have.
            if load.waits_for_replicas && *found == write.value {
                return Box::pin(self.confirm(key, write, load)).await;
            }
        }
        written.map_err(|error| {
            let may_have_landed = self.route.resends() && !failure::is_no_claims(&error);
            if may_have_landed { uncertain(error) } else { error }
        })
    }

    /// Writes the claim over itself, which gives `WAIT` something to cover.
    async fn confirm(
        &self,
        key: &RedisKey,
        write: &Write,
        load: CallLoad,
    ) -> Result<Written, StoreError> {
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
