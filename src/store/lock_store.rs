//! What a lock can be kept in.

use std::sync::Arc;

use super::Store;

/// What a [`LockLayer`](crate::LockLayer) can keep its locks in: any [`Store`], or a Redis quorum.
///
/// A quorum is not a `Store`, so it cannot be given to a layer that keeps responses. This trait is
/// sealed; implement `Store` instead.
pub trait LockStore: Sealed {}

impl<S: Sealed> LockStore for S {}

pub trait Sealed {
    fn into_store(self) -> Arc<dyn Store>;
}

impl<S: Store> Sealed for S {
    fn into_store(self) -> Arc<dyn Store> {
        Arc::new(self)
    }
}
