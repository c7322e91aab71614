//! Tower middleware that stops duplicate submits. People double-click and clients retry, but your
//! handler runs once. New users should start with the [`manual`].
//!
//! The layer needs a [`store`], where it remembers requests, and a [`Scope`], which says whose
//! request it is:
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower_once::{OnceLayer, Scope, store::MemoryStore};
//!
//! /// Your authentication middleware runs first, and puts this in the request's extensions.
//! #[derive(Clone)]
//! struct User(u64);
//!
//! let scope = Scope::extension(|user: &User| user.0);
//! let once = OnceLayer::builder(MemoryStore::new(), scope).build()?;
//! let app: Router = Router::new().route("/orders", post(async || "ordered").route_layer(once));
//! # Ok::<(), tower_once::ConfigError>(())
//! ```
//!
//! A double click on that route places one order. A retry with the same `Idempotency-Key` header gets
//! the stored response.
//!
//! | To do this | Use |
//! |---|---|
//! | Run a request once, by its idempotency key, content or form token | [`OnceLayer`] and [`OnceBuilder`] |
//! | Tell the layer whether a failed handler had an effect | [`Outcome`] and [`Attempt`] |
//! | Commit the layer's record together with your rows | [`Tx` or `Completion`](manual::sql) |
//! | Resume a handler that has several effects | [`Steps`] |
//! | Settle a request that may have taken effect | [`reconcile`](OnceBuilder::reconcile) and [`doubts`](OnceLayer::doubts) |
//! | Run one request at a time for each user | [`LockLayer`] |
//! | Handle a queue's message once | [`Jobs`] |
//! | Let a client ask what became of its request | [`result_of`](manual::results) |
//! | Send idempotency keys and retry safely | [`client`] |
//!
//! These pages call one thing that a user means to do a *submit*, however many times it is sent. The
//! [glossary](manual::glossary) explains the other terms.
//!
//! # The promise
//!
//! 1. A request that may have taken effect never runs again. This holds after a double click, a retry, a
//!    disconnect, a slow handler, a panic or a crash, and across all your instances.
//! 2. A request that failed with no effect can be retried.
//! 3. If nobody can tell whether a request took effect, the client is told so, and an operator can
//!    settle it.
//! 4. If the layer's record is in the handler's own SQL transaction, a retry is always safe, and the
//!    effect happens exactly once.
//! 5. If you tell the layer how to look an effect up, it settles such cases by itself. Each effect
//!    happens once, a client that retries gets its answer, and nobody is paged.
//!
//! The promise lasts as long as the store keeps its record of the request.
//! [Guarantees](manual::guarantees) lists its limits.
//!
//! # Features
//!
//! `axum` and `redis` are on by default. [Settings](manual::settings#cargo-features) lists the others.
//!
//! A nested router removes its prefix from the path. With the feature `axum` and axum 0.8, the layer
//! still sees the whole path. **With any other router, set [`path_from`](OnceBuilder::path_from)**, or
//! `/a/pay` and `/b/pay` will look like the same route.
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
