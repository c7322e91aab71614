//! A store that seals what it writes to another, and opens what it finds there.

use std::sync::Arc;

use bytes::Bytes;

use super::Keyring;
use super::format::Unopened;
use super::transaction::SealedTransactor;
use crate::RecordId;
use crate::store::transaction::Transactions;
use crate::store::{Entry, Page, Scan, Store, StoreFuture, Write, Written};

pub(super) struct SealedStore {
    inner: Arc<dyn Store>,
    keyring: Keyring,
}

impl SealedStore {
    pub(super) fn new(inner: Arc<dyn Store>, keyring: Keyring) -> Self {
        Self { inner, keyring }
    }
}

impl Keyring {
    /// What does not open is passed on as it is, and the engine refuses it by its cover.
    fn open_or_report(&self, id: RecordId, stored: &Bytes) -> Bytes {
        self.open(id, stored).unwrap_or_else(|Unopened| {
            tracing::warn!(
                record_id = %id,
                "no key of the keyring opens the record: add the one that sealed it with \
                 `also_reading`"
            );
            stored.clone()
        })
    }

    pub(super) fn open_written(&self, id: RecordId, written: Written) -> Written {
        match written {
            Written::Found(stored) => Written::Found(self.open_or_report(id, &stored)),
            Written::Applied | Written::Absent => written,
        }
    }
}

impl Store for SealedStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            let id = write.id;
            let written = self.inner.insert(self.keyring.seal(write)?).await?;
            Ok(self.keyring.open_written(id, written))
        })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move {
            let open =
                |entry: Entry| Entry::new(self.keyring.open_or_report(id, &entry.value), entry.ttl);
            Ok(self.inner.read(id).await?.map(open))
        })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            let (id, keyring) = (write.id, &self.keyring);
            let (sealed, write) = (keyring.seal_value(id, expected.clone())?, keyring.seal(write)?);
            let stored = match self.inner.swap(sealed, write.clone()).await? {
                Written::Found(stored) => stored,
                written => return Ok(written),
            };
            let found = keyring.open_or_report(id, &stored);
            if found != expected {
                return Ok(Written::Found(found));
            }
            // It is the value that was seen, but in the clear, under another key or in two parts.
            Ok(keyring.open_written(id, self.inner.swap(stored, write).await?))
        })
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(async move {
            let mut page = self.inner.scan(scan).await?;
            for (id, entry) in &mut page.records {
                // Another application's records are no cause for a warning.
                if let Ok(plain) = self.keyring.open(*id, &entry.value) {
                    entry.value = plain;
                }
            }
            Ok(page)
        })
    }

    fn transactions(&self) -> Option<Transactions> {
        let (inner, keyring) = (self.inner.transactions()?.0, self.keyring.clone());
        Some(Transactions(Arc::new(SealedTransactor { inner, keyring })))
    }
}
