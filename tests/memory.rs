//! The embedded store, called directly.

use std::time::Duration;

use bytes::Bytes;
use tower_once::RecordId;
use tower_once::store::{MemoryStore, Store, StoreErrorKind, Write, Written, conformance};

const HOUR: Duration = Duration::from_secs(3600);

fn id(number: u8) -> RecordId {
    RecordId::from_bytes([number; 32])
}

fn claim(number: u8, ttl: Duration) -> Write {
    Write::claim(id(number), Bytes::from_static(b"claim"), ttl)
}

#[tokio::test(flavor = "multi_thread")]
async fn passes_the_conformance_suite() {
    conformance::run(MemoryStore::new()).await;
}

#[tokio::test(start_paused = true)]
async fn removes_expired_records_unasked() {
    let store = MemoryStore::new();
    store.insert(claim(0, HOUR)).await.unwrap();
    let one_record = store.used_bytes();
    for number in 1..100 {
        store.insert(claim(number, Duration::from_secs(5))).await.unwrap();
    }
    assert_eq!(store.used_bytes(), 100 * one_record);

    tokio::time::sleep(Duration::from_secs(7)).await;
    assert_eq!(store.used_bytes(), one_record);
    tokio::time::sleep(HOUR).await;
    assert_eq!(store.used_bytes(), 0);
}

#[tokio::test]
async fn when_full_refuses_claims_and_keeps_every_record() {
    let store = MemoryStore::with_max_bytes(8192);
    let mut held = 0;
    let error = loop {
        match store.insert(claim(held, HOUR)).await {
            Ok(_) => held += 1,
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), StoreErrorKind::Full);
    assert!(held > 30, "only {held} records fit");
    for number in 0..held {
        let written = store.insert(claim(number, HOUR)).await.unwrap();
        assert_eq!(written, Written::Found("claim".into()));
    }

    let settle = |number, size| {
        store.swap("claim".into(), Write::new(id(number), vec![0; size].into(), HOUR))
    };
    assert_eq!(settle(0, 900).await.unwrap(), Written::Applied);
    assert_eq!(settle(1, 900).await.unwrap_err().kind(), StoreErrorKind::Full);
    assert!(store.used_bytes() <= 8192);
}

#[test]
fn record_ids_parse_back_from_their_text() {
    assert_eq!(id(0xab).to_string(), "ab".repeat(32));
    assert_eq!("AB".repeat(32).parse::<RecordId>().unwrap(), id(0xab));
    assert!("ab".parse::<RecordId>().is_err());
}

#[tokio::test(start_paused = true)]
async fn sweeps_more_than_one_batch_from_a_shard() {
    let store = MemoryStore::new();
    for number in 0..1000_u16 {
        let mut id = [0; 32];
        id[..2].copy_from_slice(&number.to_be_bytes());
        let ttl = if number == 0 { HOUR } else { Duration::from_secs(1) };
        store.insert(Write::claim(RecordId::from_bytes(id), "claim".into(), ttl)).await.unwrap();
    }
    let one_record = store.used_bytes() / 1000;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    assert_eq!(store.used_bytes(), one_record);
}
