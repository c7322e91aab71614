//! Large values, which travel apart from the small ones and a few at a time.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::RecordId;

/// A call that carries more bytes than this is large.
const LARGE: usize = 16 << 10;
/// The bytes of large calls that can be under way. A value above it goes by itself.
const BUDGET: u32 = 4 << 20;
/// The large records that a store can remember.
const REMEMBERED: usize = 4096;
/// The low bits of an entry hold a size in KiB, and the others a hash of the id.
const SIZE_BITS: u64 = (1 << 24) - 1;

pub(super) fn is_large(size: usize) -> bool {
    size > LARGE
}

pub(super) struct LargeCallBudget(Semaphore);

impl Default for LargeCallBudget {
    fn default() -> Self {
        Self(Semaphore::new(BUDGET as usize))
    }
}

impl LargeCallBudget {
    /// Waits, in turn, until there is room for a large call. The caller's deadline ends the wait.
    pub(super) async fn admit(&self, size: usize) -> Option<SemaphorePermit<'_>> {
        if !is_large(size) {
            return None;
        }
        let bytes = u32::try_from(size).map_or(BUDGET, |size| size.min(BUDGET));
        Box::pin(self.0.acquire_many(bytes)).await.ok()
    }
}

/// The sizes of large values that were lately written or read, since a claim that meets one gets it
/// as its reply. A wrong entry only sends a command over the other connection.
pub(super) struct LargeSizes(Box<[AtomicU64]>);

impl Default for LargeSizes {
    fn default() -> Self {
        Self((0..REMEMBERED).map(|_| AtomicU64::new(0)).collect())
    }
}

impl LargeSizes {
    /// The size of the record's value if it is known to be large, and otherwise zero.
    pub(super) fn expect(&self, id: RecordId) -> usize {
        let (entry, tag) = self.entry(id);
        let entry = entry.load(Ordering::Relaxed);
        if entry & !SIZE_BITS == tag {
            ((entry & SIZE_BITS) as usize).saturating_mul(1024)
        } else {
            0
        }
    }

    pub(super) fn note(&self, id: RecordId, size: usize) {
        if is_large(size) {
            let (entry, tag) = self.entry(id);
            entry.store(tag | (size.div_ceil(1024) as u64).min(SIZE_BITS), Ordering::Relaxed);
        }
    }

    fn entry(&self, id: RecordId) -> (&AtomicU64, u64) {
        let hash = foldhash::quality::FixedState::default().hash_one(id);
        (&self.0[hash as usize % REMEMBERED], hash & !SIZE_BITS)
    }
}
