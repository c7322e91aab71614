//! Where records are kept.

#[cfg(feature = "testing")]
pub mod conformance;
mod contract;
mod error;
pub(crate) mod id;
mod memory;
pub(crate) mod transaction;

pub(crate) use contract::millis;
pub use contract::{Entry, Store, StoreFuture, Write, Written};
pub use error::{StoreError, StoreErrorKind};
pub use memory::MemoryStore;
