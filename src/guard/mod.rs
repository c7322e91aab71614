//! What the two layers share: their HTTP settings, running a handler under a claim, and refusing.

#[cfg(feature = "axum")]
pub(crate) mod axum;
mod future;
mod handler;
mod refusal;
mod run;
mod settings;

pub use self::future::ResponseFuture;
pub(crate) use self::handler::Handler;
pub(crate) use self::refusal::{Refuser, rejection_for};
pub(crate) use self::run::run_handler;
pub(crate) use self::settings::{HttpSettings, http_settings};
