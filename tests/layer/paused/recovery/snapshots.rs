//! A store that goes back to a snapshot, and so forgets steps that took effect.

use std::io;
use std::sync::Arc;

use tower_once::store::{Entry, MemoryStore, Store, Write};
use tower_once::{Doubt, OnceBuilder, RecordId, Resolution, ResolveError};

use super::ledger::Ledger;
use super::{GRACE, LEASE, listed, on, receipt};
use crate::kit::{SECOND, order};

const SCRIPT: &str = "reserve charge mail";

trait Snapshots {
    fn store(&self) -> Arc<dyn Store>;
    async fn save(&mut self, id: RecordId);
    async fn restore(&mut self, id: RecordId);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Then {
    Retry,
    NoEffectAndRetry,
    Finish,
    Refund,
}

fn refunding<S>(ledger: &Ledger, once: OnceBuilder<S>) -> OnceBuilder<S> {
    let ledger = ledger.clone();
    once.resumable().reconcile("charges", move |doubt: Doubt| {
        let (ledger, steps) = (ledger.clone(), doubt.steps());
        async move {
            ledger.follow(&steps, "reserve", "").await?;
            let charge = steps.step("charge").check(|id| ledger.find(id));
            if charge.run(async |_| io::Result::Ok(0)).await? != 0 {
                ledger.follow(&steps, "refund", "").await?;
            }
            Ok(receipt("cancelled"))
        }
    })
}

async fn nothing_is_repeated_or_overlooked(mut snapshots: impl Snapshots) {
    let places =
        ["start-waits-later", "reserve-waits-later", "charge-waits-before", "charge-waits-later"];
    for place in places {
        for then in [Then::Retry, Then::NoEffectAndRetry, Then::Finish, Then::Refund] {
            let (ledger, case) = (Ledger::default(), format!("{place}-{then:?}"));
            let layer = |store: Arc<dyn Store>| {
                let once = on(&store).namespace(&case).store_timeout(20 * SECOND);
                match then {
                    Then::Refund => refunding(&ledger, once),
                    _ => ledger.finishing(SCRIPT, once),
                }
            };
            let submit = order().key(&case);
            let app = ledger.app(SCRIPT, layer(snapshots.store()));
            let first = submit.clone().doing(place).spawn(&app);
            ledger.gate.has_started(1).await;
            let once = layer(snapshots.store()).build().unwrap();
            let id = once.record_id(&["ann"], &http::Method::POST, "/orders", &case).unwrap();
            snapshots.save(id).await;
            ledger.gate.release();
            assert_eq!(first.await.unwrap(), "200 paid");
            assert_eq!(ledger.lookups(), 0, "a first run asks no check");

            snapshots.restore(id).await;
            let store = snapshots.store();
            // No test waits for a real lease and grace, so it takes their time off the record.
            let Entry { value, ttl, .. } = store.read(id).await.unwrap().unwrap();
            let aged = Write::new(id, value.clone(), ttl - LEASE - GRACE - SECOND);
            store.swap(value, aged).await.unwrap();
            let once = layer(Arc::clone(&store)).build().unwrap();
            assert_eq!(listed(&once).await.len(), 1, "{case}");

            if then == Then::NoEffectAndRetry {
                match (once.resolve(&id, Resolution::NoEffect).await, place) {
                    (Ok(()), "start-waits-later" | "charge-waits-before") => {}
                    (
                        Err(ResolveError::NoOpenStep),
                        "reserve-waits-later" | "charge-waits-later",
                    ) => {}
                    other => panic!("{other:?}"),
                }
            } else if then != Then::Retry {
                assert_eq!(once.sweep().await.unwrap().done, 1, "{case}");
            }
            let (answer, effects) = match then {
                Then::Retry | Then::NoEffectAndRetry => ("200 paid", SCRIPT),
                Then::Finish => ("200 finished again", SCRIPT),
                Then::Refund => ("200 cancelled again", "reserve charge mail refund"),
            };
            assert_eq!(submit.send(&ledger.app(SCRIPT, layer(store))).await, answer, "{case}");
            assert_eq!(ledger.names(), effects, "{case}");
        }
    }
}

#[derive(Default)]
struct InMemory {
    store: MemoryStore,
    saved: Option<Entry>,
}

impl Snapshots for InMemory {
    fn store(&self) -> Arc<dyn Store> {
        Arc::new(self.store.clone())
    }

    async fn save(&mut self, id: RecordId) {
        self.saved = self.store.read(id).await.unwrap();
    }

    async fn restore(&mut self, id: RecordId) {
        let (now, saved) =
            (self.store.read(id).await.unwrap().unwrap(), self.saved.take().unwrap());
        self.store.swap(now.value, Write::new(id, saved.value, saved.ttl)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn in_memory() {
    nothing_is_repeated_or_overlooked(InMemory::default()).await;
}

#[cfg(feature = "redis")]
mod redis {
    use tower_once::store::RedisStore;

    use super::*;

    struct OnRedis {
        server: testbed::Redis,
        store: RedisStore,
    }

    /// With no journal, no instance remembers more than the snapshot does.
    async fn connect(server: &testbed::Redis) -> RedisStore {
        let builder = RedisStore::builder().journal_bytes(0).response_timeout(20 * SECOND);
        builder.connect(server.url()).await.unwrap()
    }

    impl Snapshots for OnRedis {
        fn store(&self) -> Arc<dyn Store> {
            Arc::new(self.store.clone())
        }

        async fn save(&mut self, _: RecordId) {
            self.server.run(&["SAVE"]).await;
        }

        async fn restore(&mut self, _: RecordId) {
            self.server.restart().await;
            self.store = connect(&self.server).await;
        }
    }

    #[tokio::test]
    #[ignore = "needs redis-server"]
    async fn after_a_restart() {
        let server = testbed::Redis::start().await;
        let store = connect(&server).await;
        nothing_is_repeated_or_overlooked(OnRedis { server, store }).await;
    }
}
