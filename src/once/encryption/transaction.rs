//! Sealing what a handler's transaction writes to its record.

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::Keyring;
use crate::RecordId;
use crate::store::transaction::{Begun, Transaction, TransactionError, Transactor};
use crate::store::{StoreFuture, Write};

pub(super) struct SealedTransactor {
    pub(super) inner: Arc<dyn Transactor>,
    pub(super) keyring: Keyring,
}

struct SealedTransaction {
    inner: Box<dyn Transaction>,
    keyring: Keyring,
}

impl Transactor for SealedTransactor {
    fn begin(&self, claimed: Bytes, marker: Write) -> StoreFuture<'_, Begun> {
        Box::pin(async move {
            let (id, keyring) = (marker.id, self.keyring.clone());
            // The claim is the caller's own, so this very keyring sealed it.
            let (claimed, marker) = (keyring.seal_value(id, claimed)?, keyring.seal(marker)?);
            Ok(match self.inner.begin(claimed, marker).await? {
                Begun::Open(inner) => Begun::Open(Box::new(SealedTransaction { inner, keyring })),
                Begun::Displaced(written) => Begun::Displaced(keyring.open_written(id, written)),
            })
        })
    }

    fn is_open(&self, id: RecordId) -> StoreFuture<'_, bool> {
        self.inner.is_open(id)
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

impl Transaction for SealedTransaction {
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
