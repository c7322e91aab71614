//! Tower middleware that stops duplicate submits: the handler runs once, and every repeat gets its
//! response.
//!
//! ```
//! use axum::{Router, routing::post};
//! use tower_once::{OnceLayer, Scope, store::MemoryStore};
//!
//! /// Your authentication, outside the layer, puts this in the request's extensions.
//! #[derive(Clone)]
//! struct User(u64);
//!
//! let scope = Scope::extension(|user: &User| user.0);
//! let once = OnceLayer::builder(MemoryStore::new(), scope).build()?;
//! let app: Router = Router::new().route("/orders", post(async || "ordered").layer(once));
//! # Ok::<(), tower_once::ConfigError>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Run a request once, by its key, content or form token | [`OnceLayer`], set up by [`OnceBuilder`] |
//! | Let one request of a user in at a time | [`LockLayer`] |
//! | Run a queue's message once | [`Jobs`] |
//! | Say whose request it is | [`Scope`] |
//! | Say how a run ended | [`Outcome`] |
//! | Keep the records | [`store`] |
//! | Send keys and retry safely | [`client`] |
//!
//! A submit that may have taken effect never runs again, for as long as the store keeps its record.
//! One that failed without effect can be retried. When nobody can tell which, the client gets
//! [`in-doubt`](RejectionKind::InDoubt), and an operator can [`resolve`](OnceLayer::resolve) it.
//!
//! The features `axum` and `redis` are on by default. The others are `redis-tls`, `redis-sentinel`,
//! `redis-cluster`, `mysql`, `postgres`, `sqlite`, `metrics`, `reqwest` and `testing`. The manual
//! is the package's `README.md` and `docs` folder.
//!
//! **A nested router hides its prefix**, so that `/a/pay` and `/b/pay` would be one record. The
//! feature `axum` sees the whole path in axum 0.8. Anywhere else, set
//! [`path_from`](OnceBuilder::path_from).
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
pub mod client;
mod deadline;
mod digest;
mod engine;
mod guard;
mod lock;
mod once;
mod recovery;
mod request;
mod response;
pub mod store;
mod sync;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod upkeep;

pub use body::Body;
pub use engine::{Attempt, ConfigError, OnDoubt, RecordState, ResolveError};
pub use guard::ResponseFuture;
#[cfg(feature = "axum")]
pub use guard::axum::AxumLayer;
pub use lock::*;
pub use once::*;
pub use recovery::{Doubt, DoubtCause, Doubts, Step, StepError, Steps, Sweep};
pub use request::Scope;
pub use request::payload::{Payload, PayloadFn};
pub use response::{Outcome, Rejection, RejectionKind};
pub use store::id::{ParseRecordIdError, RecordId};

/// An error of any type, as Tower passes them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[cfg(doctest)]
mod manual;
