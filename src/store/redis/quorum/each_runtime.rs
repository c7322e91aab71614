//! A quorum on whichever runtime calls it.

use bytes::Bytes;

use super::majority::Majority;
use crate::RecordId;
use crate::store::redis::runtimes::PerRuntime;
use crate::store::{Entry, Store, StoreFuture, Write, Written};

impl Store for PerRuntime<Majority> {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.get().await?.insert(write).await })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move { self.get().await?.read(id).await })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.get().await?.swap(expected, write).await })
    }
}
