//! The newest records of one layer, in a bounded amount of memory.

use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use tokio::time::Instant;

use crate::RecordId;
use crate::engine::machine::{Journaled, without_response};
use crate::format::Record;
use crate::store::{Entry, millis};

/// A place in a hash table, with its share of the places that the table keeps empty.
const SLOT_BYTES: usize = (size_of::<(RecordId, JournalEntry)>() + 1) * 8 / 7;
/// What an allocator adds to each value.
const ALLOCATION_BYTES: usize = 16;

pub(super) struct JournalEntry {
    value: Box<[u8]>,
    /// When its write was sent, so the entry never outlives the record.
    pub(super) written: Instant,
    ttl_ms: u64,
    pub(super) is_success: bool,
}

impl JournalEntry {
    /// `None` for a value that is never restored.
    pub(super) fn new(value: &[u8], written: Instant, ttl: Duration) -> Option<Self> {
        let is_success = Journaled::of(value, ttl)? == Journaled::Success;
        Some(Self {
            value: without_response(value).into(),
            written,
            ttl_ms: millis(ttl),
            is_success,
        })
    }

    fn time_left(&self) -> Option<Duration> {
        let left = Duration::from_millis(self.ttl_ms).saturating_sub(self.written.elapsed());
        (!left.is_zero()).then_some(left)
    }

    /// `None` once it has expired.
    pub(super) fn state(&self) -> Option<Journaled> {
        Journaled::of(&self.value, self.time_left()?)
    }

    pub(super) fn record(&self) -> Option<Record> {
        Record::decode(&self.value).map(|(record, _)| record)
    }

    /// `None` once it has expired.
    pub(super) fn to_entry(&self) -> Option<Entry> {
        Some(Entry::new(Bytes::copy_from_slice(&self.value), self.time_left()?))
    }

    fn bytes(&self) -> usize {
        self.value.len() + ALLOCATION_BYTES
    }
}

/// Two generations, of which the older is dropped whole when the newer fills half the memory.
pub(super) struct JournalEntries {
    max_bytes: usize,
    newer: Generation,
    older: Generation,
}

#[derive(Default)]
struct Generation {
    entries: HashMap<RecordId, JournalEntry>,
    value_bytes: usize,
}

impl JournalEntries {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, newer: Generation::default(), older: Generation::default() }
    }

    pub(super) fn get(&self, id: RecordId) -> Option<&JournalEntry> {
        self.newer.entries.get(&id).or_else(|| self.older.entries.get(&id))
    }

    pub(super) fn remove(&mut self, id: RecordId) {
        self.newer.remove(id).or_else(|| self.older.remove(id));
    }

    pub(super) fn insert(&mut self, id: RecordId, entry: JournalEntry) {
        self.remove(id);
        let half = self.max_bytes / 2;
        // An entry that can never fit is no reason to drop the others.
        if !self.newer.has_room(&entry, half) && Generation::default().has_room(&entry, half) {
            let dropped = std::mem::replace(&mut self.older, std::mem::take(&mut self.newer));
            // Runs and doubts are few, and can matter for long after they were written.
            let unsettled = dropped.entries.into_iter().filter(|(_, entry)| !entry.is_success);
            for (id, entry) in unsettled.filter(|(_, entry)| entry.time_left().is_some()) {
                self.newer.insert_within(id, entry, half / 2);
            }
        }
        self.newer.insert_within(id, entry, half);
    }

    /// The records whose entries `is_wanted` picks, newest first.
    pub(super) fn ids(&self, is_wanted: impl Fn(&JournalEntry) -> bool) -> Vec<RecordId> {
        let all = self.newer.entries.iter().chain(&self.older.entries);
        let wanted = all.filter(|(_, entry)| is_wanted(entry));
        let mut ids: Vec<_> = wanted.map(|(id, entry)| (entry.written, *id)).collect();
        ids.sort_unstable();
        ids.into_iter().rev().map(|(_, id)| id).collect()
    }
}

impl Generation {
    fn has_room(&self, entry: &JournalEntry, max_bytes: usize) -> bool {
        let capacity = self.entries.capacity();
        let slots = if self.entries.len() < capacity { capacity } else { 2 * capacity.max(2) };
        slots * SLOT_BYTES + self.value_bytes + entry.bytes() <= max_bytes
    }

    fn insert_within(&mut self, id: RecordId, entry: JournalEntry, max_bytes: usize) {
        if self.has_room(&entry, max_bytes) {
            self.value_bytes += entry.bytes();
            self.entries.insert(id, entry);
        }
    }

    fn remove(&mut self, id: RecordId) -> Option<JournalEntry> {
        let entry = self.entries.remove(&id)?;
        self.value_bytes -= entry.bytes();
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{State, Submit};

    const HOUR: Duration = Duration::from_hours(1);

    fn id(number: u32) -> RecordId {
        RecordId::from_bytes(crate::digest::of_fields([&number.to_be_bytes()[..]]))
    }

    fn entry(state: State) -> JournalEntry {
        let value = Record { owner: [1; 16], state }.encode(&[200; 1000]);
        JournalEntry::new(&value, Instant::now(), HOUR).unwrap()
    }

    #[test]
    fn an_entry_that_can_never_fit_displaces_no_other() {
        let mut entries = JournalEntries::new(100_000);
        let success = || entry(State::Done { payload: None });
        entries.insert(id(0), success());
        for _ in 0..3 {
            entries.insert(id(1), JournalEntry { value: vec![0; 60_000].into(), ..success() });
        }
        assert!(entries.get(id(0)).is_some() && entries.get(id(1)).is_none());
    }

    #[test]
    fn the_newest_successes_and_an_old_doubt_are_kept_within_the_limit() {
        let payload = Some([7; 32]);
        let submit = Submit {
            payload,
            series: [1; 16],
            retention_ms: 1,
            transactional: false,
            doubtful: true,
        };
        for (max_bytes, at_least) in [(100_000, 200), (1 << 20, 3000), (16 << 20, 45_000)] {
            let (mut entries, last) = (JournalEntries::new(max_bytes), 5 * at_least);
            let memory = allocation_counter::measure(|| {
                entries.insert(id(0), entry(State::InDoubt { submit }));
                (1..=last).for_each(|n| entries.insert(id(n), entry(State::Done { payload })));
            });
            assert!(memory.bytes_current <= max_bytes as i64, "{max_bytes}: {memory:?}");
            assert!((last - at_least..=last).all(|number| entries.get(id(number)).is_some()));
            assert!(entries.get(id(0)).is_some() && entries.get(id(1)).is_none());
        }
    }
}
