//! Runs a scenario on a paused clock, though its store is real.
//!
//! The store's calls run on the outer runtime, and the clock stands still meanwhile. A record is
//! aged by the paused time since the last write. With leases of an hour, the seconds that really
//! pass decide nothing. It serves a scenario with one record, which never expires.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout};
use tower_once::RecordId;
use tower_once::store::{Entry, StoreFuture, Written};

use super::LEASE;
use crate::hooked::{Call, Hooked, Hooks};
use crate::kit::Stores;

pub async fn paused(mut stores: Stores, scenario: impl AsyncFnOnce(Stores) + Send + 'static) {
    let aging = Arc::new(Aging { outer: Handle::current(), last_write: Mutex::default() });
    for store in &mut stores.handles {
        *store = Arc::new(Hooked::new(Arc::clone(store), Arc::clone(&aging)));
    }
    let run = || {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async { timeout(10 * LEASE, scenario(stores)).await })
    };
    spawn_blocking(run).await.unwrap().expect("the scenario hangs");
}

struct Aging {
    outer: Handle,
    last_write: Mutex<Option<Instant>>,
}

impl Aging {
    /// A paused clock does not advance while a blocking task runs.
    fn outside<T: Send + 'static>(&self, call: Call<T>) -> Call<T> {
        let outer = self.outer.clone();
        Box::pin(async { spawn_blocking(move || outer.block_on(call)).await.unwrap() })
    }
}

impl Hooks for Aging {
    fn write(&self, _: RecordId, call: Call<Written>) -> StoreFuture<'_, Written> {
        Box::pin(async {
            let written = self.outside(call).await?;
            if written == Written::Applied {
                *self.last_write.lock() = Some(Instant::now());
            }
            Ok(written)
        })
    }

    fn read(&self, call: Call<Option<Entry>>) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async {
            let entry = self.outside(call).await?;
            let age = self.last_write.lock().map(|written| written.elapsed()).unwrap_or_default();
            Ok(entry.map(|entry| Entry::new(entry.value, entry.ttl - age)))
        })
    }

    /// The paused clock would run on while one waits for the database.
    fn allows_transactions(&self) -> bool {
        false
    }
}
