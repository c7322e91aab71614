//! The checks that every [`Store`] must pass. Needs the feature `testing`.
//!
//! ```
//! # #[tokio::main] async fn main() {
//! use tower_once::store::{MemoryStore, conformance};
//!
//! conformance::run(MemoryStore::new()).await;
//! # }
//! ```

mod listing;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::task::JoinSet;

use super::{Entry, Scan, Store, StoreErrorKind, Write, Written};
use crate::RecordId;

const MINUTE: Duration = Duration::from_secs(60);
const MOMENT: Duration = Duration::from_millis(100);
const RACERS: u8 = 16;
const RACES: usize = 8;

/// Runs every check against `store`, on records with random ids. It leaves out [`scan`] if the
/// store answers that with [`Unsupported`](StoreErrorKind::Unsupported).
///
/// # Panics
///
/// On the first check that fails, or the first error that the store returns.
pub async fn run(store: impl Store) {
    let store: Arc<dyn Store> = Arc::new(store);
    let fresh = || Probe::fresh(&store);
    insert_writes_only_when_absent(fresh()).await;
    swap_writes_only_over_the_expected_value(fresh()).await;
    swap_sets_the_expiry_of_an_unchanged_value(fresh()).await;
    swap_with_no_time_left_deletes(fresh()).await;
    values_are_compared_byte_for_byte(fresh()).await;
    ids_are_compared_byte_for_byte(fresh()).await;
    large_values_and_long_lives_are_kept(fresh()).await;
    expired_records_are_absent(fresh(), fresh()).await;
    for _ in 0..RACES {
        one_racing_insert_wins(fresh()).await;
        one_racing_swap_wins(fresh()).await;
    }
    one_racing_insert_wins_an_expired_record(fresh()).await;
    racing_swaps_lose_no_update(fresh()).await;
    let first_page = store.scan(Scan::default()).await;
    if !first_page.is_err_and(|error| error.kind() == StoreErrorKind::Unsupported) {
        listing::check(&store).await;
    }
}

/// Checks [`Store::scan`] alone, and fails if `store` has none. The store may hold other records.
///
/// # Panics
///
/// On the first check that fails, or the first error that the store returns.
pub async fn scan(store: impl Store) {
    let store: Arc<dyn Store> = Arc::new(store);
    listing::check(&store).await;
}

#[derive(Clone)]
struct Probe {
    store: Arc<dyn Store>,
    id: RecordId,
}

impl Probe {
    fn fresh(store: &Arc<dyn Store>) -> Self {
        Self { store: Arc::clone(store), id: RecordId::from_bytes(rand::random()) }
    }

    async fn insert(&self, value: &[u8], ttl: Duration) -> Written {
        let write = Write::claim(self.id, Bytes::copy_from_slice(value), ttl);
        self.store.insert(write).await.expect("insert failed")
    }

    async fn swap(&self, expected: &[u8], value: &[u8], ttl: Duration) -> Written {
        let write = Write::new(self.id, Bytes::copy_from_slice(value), ttl);
        self.store.swap(Bytes::copy_from_slice(expected), write).await.expect("swap failed")
    }

    async fn read(&self) -> Option<Entry> {
        self.store.read(self.id).await.expect("read failed")
    }

    async fn assert_holds(&self, value: &[u8], ttl: Duration) {
        let entry = self.read().await.expect("the record is absent");
        assert!(entry.value == value, "the record holds another value");
        let plausible = ttl - MINUTE / 2..=ttl + MOMENT;
        assert!(plausible.contains(&entry.ttl), "{:?} left of {ttl:?}", entry.ttl);
    }

    /// Lets each racer write its own number, and checks that all agree on one winner.
    async fn race<F>(&self, write: impl Fn(Self, u8) -> F)
    where
        F: Future<Output = Written> + Send + 'static,
    {
        let racers: JoinSet<_> = (0..RACERS)
            .map(|racer| {
                let written = write(self.clone(), racer);
                async move { (racer, written.await) }
            })
            .collect();
        let results = racers.join_all().await;
        let winner = self.read().await.expect("no racer won").value;
        for (racer, written) in results {
            let expected = if winner == [racer][..] { Written::Applied } else { found(&winner) };
            assert_eq!(written, expected, "racer {racer}");
        }
    }
}

fn found(value: &[u8]) -> Written {
    Written::Found(Bytes::copy_from_slice(value))
}

async fn insert_writes_only_when_absent(record: Probe) {
    assert_eq!(record.read().await, None);
    assert_eq!(record.insert(b"first", MINUTE).await, Written::Applied);
    assert_eq!(record.insert(b"second", 10 * MINUTE).await, found(b"first"));
    record.assert_holds(b"first", MINUTE).await;
}

async fn swap_writes_only_over_the_expected_value(record: Probe) {
    assert_eq!(record.swap(b"", b"new", MINUTE).await, Written::Absent);
    assert_eq!(record.insert(b"old", MINUTE).await, Written::Applied);
    assert_eq!(record.swap(b"other", b"new", 10 * MINUTE).await, found(b"old"));
    record.assert_holds(b"old", MINUTE).await;
    assert_eq!(record.swap(b"old", b"new", 10 * MINUTE).await, Written::Applied);
    assert_eq!(record.swap(b"old", b"late", MINUTE).await, found(b"new"));
    record.assert_holds(b"new", 10 * MINUTE).await;
}

async fn swap_sets_the_expiry_of_an_unchanged_value(record: Probe) {
    record.insert(b"same", 10 * MINUTE).await;
    for _ in 0..2 {
        assert_eq!(record.swap(b"same", b"same", MINUTE).await, Written::Applied);
    }
    record.assert_holds(b"same", MINUTE).await;
}

async fn swap_with_no_time_left_deletes(record: Probe) {
    record.insert(b"held", MINUTE).await;
    assert_eq!(record.swap(b"other", b"", Duration::ZERO).await, found(b"held"));
    assert_eq!(record.swap(b"held", b"", Duration::ZERO).await, Written::Applied);
    assert_eq!(record.read().await, None);
    assert_eq!(record.insert(b"next", MINUTE).await, Written::Applied);
}

async fn values_are_compared_byte_for_byte(record: Probe) {
    record.insert(b"e\xff", MINUTE).await;
    for near in [&b"E\xff"[..], b"e\xfe", b"e\xff ", b"e\xff\0", b"e"] {
        assert_eq!(record.swap(near, b"new", MINUTE).await, found(b"e\xff"));
    }
    assert_eq!(record.swap(b"e\xff", b"new", MINUTE).await, Written::Applied);
}

async fn ids_are_compared_byte_for_byte(record: Probe) {
    for last in [b'e', b'E', b' ', 0, 0xfe, 0xff] {
        let mut id = *record.id.as_bytes();
        id[31] = last;
        let neighbour = Probe { id: RecordId::from_bytes(id), ..record.clone() };
        assert_eq!(neighbour.insert(b"value", MINUTE).await, Written::Applied);
    }
}

async fn large_values_and_long_lives_are_kept(record: Probe) {
    let large: Vec<u8> = (0..=u8::MAX).cycle().take((1 << 20) + 4096).collect();
    let ages = Duration::from_hours(2000 * 365 * 24);
    assert_eq!(record.insert(b"small", ages).await, Written::Applied);
    record.assert_holds(b"small", ages).await;
    assert_eq!(record.swap(b"small", &large, MINUTE).await, Written::Applied);
    record.assert_holds(&large, MINUTE).await;
    assert!(record.insert(b"other", MINUTE).await == found(&large), "insert cut the value");
}

async fn expired_records_are_absent(inserted: Probe, swapped: Probe) {
    inserted.insert(b"old", MOMENT).await;
    swapped.insert(b"older", MINUTE).await;
    swapped.swap(b"older", b"old", MOMENT).await;
    tokio::time::sleep(2 * MOMENT).await;
    for record in [inserted, swapped] {
        assert_eq!(record.read().await, None);
        assert_eq!(record.swap(b"old", b"new", MINUTE).await, Written::Absent);
        assert_eq!(record.insert(b"new", MINUTE).await, Written::Applied);
        record.assert_holds(b"new", MINUTE).await;
    }
}

async fn one_racing_insert_wins(record: Probe) {
    record.race(|record, racer| async move { record.insert(&[racer], MINUTE).await }).await;
}

async fn one_racing_swap_wins(record: Probe) {
    record.insert(b"start", MINUTE).await;
    record.race(|record, racer| async move { record.swap(b"start", &[racer], MINUTE).await }).await;
}

async fn one_racing_insert_wins_an_expired_record(record: Probe) {
    record.insert(b"old", MOMENT).await;
    tokio::time::sleep(2 * MOMENT).await;
    one_racing_insert_wins(record).await;
}

/// Each racer appends its number. It can lose only to another's success, which bounds its tries.
async fn racing_swaps_lose_no_update(record: Probe) {
    record.insert(&[RACERS], MINUTE).await;
    let append = |racer: u8| {
        let record = record.clone();
        async move {
            let mut seen = Bytes::from_static(&[RACERS]);
            for _ in 0..RACERS {
                match record.swap(&seen, &[&seen[..], &[racer]].concat(), MINUTE).await {
                    Written::Found(value) => seen = value,
                    _ => return,
                }
            }
        }
    };
    (0..RACERS).map(append).collect::<JoinSet<()>>().join_all().await;
    let mut appended = record.read().await.expect("the record is absent").value.to_vec();
    appended.sort_unstable();
    assert_eq!(appended, Vec::from_iter(0..=RACERS));
}
