//! The records under one lock, and the order in which their responses give way.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use crate::RecordId;
use crate::store::Write;

const ID_LENGTH: usize = size_of::<RecordId>();
/// What a record costs beside its value: its id, its share of a table, and the allocator's overhead.
const RECORD_OVERHEAD: usize = 128;
/// A smaller response never gives way: that would free little more than its record still takes.
const LARGE: usize = 1024;

pub(super) struct Slot {
    /// The id and then the value. The table stays small, and a lookup reads one place beside it.
    record: Arc<[u8]>,
    /// Milliseconds after the store's epoch.
    pub(super) expiry: u64,
}

impl Slot {
    fn new(id: RecordId, value: &[u8], expiry: u64) -> Self {
        let mut record: Arc<[u8]> = std::iter::repeat_n(0, ID_LENGTH + value.len()).collect();
        let (start, rest) = Arc::make_mut(&mut record).split_at_mut(ID_LENGTH);
        start.copy_from_slice(id.as_bytes());
        rest.copy_from_slice(value);
        Self { record, expiry }
    }

    pub(super) fn id(&self) -> RecordId {
        RecordId::from_bytes(self.record.first_chunk().copied().unwrap_or_default())
    }

    pub(super) fn value(&self) -> &[u8] {
        &self.record[ID_LENGTH..]
    }

    /// The value, with no copy.
    pub(super) fn share(&self) -> Bytes {
        let mut bytes = Bytes::from_owner(Arc::clone(&self.record));
        bytes.advance(ID_LENGTH);
        bytes
    }

    pub(super) fn cost(&self) -> usize {
        cost(self.value())
    }

    fn rank(&self) -> Rank {
        Rank::new(self.value(), self.expiry)
    }
}

pub(super) fn cost(value: &[u8]) -> usize {
    value.len() + RECORD_OVERHEAD
}

/// The highest gives way first: the largest by powers of two, and of those the next to expire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank(pub(super) u64);

impl Rank {
    /// Below every response's.
    pub(super) const NONE: Self = Self(0);
    const EXPIRY_BITS: u32 = 56;

    fn new(value: &[u8], expiry: u64) -> Self {
        let size = u64::from(value.len().max(LARGE).ilog2());
        let soonness = ((1_u64 << Self::EXPIRY_BITS) - 1).saturating_sub(expiry);
        Self(size << Self::EXPIRY_BITS | soonness)
    }

    /// The lowest rank that gives way to `write`. No response does so for a far larger one.
    pub(super) fn displaced_by(write: &Write) -> Self {
        let response = if has_large_response(write) { &write.value[..] } else { &[] };
        Self::new(response, u64::MAX)
    }
}

fn has_large_response(write: &Write) -> bool {
    write.value.len().saturating_sub(write.brief) >= LARGE
}

/// The records with a large response, and the length to which each may be cut.
type LargeResponses = BTreeMap<(Rank, RecordId), usize>;

fn unrank(large: &mut LargeResponses, slot: &Slot) {
    if slot.value().len() >= LARGE {
        large.remove(&(slot.rank(), slot.id()));
    }
}

pub(super) struct Shard {
    slots: HashTable<Slot>,
    hasher: RandomState,
    large: LargeResponses,
    /// No record expires before this, so until then a sweep has nothing to do.
    first_expiry: u64,
}

impl Default for Shard {
    fn default() -> Self {
        Self {
            slots: HashTable::new(),
            hasher: RandomState::default(),
            large: BTreeMap::new(),
            first_expiry: u64::MAX,
        }
    }
}

impl Shard {
    /// It may have expired.
    pub(super) fn get(&self, id: RecordId) -> Option<&Slot> {
        self.slots.find(self.hasher.hash_one(id), |slot| slot.id() == id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter()
    }

    pub(super) fn first_expiry(&self) -> u64 {
        self.first_expiry
    }

    pub(super) fn highest_rank(&self) -> Rank {
        self.large.last_key_value().map_or(Rank::NONE, |((rank, _), _)| *rank)
    }

    pub(super) fn put(&mut self, write: Write, expiry: u64) {
        let rank = has_large_response(&write).then(|| Rank::new(&write.value, expiry));
        let (id, hash) = (write.id, |id| self.hasher.hash_one(id));
        if let Some(slot) = self.slots.find_mut(hash(id), |slot| slot.id() == id) {
            unrank(&mut self.large, slot);
            *slot = Slot::new(id, &write.value, expiry);
        } else {
            let slot = Slot::new(id, &write.value, expiry);
            self.slots.insert_unique(hash(id), slot, |slot| hash(slot.id()));
        }
        if let Some(rank) = rank {
            self.large.insert((rank, write.id), write.brief);
        }
        self.first_expiry = self.first_expiry.min(expiry);
    }

    pub(super) fn remove(&mut self, id: RecordId) {
        if let Ok(found) = self.slots.find_entry(self.hasher.hash_one(id), |slot| slot.id() == id) {
            unrank(&mut self.large, &found.remove().0);
        }
    }

    /// Drops the response of the highest rank, if that is at least `lowest`. Returns its record's
    /// id, and the bytes that this frees.
    pub(super) fn drop_response(&mut self, lowest: Rank) -> Option<(RecordId, usize)> {
        let highest = self.large.last_entry().filter(|highest| highest.key().0 >= lowest)?;
        let ((_, id), brief) = highest.remove_entry();
        let slot = self.slots.find_mut(self.hasher.hash_one(id), |slot| slot.id() == id)?;
        let freed = slot.value().len().checked_sub(brief)?;
        *slot = Slot::new(id, slot.value().get(..brief)?, slot.expiry);
        Some((id, freed))
    }

    /// Returns what it removed, so that the values can be freed after the shard is unlocked.
    pub(super) fn remove_expired(&mut self, now: u64, at_most: usize) -> Vec<Slot> {
        if now < self.first_expiry {
            return Vec::new();
        }
        let mut first_expiry = u64::MAX;
        let expired = self.slots.extract_if(|slot| {
            if slot.expiry > now {
                first_expiry = first_expiry.min(slot.expiry);
            }
            slot.expiry <= now
        });
        let removed: Vec<_> = expired.take(at_most).collect();
        for slot in &removed {
            unrank(&mut self.large, slot);
        }
        if removed.len() < at_most {
            self.first_expiry = first_expiry;
            if self.slots.len() < self.slots.capacity() / 4 {
                self.slots.shrink_to_fit(|slot| self.hasher.hash_one(slot.id()));
            }
        }
        removed
    }
}
