//! The embedded store.

mod shard;

use std::fmt;
use std::future::ready;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use self::shard::{Rank, Shard, Slot};
use super::{
    Entry, Page, Scan, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written, millis,
};
use crate::RecordId;
use crate::sync::Mutex;
use crate::upkeep::Upkeep;

const DEFAULT_MAX_BYTES: usize = 256 << 20;
/// One for each value of an id's last byte. Small shards keep a resize, a sweep or a page short.
const SHARDS: usize = 256;
/// Freeing this many keeps a thread for well under a millisecond.
const SWEEP_BATCH: usize = 256;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How many responses can give way to one write. Each frees a kilobyte or more, so one or two do.
const MAX_DISPLACED: usize = 128;

/// Records in this process's memory: for one instance, and lost when it stops.
///
/// Expired records are removed within a second. A live record is never forgotten. When the store is
/// seven eighths full, it drops stored responses of 1 KiB or more, largest first, and keeps only
/// their status. Once there are none left to drop, it refuses new claims. The last eighth is
/// reserved for runs that have already begun.
#[derive(Clone)]
pub struct MemoryStore(Arc<Shards>);

struct Shards {
    shards: Box<[Mutex<Shard>]>,
    /// Each shard's highest rank, which is written under its lock and read without it.
    ranks: Box<[AtomicU64]>,
    max_bytes: usize,
    used_bytes: AtomicUsize,
    epoch: Instant,
    /// No record expires before this, so until then a sweep has nothing to do.
    first_expiry: AtomicU64,
    sweeper: Upkeep,
}

impl MemoryStore {
    /// An empty store that holds up to 256 MiB.
    pub fn new() -> Self {
        Self::with_max_bytes(DEFAULT_MAX_BYTES)
    }

    /// An empty store that holds up to `max_bytes`, bookkeeping included.
    pub fn with_max_bytes(max_bytes: usize) -> Self {
        Self(Arc::new(Shards {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            ranks: (0..SHARDS).map(|_| AtomicU64::new(Rank::NONE.0)).collect(),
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
        let may_add = expected.is_none() || write.is_claim;
        let written = self.make_room_and_write(expected, write);
        if may_add && !matches!(written, Ok(Written::Found(_))) {
            self.0.sweeper.ensure_running(|| sweep_while_in_use(Arc::downgrade(&self.0)));
        }
        written
    }

    fn make_room_and_write(
        &self,
        expected: Option<&Bytes>,
        mut write: Write,
    ) -> Result<Written, StoreError> {
        let records = &self.0;
        let claim_limit = records.max_bytes - records.max_bytes / 8;
        for _ in 0..MAX_DISPLACED {
            match records.write_within(claim_limit, expected, write) {
                Ok(written) => return Ok(written),
                Err(unwritten) => write = unwritten,
            }
            if !records.drop_response(Rank::displaced_by(&write)) {
                break;
            }
        }
        let limit = if write.starts_run() { claim_limit } else { records.max_bytes };
        records
            .write_within(limit, expected, write)
            .map_err(|_| StoreError::new(StoreErrorKind::Full, "the memory store is full"))
    }
}

impl Shards {
    fn shard_of(id: RecordId) -> usize {
        usize::from(id.as_bytes()[31])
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

    fn note_rank(&self, index: usize, shard: &Shard) {
        let Rank(rank) = shard.highest_rank();
        if rank != self.ranks[index].load(Relaxed) {
            self.ranks[index].store(rank, Relaxed);
        }
    }

    /// Gives the write back if it would take the store past `limit`.
    fn write_within(
        &self,
        limit: usize,
        expected: Option<&Bytes>,
        write: Write,
    ) -> Result<Written, Write> {
        let index = Self::shard_of(write.id);
        let mut shard = self.shards[index].lock();
        let now = self.now();
        let old = shard.get(write.id);
        let live = old.filter(|slot| slot.expiry > now);
        if live.map(Slot::value) != expected.map(|value| &value[..]) {
            return Ok(live.map(Slot::share).map_or(Written::Absent, Written::Found));
        }
        let old_cost = old.map_or(0, Slot::cost);
        if write.ttl.is_zero() {
            shard.remove(write.id);
            self.used_bytes.fetch_sub(old_cost, Relaxed);
        } else if self.charge(old_cost, shard::cost(&write.value), limit) {
            let expiry = now.saturating_add(millis(write.ttl));
            shard.put(write, expiry);
            self.note_expiry(expiry);
        } else {
            return Err(write);
        }
        self.note_rank(index, &shard);
        Ok(Written::Applied)
    }

    fn charge(&self, old_cost: usize, new_cost: usize, limit: usize) -> bool {
        let charged = self.used_bytes.fetch_update(Relaxed, Relaxed, |used| {
            let used = (used - old_cost).saturating_add(new_cost);
            (used <= limit).then_some(used)
        });
        charged.is_ok()
    }

    /// Lets the response of the highest rank give way. Returns whether one was at least `lowest`.
    fn drop_response(&self, lowest: Rank) -> bool {
        let ranks = self.ranks.iter().map(|rank| Rank(rank.load(Relaxed))).zip(0..SHARDS);
        let Some((rank, index)) = ranks.max().filter(|(rank, _)| *rank >= lowest) else {
            return false;
        };
        let mut shard = self.shards[index].lock();
        // Finds none if another write was first, which has made room as well.
        let dropped = shard.drop_response(rank);
        self.note_rank(index, &shard);
        if let Some((id, freed)) = dropped {
            self.used_bytes.fetch_sub(freed, Relaxed);
            drop(shard);
            tracing::warn!(record_id = %id, "the memory store is short of room, and drops a response");
        }
        true
    }

    /// Removes one batch of expired records. Returns whether there may be more.
    fn sweep(&self, index: usize) -> bool {
        let mut shard = self.shards[index].lock();
        let removed = shard.remove_expired(self.now(), SWEEP_BATCH);
        self.note_rank(index, &shard);
        drop(shard);
        self.used_bytes.fetch_sub(removed.iter().map(Slot::cost).sum(), Relaxed);
        removed.len() == SWEEP_BATCH
    }

    /// A page is one shard, and a cursor is its number.
    fn page(&self, scan: &Scan) -> Result<Page, StoreError> {
        let index = match scan.cursor.as_deref() {
            None => 0,
            Some(&[index]) => index,
            Some(_) => {
                let message = "the cursor is not one that the memory store gave";
                return Err(StoreError::new(StoreErrorKind::Refused, message));
            }
        };
        let shard = self.shards[usize::from(index)].lock();
        let now = self.now();
        let wanted = shard.iter().filter(|slot| scan.wants(slot.value()));
        let records = wanted.filter_map(|slot| Some((slot.id(), entry(slot, now)?))).collect();
        Ok(Page::new(records, index.checked_add(1).map(|next| Bytes::from(vec![next]))))
    }
}

/// `None` if the record has expired.
fn entry(slot: &Slot, now: u64) -> Option<Entry> {
    let left = slot.expiry.checked_sub(now).filter(|left| *left > 0)?;
    Some(Entry::new(slot.share(), Duration::from_millis(left)))
}

async fn sweep_while_in_use(records: Weak<Shards>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(records) = records.upgrade() else {
            return;
        };
        if records.now() < records.first_expiry.load(Relaxed) {
            continue;
        }
        for index in 0..SHARDS {
            while records.sweep(index) {
                tokio::task::yield_now().await;
            }
            tokio::task::yield_now().await;
        }
        // Last, and with no await: if this runtime stops midway, another's sweeper sees work to do.
        records.first_expiry.store(u64::MAX, Relaxed);
        for shard in &records.shards {
            records.note_expiry(shard.lock().first_expiry());
        }
    }
}

impl Store for MemoryStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(self.write_if(None, write)))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        let shard = self.0.shards[Shards::shard_of(id)].lock();
        Box::pin(ready(Ok(shard.get(id).and_then(|slot| entry(slot, self.0.now())))))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(ready(self.write_if(Some(&expected), write)))
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(ready(self.0.page(&scan)))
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
