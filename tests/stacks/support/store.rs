//! A store that a test can switch off.

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use tower_once::RecordId;
use tower_once::store::{
    Entry, MemoryStore, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};

#[derive(Clone, Default)]
pub struct Switchable {
    records: MemoryStore,
    down: Arc<AtomicBool>,
}

impl Switchable {
    pub fn set_down(&self, down: bool) {
        self.down.store(down, Ordering::SeqCst);
    }

    fn call<'a, T: Send + 'a>(
        &self,
        call: impl FnOnce() -> StoreFuture<'a, T>,
    ) -> StoreFuture<'a, T> {
        if self.down.load(Ordering::SeqCst) {
            return Box::pin(ready(Err(StoreError::new(StoreErrorKind::Refused, "switched off"))));
        }
        call()
    }
}

impl Store for Switchable {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.call(|| self.records.insert(write))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        self.call(|| self.records.read(id))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.call(|| self.records.swap(expected, write))
    }
}
