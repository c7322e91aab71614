//! What the store remembers about each server, to notice when it may have lost records.
//!
//! A restart or a failover shows in the server's `run_id`, or as a new address. A flush shows in
//! the canary: a key of this store's own, whose count rises with every heartbeat. No other instance
//! writes that key, so no other instance's restore can hide the loss from this one.
//!
//! After a possible loss the server takes no claims for a moment. In that time every instance
//! notices the same loss, and writes its journal back.

use std::collections::HashMap;
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use redis::{Cmd, Value};

use super::command::{self, PROBE};
use super::failure::{self, refused};
use super::info::ServerInfo;
use super::settings::RedisSettings;
use crate::store::StoreError;
use crate::sync::Mutex;
use crate::{RecordId, telemetry};

/// The time that other instances get to notice a loss and to restore their newest records.
const SHORTEST_HOLD: Duration = Duration::from_millis(2500);
/// While this instance is still restoring, the others probably are too, so it waits up to this long.
const LONGEST_HOLD: Duration = Duration::from_millis(3400);

/// The servers that one store has met, on any of its runtimes.
pub(super) struct KnownServers {
    pub(super) settings: Arc<RedisSettings>,
    has_connected: AtomicBool,
    watches: Mutex<HashMap<String, Arc<ServerWatch>>>,
}

impl KnownServers {
    pub(super) fn new(settings: RedisSettings) -> Self {
        Self { settings: settings.into(), has_connected: false.into(), watches: Mutex::default() }
    }

    /// From now on, a server that is not known yet is a new primary.
    pub(super) fn note_connected(&self) {
        self.has_connected.store(true, Ordering::Relaxed);
    }

    pub(super) fn watch(&self, server: String) -> Arc<ServerWatch> {
        let mut watches = self.watches.lock();
        if let Some(watch) = watches.get(&server) {
            return Arc::clone(watch);
        }
        let is_new_primary = self.has_connected.load(Ordering::Relaxed);
        if is_new_primary {
            watches.retain(|_, watch| Arc::strong_count(watch) > 1);
        }
        let watch = Arc::new(ServerWatch::new(server.clone(), &self.settings, is_new_primary));
        watches.insert(server, Arc::clone(&watch));
        watch
    }
}

pub(super) struct ServerWatch {
    server: String,
    pub(super) settings: Arc<RedisSettings>,
    hidden_role_warning: Once,
    /// Saves a claim from taking the lock.
    takes_claims: AtomicBool,
    memory: Mutex<ServerMemory>,
}

struct ServerMemory {
    is_new_primary: bool,
    run_id: Option<String>,
    replication_id: Option<String>,
    /// How long the server had been up, at least, at that moment.
    uptime: Option<(Duration, Instant)>,
    has_restarted: bool,
    eviction: Result<(), StoreError>,
    held_since: Option<Instant>,
    has_unreported_loss: bool,
    canary: Canary,
}

struct Canary {
    /// A record in the same slot, which in a cluster must be one of this server's.
    neighbour: RecordId,
    name: u128,
    /// The server has confirmed this count.
    count: u64,
    #[cfg_attr(not(feature = "redis-cluster"), allow(dead_code))]
    has_moved: bool,
}

/// Why a server is being asked about itself.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Occasion {
    FirstConnection,
    Reconnection,
    Routine,
}

/// Whether a quorum's server can have forgotten a vote that still counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Standing {
    Established,
    /// It started less than a lease ago, before this instance first met it.
    Young,
    /// It restarted less than a lease ago, and this instance knew it before.
    Restarted,
}

impl ServerWatch {
    fn new(server: String, settings: &Arc<RedisSettings>, is_new_primary: bool) -> Self {
        let memory = ServerMemory {
            is_new_primary,
            run_id: None,
            replication_id: None,
            uptime: None,
            has_restarted: false,
            eviction: Ok(()),
            held_since: None,
            has_unreported_loss: false,
            canary: Canary::beside(PROBE),
        };
        Self {
            server,
            settings: Arc::clone(settings),
            hidden_role_warning: Once::new(),
            takes_claims: false.into(),
            memory: memory.into(),
        }
    }

    pub(super) fn warn_of_hidden_role(&self) {
        self.hidden_role_warning.call_once(|| {
            tracing::warn!(
                server = self.server,
                "Redis does not say whether it is a primary, so a writable replica would be taken \
                 for the primary; keep replica-read-only set to yes"
            );
        });
    }

    /// Fails if the server can evict records, or does not say.
    pub(super) fn rule_out_eviction(&self) -> Result<(), StoreError> {
        self.memory.lock().eviction.clone()
    }

    /// Call it with the connection already in hand, since a new connection can start a hold.
    pub(super) fn admit_claim(&self) -> Result<(), StoreError> {
        if self.takes_claims.load(Ordering::Acquire) {
            return Ok(());
        }
        let memory = self.memory.lock();
        memory.eviction.clone().map_err(failure::no_claims)?;
        if memory.held_since.is_some() {
            return Err(failure::no_claims(refused(format!(
                "Redis at {} may have lost records, so new submits are refused for a few seconds \
                 while the records are restored",
                self.server
            ))));
        }
        Ok(())
    }

    pub(super) fn run_id(&self) -> Option<String> {
        self.memory.lock().run_id.clone()
    }

    pub(super) fn standing(&self, lease: Duration) -> Standing {
        let memory = self.memory.lock();
        match memory.uptime {
            Some((uptime, at)) if uptime.saturating_add(at.elapsed()) >= lease => {
                Standing::Established
            }
            _ if memory.has_restarted => Standing::Restarted,
            _ => Standing::Young,
        }
    }

    /// Takes in what the server has said about itself.
    pub(super) fn note_info(&self, info: &ServerInfo, occasion: Occasion) {
        let mut memory = self.memory.lock();
        let differs = |known: &Option<String>, now| known.is_some() && known != now;
        let is_other_process = match &info.run_id {
            Some(_) => differs(&memory.run_id, &info.run_id),
            None => occasion == Occasion::Reconnection,
        };
        // On an unbroken connection this id changes only because a first replica has come.
        let has_other_data =
            occasion != Occasion::Routine && differs(&memory.replication_id, &info.replication_id);
        if std::mem::take(&mut memory.is_new_primary) {
            self.lose(&mut memory, "it is a new primary");
        } else if is_other_process || has_other_data {
            self.lose(&mut memory, "it may have restarted or failed over");
        } else if memory.held_since.is_some() && occasion != Occasion::Routine {
            // The restore may have been cut off, or may have gone to the previous primary.
            memory.has_unreported_loss = true;
            if occasion == Occasion::Reconnection {
                memory.held_since = Some(Instant::now());
            }
        }
        if is_other_process || memory.uptime.is_none() {
            // Redis subtracts whole seconds, so its figure can be nearly a second too high.
            let uptime = info.uptime.unwrap_or_default().saturating_sub(Duration::from_secs(1));
            memory.uptime = Some((uptime, Instant::now()));
            memory.has_restarted = is_other_process;
        }
        if info.answers_info {
            memory.run_id.clone_from(&info.run_id);
            memory.replication_id.clone_from(&info.replication_id);
        }
        if self.settings.checks_eviction {
            self.note_eviction(&mut memory, info.rule_out_eviction(&self.server), occasion);
        }
        self.publish(&memory);
    }

    fn note_eviction(
        &self,
        memory: &mut ServerMemory,
        verdict: Result<(), StoreError>,
        occasion: Occasion,
    ) {
        match (&memory.eviction, &verdict) {
            // At connect, the caller gets the error itself.
            (Ok(()), Err(error))
                if occasion != Occasion::FirstConnection || memory.has_unreported_loss =>
            {
                tracing::error!(error = error as &dyn Error, "new submits are refused");
            }
            (Err(_), Ok(())) => self.lose(memory, "it was able to evict records"),
            _ => {}
        }
        memory.eviction = verdict;
    }

    /// Raises the canary's count by way of `send`. A canary that was lost is put back at once, so
    /// that it shows a further loss of the records that are then restored.
    pub(super) async fn raise_canary<F>(&self, send: impl Fn(Cmd) -> F) -> Result<(), StoreError>
    where
        F: Future<Output = Result<Value, StoreError>>,
    {
        for _ in 0..2 {
            let Canary { neighbour, name, count, .. } = self.memory.lock().canary;
            let reply = send(command::raise_canary(neighbour, name, count)).await?;
            self.note_canary(name, count, reply);
            if count == 0 || self.memory.lock().canary.count > 0 {
                break;
            }
        }
        Ok(())
    }

    /// A count that has gone back is a loss. Only a server that takes the write can end a hold.
    fn note_canary(&self, name: u128, count: u64, reply: Value) {
        let mut memory = self.memory.lock();
        let found = match reply {
            Value::Int(found) => u64::try_from(found).ok(),
            _ => None,
        };
        match found {
            _ if memory.canary.name != name => {}
            Some(found) if found < count => {
                memory.canary.count = 0;
                self.lose(&mut memory, "its canary key is gone or out of date");
            }
            Some(found) => {
                // No canary has guarded what was restored before this write.
                memory.has_unreported_loss |= count == 0 && memory.held_since.is_some();
                memory.canary.count = memory.canary.count.max(found + 1);
                self.end_hold_if_due(&mut memory);
            }
            None if failure::has_code(&reply, "MOVED") || failure::has_code(&reply, "ASK") => {
                memory.canary.has_moved = failure::has_code(&reply, "MOVED");
                self.end_hold_if_due(&mut memory);
            }
            // Nobody can restore anything while the server refuses writes.
            None => memory.held_since = memory.held_since.map(|_| Instant::now()),
        }
        self.publish(&memory);
    }

    /// Keeps the canary in the slot of `neighbour`, which this node of a cluster holds.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn place_canary(&self, neighbour: RecordId) {
        let canary = &mut self.memory.lock().canary;
        canary.has_moved = false;
        if canary.neighbour != neighbour {
            *canary = Canary::beside(neighbour);
        }
    }

    /// Whether another node has the canary's slot, after a failover or a migration.
    #[cfg(feature = "redis-cluster")]
    pub(super) fn has_canary_moved(&self) -> bool {
        self.memory.lock().canary.has_moved
    }

    /// Tells the journals of a loss that was noticed. Call it once the connection can be used.
    pub(super) fn report_loss(&self) {
        let is_news = std::mem::take(&mut self.memory.lock().has_unreported_loss);
        if let Some(losses) = self.settings.losses.as_ref().filter(|_| is_news) {
            losses.report();
        }
    }

    fn lose(&self, memory: &mut ServerMemory, cause: &'static str) {
        if memory.held_since.is_none() {
            tracing::warn!(server = self.server, cause, "Redis may have lost records");
            telemetry::count(telemetry::STORE_LOSSES);
        }
        memory.has_unreported_loss = true;
        if self.settings.has_canary {
            memory.held_since = Some(Instant::now());
        }
    }

    fn end_hold_if_due(&self, memory: &mut ServerMemory) {
        let is_restoring =
            || self.settings.losses.as_ref().is_some_and(|it| it.is_being_restored());
        let is_due = |since: &mut Instant| {
            since.elapsed() >= if is_restoring() { LONGEST_HOLD } else { SHORTEST_HOLD }
        };
        if memory.held_since.take_if(is_due).is_some() {
            tracing::info!(server = self.server, "Redis takes new submits again");
        }
    }

    fn publish(&self, memory: &ServerMemory) {
        let takes_claims = memory.eviction.is_ok() && memory.held_since.is_none();
        self.takes_claims.store(takes_claims, Ordering::Release);
    }
}

impl Canary {
    fn beside(neighbour: RecordId) -> Self {
        Self { neighbour, name: rand::random(), count: 0, has_moved: false }
    }
}
