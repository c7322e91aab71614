//! The checks of [`Store::scan`].

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{MINUTE, MOMENT, Probe};
use crate::RecordId;
use crate::store::{Entry, Scan, Store, Written};

const LIFE: Duration = Duration::from_hours(1);
/// Enough to fall into several pages of a store that goes by id.
const PLANTED: u8 = 40;
/// A scan that has not ended by now goes in circles.
const MAX_PAGES: usize = 100_000;
const PENDING: u8 = 0;
const IN_DOUBT: u8 = 3;

/// Every other byte is `filler`, so a store that looks for the state elsewhere is found out.
fn value(version: u8, state: u8, filler: u8, length: usize) -> Vec<u8> {
    let mut value = vec![filler; length];
    value[0] = version;
    value[Scan::STATE_AT] = state;
    value
}

fn wanted_values() -> Vec<Vec<u8>> {
    let [done, free] = Scan::SETTLED;
    let mut values = vec![
        value(Scan::VERSION, IN_DOUBT, done, 100),
        value(Scan::VERSION, IN_DOUBT, 0xff, 100_000),
        // What a later release or another program wrote is in doubt too.
        value(Scan::VERSION, 0xff, free, Scan::STATE_AT + 1),
        value(Scan::VERSION + 1, done, done, 100),
        vec![Scan::VERSION; Scan::STATE_AT],
        b"text".to_vec(),
    ];
    values.extend((0..PLANTED).map(|filler| value(Scan::VERSION, PENDING, filler, 100)));
    values
}

pub(super) async fn check(store: &Arc<dyn Store>) {
    let started = Instant::now();
    let plant = async |value: &[u8], ttl| {
        let record = Probe::fresh(store);
        assert_eq!(record.insert(value, ttl).await, Written::Applied);
        record
    };
    let pending = value(Scan::VERSION, PENDING, 0, 100);
    let free = value(Scan::VERSION, Scan::SETTLED[1], 0, 100);

    let mut wanted = HashMap::new();
    for value in wanted_values() {
        wanted.insert(plant(&value, LIFE).await.id, value);
    }
    let claimed = plant(&free, 10 * MINUTE).await;
    assert_eq!(claimed.swap(&free, &pending, LIFE).await, Written::Applied);
    wanted.insert(claimed.id, pending.clone());

    let (expired, deleted) = (plant(&pending, MOMENT).await, plant(&pending, LIFE).await);
    assert_eq!(deleted.swap(&pending, b"", Duration::ZERO).await, Written::Applied);
    let mut passing = HashSet::new();
    for _ in 0..PLANTED / 2 {
        passing.insert(plant(&pending, LIFE).await.id);
    }
    tokio::time::sleep(2 * MOMENT).await;

    let delete = async |id: RecordId, value: &[u8]| {
        Probe { store: Arc::clone(store), id }.swap(value, b"", Duration::ZERO).await;
    };
    let mut missing: HashSet<_> = wanted.keys().copied().collect();
    let mut cursor = None;
    for pages in 1.. {
        let page = store.scan(Scan::new(cursor)).await.expect("scan failed");
        for (id, Entry { value, ttl }) in page.records {
            assert_ne!(id, expired.id, "the scan gave an expired record");
            assert_ne!(id, deleted.id, "the scan gave a deleted record");
            if let Some(planted) = wanted.get(&id) {
                assert!(value == *planted, "the scan gave another value, or a part of it");
                let plausible = LIFE.saturating_sub(started.elapsed() + MINUTE)..=LIFE + MOMENT;
                assert!(plausible.contains(&ttl), "the scan gave {ttl:?} left of {LIFE:?}");
                missing.remove(&id);
            }
            // A cursor that counts records would now skip one.
            if passing.remove(&id) {
                delete(id, &pending).await;
            }
        }
        cursor = page.next;
        if cursor.is_none() {
            break;
        }
        assert!(pages < MAX_PAGES, "the scan does not end");
    }
    let missed = missing.len() + passing.len();
    assert!(missed == 0, "the scan missed {missed} records");

    // Left behind, they would be listed as doubts.
    for (id, value) in wanted {
        delete(id, &value).await;
    }
}
