//! Tower middleware that stops duplicate submits: the handler runs once, and every repeat gets its
//! response. New users should start with the [`manual`].
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower_once::{Identity, OnceLayer, Scope, store::MemoryStore};
//!
//! /// Your authentication, outside the layer, puts this in the request's extensions.
//! #[derive(Clone)]
//! struct User(u64);
//!
//! let scope = Scope::extension(|user: &User| user.0);
//! let once = OnceLayer::builder(MemoryStore::new(), scope).identity(Identity::Key).build()?;
//! let app: Router = Router::new().route("/payments", post(async || "paid").route_layer(once));
//! # Ok::<(), tower_once::ConfigError>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Run a request once, by its key, content or form token | [`OnceLayer`], set up by [`OnceBuilder`] |
//! | Say whose request it is | [`Scope`] |
//! | Say how a run ended | [`Outcome`], [`Attempt`] |
//! | Finish a handler that has several effects | [`Steps`] |
//! | Settle a submit that may have taken effect | [`reconcile`](OnceBuilder::reconcile), [`doubts`](OnceLayer::doubts) |
//! | Let one request of a user in at a time | [`LockLayer`] |
//! | Run a queue's message once | [`Jobs`] |
//! | Keep the records | [`store`] |
//! | Send keys and retry safely | [`client`] |
//!
//! # The promise
//!
//! 1. A submit that may have taken effect never runs again: not after a double click, a retry, a
//!    disconnect, a slow handler, a panic or a crash, and not on another instance.
//! 2. A submit that failed without effect can be retried.
//! 3. When nobody can tell which, the client is told so, and an operator can settle it.
//! 4. With the record in the handler's own SQL transaction, a retry is always safe: exactly once.
//! 5. Tell the layer how to look an effect up, and doubt settles itself: each effect happens once, the
//!    client that retries gets its answer, and nobody is paged.
//!
//! It holds for as long as the store keeps the record. [Guarantees](manual::guarantees) gives its
//! limits.
//!
//! # Features
//!
//! `axum` and `redis` are on by default, and [Settings](manual::settings#cargo-features) lists the
//! others.
//!
//! **A nested router hides its prefix**, so that `/a/pay` and `/b/pay` would be one record. The
//! feature `axum` sees the whole path in axum 0.8. Anywhere else, set
//! [`path_from`](OnceBuilder::path_from).
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
pub mod client;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod completion;
mod config;
mod deadline;
mod digest;
mod engine;
mod format;
#[cfg(test)]
mod fuzzing;
mod guard;
mod jobs;
mod lock;
mod once;
mod records;
mod request;
mod response;
mod steps;
pub mod store;
mod sync;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod tx;
mod upkeep;
mod value;

pub use body::Body;
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use completion::{Completing, Completion, CompletionError};
pub use config::{JobsConfig, LockConfig, OnceConfig};
pub use engine::{Attempt, ConfigError, OnDoubt, RecordState, ResolveError};
pub use guard::ResponseFuture;
#[cfg(feature = "axum")]
pub use guard::axum::AxumLayer;
pub use jobs::{AnyFailure, Completed, JobError, JobFailure, Jobs, JobsBuilder};
pub use lock::{LockBuilder, LockError, LockLayer, LockService};
pub use once::{Identity, OnDuplicate, OnStoreError, OnceBuilder, OnceLayer, OnceService, Token};
pub use records::{Doubt, DoubtCause, Doubts, EraseError, Inspection, Resolution, Sweep};
pub use request::Scope;
pub use request::payload::{Payload, PayloadFn};
pub use response::stored::DoNotStore;
pub use response::{Outcome, Protocol, Rejection, RejectionKind};
pub use steps::{Step, StepError, Steps};
#[cfg(feature = "encryption")]
pub use store::encrypted::Keyring;
pub use store::id::{ParseRecordIdError, RecordId};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use tx::{Tx, TxConnection, TxError};

/// An error of any type, as Tower passes them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[cfg(any(doc, doctest))]
pub mod manual;
