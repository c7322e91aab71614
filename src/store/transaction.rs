//! What a store adds so that a record can be completed in the handler's own transaction.
#![cfg_attr(
    not(any(feature = "mysql", feature = "postgres", feature = "sqlite")),
    expect(dead_code)
)]

use std::any::{Any, TypeId};

use bytes::Bytes;

use super::{StoreFuture, Write, Written};
use crate::RecordId;

/// A store whose records live in the database that the handler writes to.
pub(crate) trait Transactor: Send + Sync + 'static {
    /// Opens a transaction that locks the record's row, provided that it still holds `claimed`.
    ///
    /// A claim whose lease has lapsed is still good here. Dropping the future leaks nothing.
    fn begin(&self, id: RecordId, claimed: Bytes) -> StoreFuture<'_, Begun>;

    /// Whether a transaction holds the record's row, or is about to. It never waits for the row.
    fn is_open(&self, id: RecordId) -> StoreFuture<'_, bool>;

    /// The type behind [`Transaction::connection`].
    fn connection_type(&self) -> TypeId;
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
    /// transaction meanwhile. After an error that is not `Uncertain`, nothing was committed.
    fn commit(self: Box<Self>, done: Write) -> StoreFuture<'static, ()>;

    /// Ends the transaction, and leaves the record as it was claimed.
    fn rollback(self: Box<Self>) -> StoreFuture<'static, ()>;
}
