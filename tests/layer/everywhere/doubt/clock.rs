//! Runs a scenario on a paused clock, though its store is real.
//!
//! The store's calls run on the outer runtime, and the clock stands still meanwhile. A record is
//! aged by the paused time since the last write. With leases of an hour, the seconds that really
//! pass decide nothing. It serves a scenario with one record, which never expires.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tower_once::RecordId;
use tower_once::store::{Entry, Store, StoreFuture, Write, Written};

use super::LEASE;
use crate::kit::Stores;

pub async fn paused(mut stores: Stores, scenario: impl AsyncFnOnce(Stores) + Send + 'static) {
    let (outer, last_write) = (Handle::current(), Arc::default());
    for store in &mut stores.handles {
        let (outer, last_write) = (outer.clone(), Arc::clone(&last_write));
        *store = Arc::new(Aged { store: Arc::clone(store), outer, last_write });
    }
    let run = || {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async { timeout(10 * LEASE, scenario(stores)).await })
    };
    spawn_blocking(run).await.unwrap().expect("the scenario hangs");
}

struct Aged {
    store: Arc<dyn Store>,
    outer: Handle,
    last_write: Arc<Mutex<Option<Instant>>>,
}

impl Aged {
    /// A paused clock does not advance while a blocking task runs.
    fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Store) -> StoreFuture<'_, T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        let (store, outer) = (Arc::clone(&self.store), self.outer.clone());
        let wait = move || outer.block_on(async { call(&*store).await });
        Box::pin(async { spawn_blocking(wait).await.unwrap() })
    }

    fn noting<'a>(&'a self, write: StoreFuture<'a, Written>) -> StoreFuture<'a, Written> {
        Box::pin(async {
            let written = write.await?;
            if written == Written::Applied {
                *self.last_write.lock() = Some(Instant::now());
            }
            Ok(written)
        })
    }
}

impl Store for Aged {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.noting(self.call(|store| store.insert(write)))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move {
            let entry = self.call(move |store| store.read(id)).await?;
            let age = self.last_write.lock().map(|written| written.elapsed()).unwrap_or_default();
            Ok(entry.map(|entry| Entry::new(entry.value, entry.ttl - age)))
        })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.noting(self.call(|store| store.swap(expected, write)))
    }
}
