//! The operations that a store provides.

use std::sync::Arc;

use bytes::Bytes;

use super::losses::Losses;
use super::transaction::Transactions;
use super::{Entry, Page, Scan, StoreError, StoreErrorKind, StoreFuture, Write, Written};
use crate::RecordId;

/// Opaque values with an expiry, and three operations that are each atomic on one record.
///
/// Only the store's own clock decides what has expired, and an expired record is absent. The
/// caller sets the deadline, by dropping the future. A write may land late or twice.
pub trait Store: Send + Sync + 'static {
    /// Writes the value if the record is absent. Otherwise it changes nothing, not even the
    /// expiry, and returns [`Written::Found`].
    fn insert(&self, write: Write) -> StoreFuture<'_, Written>;

    /// Reads the value together with the time that it has left.
    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>>;

    /// Replaces the value and the expiry if the record holds exactly `expected`; a write with no
    /// time to live deletes it. Otherwise it changes nothing, and returns what is there.
    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written>;

    /// Gives one page of the live records that `scan` [wants](Scan::wants), for a bounded amount
    /// of work. Listing doubts needs it, and nothing else does.
    ///
    /// The pages together hold every such record that was there from the first to the last. They
    /// may hold a record twice, and records that were not wanted.
    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        let _ = scan;
        let message = "this store cannot list its records: implement `Store::scan` for it";
        Box::pin(std::future::ready(Err(StoreError::new(StoreErrorKind::Unsupported, message))))
    }

    /// What only this crate's SQL stores have. Its type cannot be named outside the crate.
    #[doc(hidden)]
    fn transactions(&self) -> Option<Transactions> {
        None
    }

    /// Present if the store can lose records, and reports when it may have.
    #[doc(hidden)]
    fn losses(&self) -> Option<Arc<Losses>> {
        None
    }
}

impl<S: Store + ?Sized> Store for Arc<S> {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        (**self).insert(write)
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        (**self).read(id)
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        (**self).swap(expected, write)
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        (**self).scan(scan)
    }

    fn transactions(&self) -> Option<Transactions> {
        (**self).transactions()
    }

    fn losses(&self) -> Option<Arc<Losses>> {
        (**self).losses()
    }
}
