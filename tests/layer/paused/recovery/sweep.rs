//! Doubts whose clients never come back.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower_once::store::{MemoryStore, Page, Store, StoreFuture};
use tower_once::{Doubt, OnceLayer};

use super::ledger::Ledger;
use super::log::Log;
use super::{DAY, GRACE, Lookup, MOMENT, Says, listed, on, receipt};
use crate::hooked::{Call, Hooked, Hooks};
use crate::kit::{Handler, SECOND, keyed, order};

#[tokio::test(start_paused = true)]
async fn a_sweep_settles_what_it_can_and_counts_the_rest() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::NoEffect));
    let once = lookup.on(on(&MemoryStore::new())).build().unwrap();
    let app = handler.router().layer(once.clone());
    order().key("old").doing("500").send(&app).await;
    sleep(GRACE).await;
    order().key("new").doing("500").send(&app).await;

    let first = once.sweep().await.unwrap();
    assert_eq!((first.found, first.no_effect, first.done, first.left), (2, 1, 0, 1));
    lookup.say(Says::Done, 0);
    sleep(SECOND).await;
    let second = once.sweep().await.unwrap();
    assert_eq!((second.found, second.done, second.left), (1, 1, 0));
    assert_eq!(order().key("old").send(&app).await, "201 run 3");
    assert_eq!(order().key("new").send(&app).await, "200 found again");
}

#[tokio::test(start_paused = true)]
async fn a_sweep_makes_a_bounded_number_of_calls_at_a_time() {
    let (handler, lookup) = (Handler::default(), Lookup::saying(Says::Done));
    lookup.say(Says::Done, 1);
    let once = lookup.on(on(&MemoryStore::new())).build().unwrap();
    for key in 0..100 {
        order().key(key.to_string()).doing("500").send(&handler.router().layer(once.clone())).await;
    }
    let sweep = tokio::spawn(async move { once.sweep().await.unwrap() });
    sleep(SECOND / 2).await;
    assert_eq!(lookup.calls(), 16);
    assert_eq!((sweep.await.unwrap().done, lookup.calls()), (100, 100));
}

#[tokio::test(start_paused = true)]
async fn a_sweep_with_no_reconciler_reports_age_and_expiry() {
    let once = on(&MemoryStore::new()).doubt_retention(DAY / 24).build().unwrap();
    keyed().doing("500").send(&Handler::default().router().layer(once.clone())).await;
    sleep(50 * 60 * SECOND).await;
    let counts = once.sweep().await.unwrap();
    assert_eq!((counts.left, counts.expiring, counts.oldest), (1, 0, 50 * 60 * SECOND));
    sleep(5 * 60 * SECOND).await;
    assert_eq!(once.sweep().await.unwrap().expiring, 1);
}

#[tokio::test(start_paused = true)]
async fn instances_take_turns_and_another_carries_on_when_one_stops() {
    let (store, handler, every) = (MemoryStore::new(), Handler::default(), 100 * SECOND);
    let lookup = Lookup::saying(Says::CannotTell);
    let once = lookup.on(on(&store)).grace(SECOND).build().unwrap();
    keyed().doing("500").send(&handler.router().layer(once.clone())).await;

    let first = tokio::spawn(once.sweep_every(every));
    let mut others = JoinSet::new();
    for _ in 0..3 {
        sleep(20 * SECOND).await;
        others.spawn(lookup.on(on(&store)).build().unwrap().sweep_every(every));
    }
    sleep(4 * every).await;
    assert_eq!(lookup.calls(), 5);
    first.abort();
    lookup.say(Says::Done, 0);
    sleep(every + MOMENT).await;
    assert!(listed(&once).await.is_empty());
}

/// Leaves a doubt for each of these keys.
async fn leave_doubts(once: &OnceLayer, keys: impl IntoIterator<Item: ToString>) {
    let app = Handler::default().router().layer(once.clone());
    for key in keys {
        order().key(key.to_string()).doing("500").send(&app).await;
    }
}

/// Hangs for a key that starts with `hang`, and finds every other effect.
fn hanging(store: &MemoryStore) -> OnceLayer {
    let once = on(store).reconcile("charges", async |doubt: Doubt| {
        if doubt.key().is_some_and(|key| key.starts_with("hang")) {
            std::future::pending::<()>().await;
        }
        Ok(receipt("found"))
    });
    once.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn lookups_that_hang_delay_no_other_doubt_and_end_with_the_grace() {
    let (store, log) = (MemoryStore::new(), Log::start());
    let once = hanging(&store);
    leave_doubts(&once, (0..40).map(|key| format!("hang {key}")).chain(["old".into()])).await;
    tokio::spawn(once.sweep_every(SECOND));
    sleep(5 * SECOND).await;
    leave_doubts(&once, ["new"]).await;
    sleep(2 * SECOND).await;
    let app = Handler::default().behind(on(&store));
    for key in ["old", "new"] {
        assert_eq!(order().key(key).send(&app).await, "200 found again");
    }
    assert_eq!(order().key("hang 0").send(&app).await, "409 in-flight");
    sleep(GRACE).await;
    log.assert_line(&["WARN", "record_id=", "no answer within `lookup_timeout`"]);
}

#[tokio::test(start_paused = true)]
async fn a_lookup_that_hangs_delays_neither_its_caller_nor_a_shutdown() {
    let once = hanging(&MemoryStore::new());
    leave_doubts(&once, ["hang"]).await;
    let started = Instant::now();
    assert_eq!((once.sweep().await.unwrap().failed, started.elapsed()), (1, GRACE));
    sleep(GRACE).await;
    let retry = order().key("hang").send(&Handler::default().router().layer(once.clone())).await;
    assert_eq!((&*retry.summary(), started.elapsed()), ("500 in-doubt", 3 * GRACE));

    tokio::spawn(once.sweep_every(SECOND));
    sleep(5 * SECOND).await;
    assert!(listed(&once).await.is_empty(), "a lookup holds the record");
    timeout(2 * SECOND, once.drain()).await.unwrap();
    assert_eq!(listed(&once).await.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reconciler_gets_its_time_for_each_step() {
    let (store, ledger) = (MemoryStore::new(), Ledger::default());
    let shared = ledger.clone();
    let once = on(&store).resumable().reconcile("charges", move |doubt: Doubt| {
        let (ledger, steps) = (shared.clone(), doubt.steps());
        async move {
            for name in ["reserve", "charge", "book", "mail"] {
                let slowly = async |id| {
                    sleep(GRACE - SECOND).await;
                    ledger.book(name, id, "").await
                };
                steps.step(name).run(slowly).await?;
            }
            Ok(receipt("finished"))
        }
    });
    let app = ledger.app("reserve charge", Lookup::saying(Says::Panic).on(on(&store)));
    keyed().doing("charge-is-refused-before").send(&app).await;
    sleep(GRACE).await;
    assert_eq!(once.build().unwrap().sweep().await.unwrap().done, 1);
    assert_eq!(ledger.names(), "reserve charge book mail");
}

#[derive(Default)]
struct SlowScans {
    starts: Mutex<Vec<Instant>>,
}

const SLOW_SCAN: Duration = Duration::from_secs(100);

impl Hooks for SlowScans {
    fn scan(&self, call: Call<Page>) -> StoreFuture<'_, Page> {
        self.starts.lock().push(Instant::now());
        Box::pin(async {
            sleep(SLOW_SCAN).await;
            call.await
        })
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_that_outlasts_its_pause_and_the_lease_still_runs_alone() {
    let scans = Arc::new(SlowScans::default());
    let store: Arc<dyn Store> =
        Arc::new(Hooked::new(Arc::new(MemoryStore::new()), Arc::clone(&scans)));
    for _ in 0..3 {
        let once = on(&store).store_timeout(2 * SLOW_SCAN);
        tokio::spawn(once.build().unwrap().sweep_every(5 * SECOND));
        sleep(SECOND).await;
    }
    sleep(10 * SLOW_SCAN).await;
    let starts = scans.starts.lock();
    assert!(starts.len() >= 9, "{starts:?}");
    assert!(starts.windows(2).all(|pair| pair[1] - pair[0] >= SLOW_SCAN), "{starts:?}");
}

#[tokio::test(start_paused = true)]
async fn sweeps_that_overlap_do_not_count_each_others_doubts_as_left() {
    let (store, lookup) = (MemoryStore::new(), Lookup::saying(Says::Done));
    lookup.say(Says::Done, 2);
    let [first, second] = [0, 1].map(|_| lookup.on(on(&store)).build().unwrap());
    leave_doubts(&first, 0..200).await;
    let (first, second) = tokio::try_join!(first.sweep(), second.sweep()).unwrap();
    assert!(first.done > 0 && second.done > 0);
    assert_eq!((first.done + second.done, first.left + second.left), (200, 0));
    assert_eq!(lookup.calls(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_doubt_expires_by_the_retention_of_its_own_layer() {
    let store = MemoryStore::new();
    leave_doubts(&on(&store).doubt_retention(DAY).build().unwrap(), ["other"]).await;
    let once = Lookup::saying(Says::Done).on(on(&store)).build().unwrap();
    let sweep = once.sweep().await.unwrap();
    assert_eq!((sweep.left, sweep.expiring), (1, 0));
    sleep(DAY * 19 / 20).await;
    assert_eq!(once.sweep().await.unwrap().expiring, 1);
}

#[tokio::test(start_paused = true)]
async fn the_log_says_how_many_doubts_no_reconciler_will_get_and_why() {
    let (store, lookup, log) = (MemoryStore::new(), Lookup::saying(Says::CannotTell), Log::start());
    leave_doubts(&on(&store).build().unwrap(), 0..3).await;
    let once = lookup.on(on(&store)).build().unwrap();
    leave_doubts(&once, ["after the deploy"]).await;
    order().doing("500").send(&Handler::default().router().layer(once.clone())).await;
    let sweep = once.sweep().await.unwrap();
    assert_eq!((sweep.left, sweep.need_operator, lookup.calls()), (5, 4, 1));
    log.assert_line(&["WARN", "need an operator", "count=3", "had no reconciler"]);
    log.assert_line(&["WARN", "need an operator", "count=1", "no idempotency key"]);
}

#[cfg(feature = "postgres")]
mod failed_probes {
    use bytes::Bytes;
    use tower_once::RecordId;
    use tower_once::store::{Entry, PostgresStore, Scan, Write, Written};
    use tower_once::testing::Transactions;

    use super::*;

    /// Keeps its records in memory, and probes through a pool that is closed.
    #[derive(Clone)]
    struct Unprobed(MemoryStore, PostgresStore);

    impl Store for Unprobed {
        fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
            self.0.insert(write)
        }

        fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
            self.0.read(id)
        }

        fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
            self.0.swap(expected, write)
        }

        fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
            self.0.scan(scan)
        }

        fn transactions(&self) -> Option<Transactions> {
            self.1.transactions()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn do_not_end_a_sweep() {
        let pool = sqlx::PgPool::connect_lazy("postgres://127.0.0.1/unused").unwrap();
        pool.close().await;
        let (store, lookup) = (MemoryStore::new(), Lookup::saying(Says::Done));
        let app = |once| Handler::default().behind(lookup.on(once));
        super::super::crash(&store, keyed().doing("hang"), app).await;
        let once = lookup.on(on(&Unprobed(store, PostgresStore::new(pool)))).build().unwrap();
        leave_doubts(&once, 0..50).await;
        let sweep = once.sweep().await.unwrap();
        assert_eq!((sweep.done, sweep.failed, sweep.left), (50, 1, 1));
    }
}
