//! Tower middleware that stops duplicate submits.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod body;
mod chore;
pub mod client;
mod deadline;
mod digest;
mod engine;
mod guard;
mod lock;
mod once;
mod request;
mod response;
pub mod store;
mod telemetry;

pub use body::Body;
pub use engine::{Attempt, ConfigError, OnDoubt, RecordState, ResolveError};
pub use guard::ResponseFuture;
#[cfg(feature = "axum")]
pub use guard::axum::AxumLayer;
pub use lock::{LockBuilder, LockLayer, LockService};
pub use once::{
    Completed, Identity, Inspection, JobError, JobFailure, Jobs, JobsBuilder, OnDuplicate,
    OnStoreError, OnceBuilder, OnceLayer, OnceService, Resolution, Token,
};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use once::{Tx, TxConnection, TxError};
pub use request::Scope;
pub use request::payload::{Payload, PayloadFn};
pub use response::{Outcome, Rejection, RejectionKind};
pub use store::id::{ParseRecordIdError, RecordId};

/// An error of any type, as Tower passes them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
