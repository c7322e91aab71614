//! Tower middleware that stops duplicate submits.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod chore;
mod request;
pub mod store;

pub use request::payload::{Payload, PayloadFn};
pub use store::id::{ParseRecordIdError, RecordId};

/// An error of any type, as Tower passes them.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
