//! Listing the records that may be in doubt.

use bytes::Bytes;
use tower_once::RecordId;
use tower_once::store::{Page, Scan, Store, StoreErrorKind};

use super::database::Database;
use super::stores::id;
use super::{SqlStore, bytes};

scenarios!(
    settled_and_expired_rows_stay_at_the_server,
    a_page_is_bounded_in_records_and_in_bytes,
    a_cursor_of_another_store_is_refused,
);

const LIVE: u64 = 99_999_999_999_999;

/// Every record, and the pages that they came in.
pub async fn scan_all(store: &SqlStore) -> (Vec<(RecordId, Bytes)>, Vec<Page>) {
    let mut pages = vec![store.scan(Scan::default()).await.unwrap()];
    while let Some(cursor) = pages.last().unwrap().next.clone() {
        pages.push(store.scan(Scan::new(Some(cursor))).await.unwrap());
    }
    let records = pages.iter().flat_map(|page| &page.records);
    (records.map(|(id, entry)| (*id, entry.value.clone())).collect(), pages)
}

fn value(version: u8, state: u8, length: usize) -> Bytes {
    let mut value = vec![b'v'; length];
    (value[0], value[18]) = (version, state);
    value.into()
}

async fn fill(database: &Database, records: &[(RecordId, Bytes)], expires_at: u64) {
    let row = |(id, value): &(RecordId, Bytes)| {
        format!("({}, {}, {expires_at})", bytes(id.as_bytes()), bytes(value))
    };
    let rows = Vec::from_iter(records.iter().map(row)).join(",");
    database.run(&format!("INSERT INTO tower_once VALUES {rows}")).await;
}

async fn settled_and_expired_rows_stay_at_the_server() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    let wanted = [
        (id(0), value(1, 0, 40)),
        (id(2000), value(1, 3, 40)),
        (id(4000), value(2, 1, 40)),
        (id(6000), Bytes::from_static(&[1])),
        (id(8000), Bytes::new()),
        (RecordId::from_bytes([0xff; 32]), value(1, 3, 19)),
    ];
    let settled = (0..10_000).map(|n| (id(2 * n + 1), value(1, 1 + (n % 2) as u8, 20)));
    fill(&database, &Vec::from_iter(settled), LIVE).await;
    fill(&database, &wanted, LIVE).await;
    fill(&database, &[(id(2), value(1, 0, 40))], 1).await;

    let (found, pages) = scan_all(&store).await;
    assert_eq!(found, wanted);
    // No page examines more than 8,193 rows, however quick the server.
    let ends = pages.iter().filter_map(|page| page.next.as_ref());
    let rows_before = ends.map(|next| u16::from_be_bytes([next[0], next[1]]) / 2);
    let bounds = Vec::from_iter([0].into_iter().chain(rows_before).chain([10_000]));
    assert!(bounds.windows(2).all(|page| page[1] - page[0] <= 8193), "{bounds:?}");
}

async fn a_page_is_bounded_in_records_and_in_bytes() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    let length = |n| match n {
        1500..1505 => 600_000,
        1600..1630 => 5000,
        _ => 20,
    };
    let wanted = Vec::from_iter((0..2000).map(|n| (id(n), value(1, 3, length(n)))));
    fill(&database, &wanted, LIVE).await;

    let (found, pages) = scan_all(&store).await;
    assert!(found == wanted, "{} of {} records", found.len(), wanted.len());
    for page in pages {
        let size: usize = page.records.iter().map(|(_, entry)| entry.value.len()).sum();
        assert!(page.records.len() <= 256 && size < 1_300_000, "{page:?} of {size} bytes");
    }
}

async fn a_cursor_of_another_store_is_refused() {
    let database = Database::empty().await;
    let error = database.store(1).await.scan(Scan::new(Some("17".into()))).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused);
    assert!(error.to_string().contains("cursor"), "{error}");
}
