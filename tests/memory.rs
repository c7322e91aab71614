//! The embedded store, and what the conformance suite makes of flawed copies of it.

#[path = "doubles/faulty.rs"]
mod faulty;
#[path = "doubles/hooked.rs"]
mod hooked;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower::{Layer, ServiceExt, service_fn};
use tower_once::store::{
    MemoryStore, Page, Scan, Store, StoreErrorKind, StoreFuture, Write, Written, conformance,
};
use tower_once::{OnceLayer, RecordId, Scope};

use crate::faulty::Faulty;
use crate::hooked::{Call, Hooked, Hooks};

const HOUR: Duration = Duration::from_secs(3600);
const KIB: usize = 1024;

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

fn paused_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn sweeps_on_a_second_runtime_when_the_first_is_idle_or_gone() {
    for first_is_kept in [true, false] {
        let (store, first) = (MemoryStore::new(), paused_runtime());
        first.block_on(async { store.insert(claim(0, HOUR)).await.unwrap() });
        let _idle = first_is_kept.then_some(first);
        paused_runtime().block_on(async {
            store.insert(claim(1, HOUR)).await.unwrap();
            tokio::time::sleep(2 * HOUR).await;
        });
        assert_eq!(store.used_bytes(), 0, "first_is_kept: {first_is_kept}");
    }
}

#[test]
fn a_sweep_that_its_runtime_left_midway_is_finished_on_another() {
    let (store, first) = (MemoryStore::new(), paused_runtime());
    first.block_on(async {
        for number in 1..=u8::MAX {
            store.insert(claim(number, Duration::from_millis(1))).await.unwrap();
        }
        let full = store.used_bytes();
        tokio::time::sleep(Duration::from_millis(500)).await;
        tokio::time::advance(Duration::from_secs(1)).await;
        while store.used_bytes() == full {
            tokio::task::yield_now().await;
        }
    });
    let left = store.used_bytes();
    assert!(left > 0, "the first sweep got to its end");
    paused_runtime().block_on(async {
        store.insert(claim(0, 2 * HOUR)).await.unwrap();
        let one_record = store.used_bytes() - left;
        tokio::time::sleep(HOUR).await;
        assert_eq!(store.used_bytes(), one_record);
    });
}

/// A layer whose handler answers with as many bytes as it is asked for.
#[derive(Clone)]
struct Downloads {
    store: MemoryStore,
    layer: OnceLayer,
    runs: Arc<AtomicUsize>,
}

impl Downloads {
    fn on(store: MemoryStore) -> Self {
        let layer = OnceLayer::builder(store.clone(), Scope::shared()).build().unwrap();
        Self { store, layer, runs: Arc::default() }
    }

    /// Gives `ran`, `replayed`, or the refusal's code.
    async fn send(&self, key: impl ToString, size: usize) -> String {
        let runs = Arc::clone(&self.runs);
        let handler = service_fn(move |_| {
            runs.fetch_add(1, Ordering::Relaxed);
            let response = http::Response::new(Full::new(Bytes::from(vec![7; size])));
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let request = http::Request::post("/").header("idempotency-key", key.to_string());
        let request = request.body(Full::new(Bytes::new())).unwrap();
        let (head, body) = self.layer.layer(handler).oneshot(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        if let Some(code) = head.headers.get("once-code") {
            return code.to_str().unwrap().to_owned();
        }
        assert_eq!(body.len(), size);
        if head.headers.contains_key("idempotent-replayed") { "replayed" } else { "ran" }.to_owned()
    }
}

#[tokio::test(start_paused = true)]
async fn large_responses_give_way_and_no_key_runs_again() {
    let app = Downloads::on(MemoryStore::new());
    assert_eq!(app.send("small", 200).await, "ran");
    assert_eq!(app.send("medium", 100 * KIB).await, "ran");
    for key in 0..300 {
        assert_eq!(app.send(key, 1_000_000).await, "ran", "key {key}");
        assert!(app.store.used_bytes() <= 224 << 20);
        tokio::time::advance(Duration::from_millis(1)).await;
    }
    // 234 of them fit in 224 MiB.
    for key in 0..300 {
        let expected = if key < 300 - 234 { "duplicate" } else { "replayed" };
        assert_eq!(app.send(key, 1_000_000).await, expected, "key {key}");
    }
    assert_eq!(app.send("small", 200).await, "replayed");
    assert_eq!(app.send("medium", 100 * KIB).await, "replayed");
    assert_eq!(app.runs.load(Ordering::Relaxed), 302);

    tokio::time::sleep(25 * HOUR).await;
    assert_eq!(app.store.used_bytes(), 0);
}

#[tokio::test]
async fn no_response_gives_way_to_a_far_larger_one() {
    let app = Downloads::on(MemoryStore::with_max_bytes(512 * KIB));
    for key in 0..100 {
        assert_eq!(app.send(key, 4 * KIB).await, "ran");
    }
    // The first fits in the last eighth until the next claim, and the second does not fit at all.
    assert_eq!(app.send("large", 64 * KIB).await, "ran");
    assert_eq!(app.send("large", 64 * KIB).await, "replayed");
    assert_eq!(app.send("larger", 256 * KIB).await, "ran");
    assert_eq!(app.send("large", 64 * KIB).await, "duplicate");
    assert_eq!(app.send("larger", 256 * KIB).await, "duplicate");
    for key in 0..100 {
        assert_eq!(app.send(key, 4 * KIB).await, "replayed");
    }
}

#[tokio::test]
async fn claims_are_refused_only_once_no_large_response_is_left() {
    let app = Downloads::on(MemoryStore::with_max_bytes(64 * KIB));
    assert_eq!(app.send("large", 2 * KIB).await, "ran");
    let mut held = 0;
    while app.send(held, 500).await == "ran" {
        held += 1;
    }
    assert_eq!(app.send(held, 500).await, "store-unavailable");
    assert_eq!(app.send("large", 2 * KIB).await, "duplicate");
    for key in 0..held {
        assert_eq!(app.send(key, 500).await, "replayed");
    }
    assert_eq!(app.runs.load(Ordering::Relaxed), held + 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn racing_large_responses_get_nobody_refused() {
    let app = Downloads::on(MemoryStore::with_max_bytes(1024 * KIB));
    let client = |client: usize| {
        let app = app.clone();
        async move {
            for number in 0..200 {
                let (key, size) = (client * 1000 + number, KIB << (number % 8));
                assert_eq!(app.send(key, size).await, "ran");
                let again = app.send(key, size).await;
                assert!(again == "replayed" || again == "duplicate", "{again}");
                assert!(app.store.used_bytes() <= 1024 * KIB);
            }
        }
    };
    (0..4).map(client).collect::<JoinSet<()>>().join_all().await;
    assert_eq!(app.runs.load(Ordering::Relaxed), 800);
}

#[tokio::test]
async fn a_scan_refuses_another_stores_cursor() {
    let error = MemoryStore::new().scan(Scan::new(Some("17:0".into()))).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused);
}

#[tokio::test(start_paused = true)]
async fn passes_the_scan_checks_among_other_records() {
    let store = MemoryStore::new();
    for number in 0..100 {
        store.insert(claim(number, HOUR)).await.unwrap();
    }
    conformance::scan(store).await;
}

/// Spoils each page of its scan.
struct Flaw(fn(&mut Page));

impl Hooks for Flaw {
    fn scan(&self, call: Call<Page>) -> StoreFuture<'_, Page> {
        Box::pin(async {
            let mut page = call.await?;
            self.0(&mut page);
            Ok(page)
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_with_no_scan_passes_unless_that_is_required() {
    conformance::run(Faulty::memory()).await;
    let required = tokio::spawn(conformance::scan(Faulty::memory()));
    assert!(required.await.unwrap_err().is_panic());
}

#[tokio::test(start_paused = true)]
async fn the_suite_fails_a_flawed_scan() {
    let flaws: [fn(&mut Page); 5] = [
        |page| page.next = None,
        |page| page.next = Some(Bytes::from_static(&[0])),
        |page| page.records.retain(|(_, entry)| entry.value.len() > 18),
        |page| page.records.iter_mut().for_each(|(_, entry)| entry.value.truncate(1024)),
        |page| page.records.iter_mut().for_each(|(_, entry)| entry.ttl /= 1000),
    ];
    for (number, flaw) in flaws.into_iter().enumerate() {
        let store = Hooked::new(Arc::new(MemoryStore::new()), Arc::new(Flaw(flaw)));
        let suite = tokio::spawn(conformance::run(store));
        assert!(suite.await.is_err(), "flaw {number} passed");
    }
}
