//! [`OnceLayer`]: one run for each submit, however often it is sent.

mod buffering;
mod builder;
mod config;
#[cfg(feature = "encryption")]
mod encryption;
mod erase;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod executor;
mod health;
mod identify;
mod jobs;
mod layer;
mod lookup;
mod matching;
mod operator;
mod options;
mod recovery;
mod service;
mod token;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod transaction;

pub use builder::OnceBuilder;
pub use config::{JobsConfig, LockConfig, OnceConfig};
#[cfg(feature = "encryption")]
pub use encryption::Keyring;
pub use erase::{DoNotStore, EraseError};
pub use jobs::{AnyFailure, Completed, JobError, JobFailure, Jobs, JobsBuilder};
pub use layer::OnceLayer;
pub use operator::{Inspection, Resolution};
pub use options::{Identity, OnDuplicate, OnStoreError};
pub use service::OnceService;
pub use token::Token;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use transaction::{Tx, TxConnection, TxError};
