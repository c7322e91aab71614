//! A store that encrypts what it writes to another, and decrypts what it finds there.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::format::Unopened;
use super::keyring::Keyring;
use crate::RecordId;
use crate::store::transaction::{
    Begun, CompletionStatement, Transaction, TransactionError, Transactions, Transactor,
};
use crate::store::{Entry, Losses, Page, Scan, Store, StoreError, StoreFuture, Write, Written};

pub(crate) struct EncryptedStore {
    inner: Arc<dyn Store>,
    keyring: Keyring,
}

impl EncryptedStore {
    pub(crate) fn new(inner: Arc<dyn Store>, keyring: Keyring) -> Self {
        Self { inner, keyring }
    }
}

impl Keyring {
    /// What does not open is passed on as it is, and the engine refuses it by its cover.
    fn open_or_report(&self, id: RecordId, stored: &Bytes) -> Bytes {
        self.open(id, stored).unwrap_or_else(|Unopened| {
            tracing::warn!(
                record_id = %id,
                "the keyring cannot decrypt the record: add the key that encrypted it with \
                 `also_reading`"
            );
            stored.clone()
        })
    }

    fn open_written(&self, id: RecordId, written: Written) -> Written {
        match written {
            Written::Found(stored) => Written::Found(self.open_or_report(id, &stored)),
            Written::Applied | Written::Absent => written,
        }
    }
}

impl Store for EncryptedStore {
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

    fn losses(&self) -> Option<Arc<Losses>> {
        self.inner.losses()
    }

    fn transactions(&self) -> Option<Transactions> {
        let (inner, keyring) = (self.inner.transactions()?.0, self.keyring.clone());
        Some(Transactions(Arc::new(EncryptedTransactor { inner, keyring })))
    }
}

struct EncryptedTransactor {
    inner: Arc<dyn Transactor>,
    keyring: Keyring,
}

struct EncryptedTransaction {
    inner: Box<dyn Transaction>,
    keyring: Keyring,
}

impl Transactor for EncryptedTransactor {
    fn begin(&self, claimed: Bytes, marker: Write) -> StoreFuture<'_, Begun> {
        Box::pin(async move {
            let (id, keyring) = (marker.id, self.keyring.clone());
            // The claim is the caller's own, so this very keyring encrypted it.
            let (claimed, marker) = (keyring.seal_value(id, claimed)?, keyring.seal(marker)?);
            Ok(match self.inner.begin(claimed, marker).await? {
                Begun::Open(inner) => {
                    Begun::Open(Box::new(EncryptedTransaction { inner, keyring }))
                }
                Begun::Displaced(written) => Begun::Displaced(keyring.open_written(id, written)),
            })
        })
    }

    fn is_open(&self, id: RecordId) -> StoreFuture<'_, bool> {
        self.inner.is_open(id)
    }

    fn completion(&self, claimed: Bytes, done: Write) -> Result<CompletionStatement, StoreError> {
        let claimed = self.keyring.seal_value(done.id, claimed)?;
        self.inner.completion(claimed, self.keyring.seal(done)?)
    }

    fn announce(&self, id: RecordId) -> Option<Box<dyn Send>> {
        self.inner.announce(id)
    }

    fn turns(&self) -> Arc<tokio::sync::Semaphore> {
        self.inner.turns()
    }

    fn max_open(&self) -> usize {
        self.inner.max_open()
    }

    fn max_wait(&self) -> Duration {
        self.inner.max_wait()
    }

    fn recall(&self, claim: &Write) -> bool {
        self.keyring.seal(claim.clone()).is_ok_and(|sealed| self.inner.recall(&sealed))
    }

    fn connection_type(&self) -> TypeId {
        self.inner.connection_type()
    }
}

impl Transaction for EncryptedTransaction {
    fn connection(&mut self) -> Option<&mut dyn Any> {
        self.inner.connection()
    }

    fn commit(self: Box<Self>, done: Write) -> BoxFuture<'static, Result<(), TransactionError>> {
        Box::pin(async move { self.inner.commit(self.keyring.seal(done)?).await })
    }

    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), TransactionError>> {
        self.inner.rollback()
    }
}
