//! The embedded store.

use std::collections::{HashMap, hash_map};
use std::fmt;
use std::future::ready;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Entry, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written, millis};
use crate::RecordId;
use crate::upkeep::Upkeep;

const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// One for each value of an id's last byte. Small shards keep a resize or a sweep short.
const SHARDS: usize = 256;
/// What a record costs beside its value: its share of a table, and the allocator's overhead.
const RECORD_OVERHEAD: usize = 176;
/// Freeing this many keeps a thread for well under a millisecond.
const SWEEP_BATCH: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Records in this process's memory: for one instance, and lost when it stops.
///
/// Expired records are removed within a second. A live record is never evicted: new claims are
/// refused at seven eighths of the cap, and the rest is kept for the responses of runs under way.
#[derive(Clone)]
pub struct MemoryStore(Arc<Records>);

struct Records {
    shards: Box<[Mutex<Shard>]>,
    max_bytes: usize,
    used_bytes: AtomicUsize,
    epoch: Instant,
    /// No record expires before this, so until then a sweep has nothing to do.
    first_expiry: AtomicU64,
    sweeper: Upkeep,
}

type Shard = HashMap<RecordId, Slot, foldhash::fast::RandomState>;

struct Slot {
    value: Bytes,
    /// Milliseconds after the epoch.
    expiry: u64,
}

impl Slot {
    fn cost(&self) -> usize {
        self.value.len() + RECORD_OVERHEAD
    }
}

impl MemoryStore {
    /// An empty store that holds up to 256 MiB.
    pub fn new() -> Self {
        Self::with_max_bytes(DEFAULT_MAX_BYTES)
    }

    /// An empty store that holds up to `max_bytes`, bookkeeping included.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        Self(Arc::new(Records {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            max_bytes,
            used_bytes: AtomicUsize::new(0),
            epoch: Instant::now(),
            first_expiry: AtomicU64::new(u64::MAX),
            sweeper: Upkeep::default(),
        }))
    }

    /// The bytes that count against the cap now.
    pub fn used_bytes(&self) -> usize {
        self.0.used_bytes.load(Relaxed)
    }

    /// Writes if the live value is `expected`, where `None` stands for an absent record.
    fn write_if(&self, expected: Option<&Bytes>, write: Write) -> Result<Written, StoreError> {
        let records = &self.0;
        let mut shard = records.shard(write.id).lock();
        let now = records.now();
        let place = shard.entry(write.id);
        let old = match &place {
            hash_map::Entry::Occupied(old) => Some(old.get()),
            hash_map::Entry::Vacant(_) => None,
        };
        let live = old.filter(|slot| slot.expiry > now).map(|slot| &slot.value);
        if live != expected {
            return Ok(live.cloned().map_or(Written::Absent, Written::Found));
        }
        let old_cost = old.map_or(0, Slot::cost);
        if write.ttl.is_zero() {
            shard.remove(&write.id);
            records.used_bytes.fetch_sub(old_cost, Relaxed);
            return Ok(Written::Applied);
        }
        let expiry = now.saturating_add(millis(write.ttl));
        let slot = Slot { value: write.value, expiry };
        records.charge(old_cost, slot.cost(), write.is_claim)?;
        place.insert_entry(slot);
        drop(shard);
        records.note_expiry(expiry);
        records.sweeper.ensure_running(|| sweep_while_in_use(Arc::downgrade(records)));
        Ok(Written::Applied)
    }
}

impl Records {
    fn shard(&self, id: RecordId) -> &Mutex<Shard> {
        &self.shards[usize::from(id.as_bytes()[31])]
    }

    fn now(&self) -> u64 {
        let elapsed = self.epoch.elapsed();
        elapsed.as_secs().saturating_mul(1000) + u64::from(elapsed.subsec_millis())
    }

    fn note_expiry(&self, expiry: u64) {
        if expiry < self.first_expiry.load(Relaxed) {
            self.first_expiry.fetch_min(expiry, Relaxed);
        }
    }

    fn charge(&self, old_cost: usize, new_cost: usize, is_claim: bool) -> Result<(), StoreError> {
        let limit = self.max_bytes - if is_claim { self.max_bytes / 8 } else { 0 };
        let charged = self.used_bytes.fetch_update(Relaxed, Relaxed, |used| {
            let used = (used - old_cost).saturating_add(new_cost);
            (used <= limit).then_some(used)
        });
        charged
            .map(drop)
            .map_err(|_| StoreError::new(StoreErrorKind::Full, "the memory store is full"))
    }

    /// Removes one batch of expired records. Returns whether there may be more.
    fn sweep(&self, shard: &Mutex<Shard>) -> bool {
        let mut shard = shard.lock();
        let now = self.now();
        let mut first_expiry = u64::MAX;
        let expired = shard.extract_if(|_, slot| {
            if slot.expiry > now {
                first_expiry = first_expiry.min(slot.expiry);
            }
            slot.expiry <= now
        });
        // Collected, so that the values are freed after the shard is unlocked.
        let removed: Vec<Slot> = expired.take(SWEEP_BATCH).map(|(_, slot)| slot).collect();
        if removed.len() < SWEEP_BATCH && shard.len() < shard.capacity() / 4 {
            shard.shrink_to_fit();
        }
        drop(shard);
        self.used_bytes.fetch_sub(removed.iter().map(Slot::cost).sum(), Relaxed);
        self.note_expiry(first_expiry);
        removed.len() == SWEEP_BATCH
    }
}

async fn sweep_while_in_use(records: Weak<Records>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(records) = records.upgrade() else {
            return;
        };
        if records.now() < records.first_expiry.load(Relaxed) {
            continue;
        }
        records.first_expiry.store(u64::MAX, Relaxed);
        for shard in &records.shards {
            while records.sweep(shard) {
                tokio::task::yield_now().await;
            }
            tokio::task::yield_now().await;
        }
    }
}

impl Store for MemoryStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(self.write_if(None, write)))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        let shard = self.0.shard(id).lock();
        let now = self.0.now();
        let live = shard.get(&id).filter(|slot| slot.expiry > now);
        let entry = live
            .map(|slot| Entry::new(slot.value.clone(), Duration::from_millis(slot.expiry - now)));
        Box::pin(ready(Ok(entry)))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(self.write_if(Some(&expected), write)))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("used_bytes", &self.used_bytes())
            .field("max_bytes", &self.0.max_bytes)
            .finish()
    }
}
