//! A store that passes every call on to a real one, through a test's own code.

use std::sync::Arc;

use bytes::Bytes;
use tower_once::RecordId;
use tower_once::store::{Entry, Page, Scan, Store, StoreFuture, Write, Written};
use tower_once::testing::Transactions;

/// A call to the real store. Nothing is sent until it is awaited.
pub type Call<T> = StoreFuture<'static, T>;

pub trait Hooks: Send + Sync + 'static {
    fn before_swap(&self, _write: &Write) {}

    /// Surrounds an insert or a swap.
    fn write(&self, _id: RecordId, call: Call<Written>) -> StoreFuture<'_, Written> {
        call
    }

    fn read(&self, call: Call<Option<Entry>>) -> StoreFuture<'_, Option<Entry>> {
        call
    }

    fn scan(&self, call: Call<Page>) -> StoreFuture<'_, Page> {
        call
    }

    /// Transactions go to the real store directly, past the other hooks.
    fn allows_transactions(&self) -> bool {
        true
    }
}

pub struct Hooked {
    store: Arc<dyn Store>,
    hooks: Arc<dyn Hooks>,
}

impl Hooked {
    pub fn new(store: Arc<dyn Store>, hooks: Arc<impl Hooks>) -> Self {
        Self { store, hooks }
    }

    fn call<T: 'static>(
        &self,
        send: impl FnOnce(&dyn Store) -> StoreFuture<'_, T> + Send + 'static,
    ) -> Call<T> {
        let store = Arc::clone(&self.store);
        Box::pin(async move { send(&*store).await })
    }
}

impl Store for Hooked {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        self.hooks.write(write.id, self.call(|store| store.insert(write)))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        self.hooks.read(self.call(move |store| store.read(id)))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        self.hooks.before_swap(&write);
        self.hooks.write(write.id, self.call(|store| store.swap(expected, write)))
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        self.hooks.scan(self.call(|store| store.scan(scan)))
    }

    fn transactions(&self) -> Option<Transactions> {
        self.store.transactions().filter(|_| self.hooks.allows_transactions())
    }
}
