//! What a store adds so that a record can be completed in the handler's own transaction.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio::sync::Semaphore;

use super::{StoreError, StoreErrorKind, StoreFuture, Write, Written};
use crate::RecordId;

/// A store's transactions, in a form that [`Store`](super::Store) can return.
pub struct Transactions(pub(crate) Arc<dyn Transactor>);

impl fmt::Debug for Transactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transactions").finish_non_exhaustive()
    }
}

/// A store whose records live in the database that the handler writes to.
pub(crate) trait Transactor: Send + Sync + 'static {
    /// Opens a transaction that locks the record's row, provided that it still holds `claimed`.
    ///
    /// `marker` is the transaction's first write, so any commit but the layer's own publishes it.
    /// A claim whose lease has lapsed is still good here. Dropping the future leaks nothing.
    fn begin(&self, claimed: Bytes, marker: Write) -> StoreFuture<'_, Begun>;

    /// Whether a transaction holds the record's row, or is about to. It never waits for the row.
    fn is_open(&self, id: RecordId) -> StoreFuture<'_, bool>;

    /// The statement that replaces `claimed` by `done`, in a transaction of the handler's own.
    fn completion(&self, claimed: Bytes, done: Write) -> Result<CompletionStatement, StoreError>;

    /// Makes [`is_open`](Self::is_open) true until the result is dropped, for a database with one
    /// write lock. There, any other sign of life would be a write that competes with the handler's.
    fn announce(&self, _: RecordId) -> Option<Box<dyn Send>> {
        None
    }

    /// How many transactions this process can have open at a time.
    fn max_open(&self) -> usize;

    /// That many permits, one of which the caller of [`begin`](Self::begin) must hold. They belong
    /// to the store, since several layers can share its pool.
    fn turns(&self) -> Arc<Semaphore>;

    /// How long a request may wait for its turn.
    fn max_wait(&self) -> Duration;

    /// Takes back a claim whose caller has given up. True only if it has not been sent.
    fn recall(&self, claim: &Write) -> bool;

    /// The type behind [`Transaction::connection`].
    fn connection_type(&self) -> TypeId;
}

/// The statement with which a handler completes its record, in a transaction of its own.
///
/// It raises an error unless the row holds the pending claim of the same run.
pub(crate) struct CompletionStatement {
    pub(crate) prepared: Arc<str>,
    /// The record's id twice, since MySQL cannot reuse a parameter, then the start of the claim and
    /// the new value.
    pub(crate) parameters: [Bytes; 4],
    /// Each stands once in `prepared`.
    pub(super) placeholders: [&'static str; 4],
    /// Spells bytes in SQL, from their hexadecimal digits.
    pub(super) literal: fn(&str) -> String,
}

impl CompletionStatement {
    /// The statement with its parameters written into it.
    pub(crate) fn text(&self) -> String {
        let parameters = self.placeholders.iter().zip(&self.parameters);
        parameters.fold(self.prepared.to_string(), |text, (placeholder, bytes)| {
            text.replacen(placeholder, &(self.literal)(&hex::encode(bytes)), 1)
        })
    }
}

pub(crate) enum Begun {
    Open(Box<dyn Transaction>),
    /// The record holds something else, and no transaction is open.
    Displaced(Written),
}

/// An open transaction. Dropping it rolls it back.
pub(crate) trait Transaction: Send {
    /// The `sqlx::Database::Connection` that the handler writes through, unless the transaction
    /// is known to have been rolled back.
    fn connection(&mut self) -> Option<&mut dyn Any>;

    /// Writes `done` to the record and commits, unless the server has ended or aborted the
    /// transaction meanwhile.
    fn commit(self: Box<Self>, done: Write) -> BoxFuture<'static, Result<(), TransactionError>>;

    /// Ends the transaction, and leaves the record as it was claimed.
    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<(), TransactionError>>;
}

/// Why a transaction did not end as asked.
pub(crate) enum TransactionError {
    /// Unless the error is `Uncertain`, nothing was committed, and a retry can succeed.
    Store(StoreError),
    /// The database turned the handler's own writes down at the commit, as for a deferred
    /// constraint. Nothing was committed, and a retry would meet the same.
    Rejected(StoreError),
    /// The transaction ended behind the layer's back, and some of the handler's writes may have
    /// been committed. The record holds the claim or the marker.
    EndedEarly(StoreError),
}

impl TransactionError {
    pub(crate) fn refused(message: &'static str) -> Self {
        Self::Store(StoreError::new(StoreErrorKind::Refused, message))
    }

    pub(crate) fn into_cause(self) -> StoreError {
        let (Self::Store(cause) | Self::Rejected(cause) | Self::EndedEarly(cause)) = self;
        cause
    }
}

impl From<StoreError> for TransactionError {
    fn from(error: StoreError) -> Self {
        Self::Store(error)
    }
}
