//! What the two layers share: settings, running a handler under a claim, and their future.

#[cfg(feature = "axum")]
pub(crate) mod axum;
mod delivery;
mod future;
mod handler;
mod refusal;
mod run;
mod settings;

pub(crate) use delivery::unfinished;
pub use future::ResponseFuture;
pub(crate) use handler::Handler;
pub(crate) use refusal::Refuser;
pub(crate) use run::run_handler;
pub(crate) use settings::{Settings, http_settings, limit_settings};

use bytes::Bytes;

use crate::BoxError;

/// A body that the layers can buffer, and move to a task of its own.
pub(crate) trait SendBody:
    http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static
{
}

impl<B> SendBody for B where B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static
{}
