//! Responses: how they are judged, captured, stored and replayed, and the layers' own refusals.

pub(crate) mod capture;
pub(crate) mod grpc;
mod judge;
mod outcome;
pub(crate) mod pipe;
mod protocol;
mod rejection;
pub(crate) mod replay;
pub(crate) mod stored;

pub(crate) use judge::Judge;
pub use outcome::Outcome;
pub use protocol::Protocol;
pub(crate) use protocol::connect;
pub use rejection::{Rejection, RejectionKind};
