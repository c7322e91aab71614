//! [`OnceLayer`]: one run for each submit, however often it is sent.

mod builder;
mod identify;
mod layer;
mod options;
#[cfg(feature = "axum")]
mod result;
mod service;
mod token;

pub use self::builder::OnceBuilder;
pub use self::layer::OnceLayer;
pub use self::options::{Identity, OnDuplicate, OnStoreError};
pub use self::service::OnceService;
pub use self::token::Token;
