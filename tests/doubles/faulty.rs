//! A store that counts its calls, and fails as it is told.
//!
//! It has only the three required operations, so it also stands for a store with no scan.
#![allow(dead_code, reason = "each test target uses a part")]

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tower_once::RecordId;
use tower_once::store::{
    Entry, MemoryStore, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};

#[derive(Clone, Copy, Default)]
pub enum Fault {
    #[default]
    None,
    /// Nothing is sent.
    Down,
    /// Nothing lands, and nothing answers.
    Frozen,
    /// Claims and reads work, but no swap lands or answers.
    SwapsFrozen,
    /// The next call lands, and its reply is lost.
    LoseReply,
    /// The next call lands twice, and the second reply comes back.
    Repeat,
    /// The next call lands after this long, whether or not anybody still waits.
    Delay(Duration),
}

#[derive(Clone)]
pub struct Faulty {
    store: Arc<dyn Store>,
    fault: Arc<Mutex<Fault>>,
    calls: Arc<Mutex<Vec<&'static str>>>,
}

impl Faulty {
    pub fn over(store: Arc<dyn Store>) -> Self {
        Self { store, fault: Arc::default(), calls: Arc::default() }
    }

    pub fn memory() -> Self {
        Self::over(Arc::new(MemoryStore::new()))
    }

    pub fn set(&self, fault: Fault) {
        *self.fault.lock() = fault;
    }

    pub fn set_down(&self, is_down: bool) {
        self.set(if is_down { Fault::Down } else { Fault::None });
    }

    /// The calls since the last time that this was asked.
    pub fn calls(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.calls.lock())
    }

    fn call<T: Send + 'static>(
        &self,
        name: &'static str,
        call: impl Fn(&dyn Store) -> StoreFuture<'_, T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        self.calls.lock().push(name);
        let mut current = self.fault.lock();
        let fault = match *current {
            lasting @ (Fault::Down | Fault::Frozen | Fault::SwapsFrozen) => lasting,
            _ => std::mem::take(&mut *current),
        };
        let store = Arc::clone(&self.store);
        let work = async move {
            match fault {
                Fault::None => {}
                Fault::SwapsFrozen if name != "swap" => {}
                Fault::Down => return Err(StoreError::new(StoreErrorKind::Refused, "down")),
                Fault::Frozen | Fault::SwapsFrozen => std::future::pending().await,
                Fault::LoseReply => {
                    call(&*store).await?;
                    return Err(StoreError::new(StoreErrorKind::Uncertain, "the reply was lost"));
                }
                Fault::Repeat => drop(call(&*store).await?),
                Fault::Delay(delay) => tokio::time::sleep(delay).await,
            }
            call(&*store).await
        };
        match fault {
            Fault::Delay(_) => Box::pin(tokio::spawn(work).map(Result::unwrap)),
            _ => Box::pin(work),
        }
    }
}

impl Store for Faulty {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.call("insert", move |store| store.insert(write.clone()))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        self.call("read", move |store| store.read(id))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.call("swap", move |store| store.swap(expected.clone(), write.clone()))
    }
}
