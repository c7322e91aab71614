//! Idempotency keys and safe retries for HTTP clients.
//!
//! [`KeyLayer`] adds a key to each request that can change something. [`RetryPolicy`] sends the
//! request again when that is safe and may help. Put `KeyLayer` outside the retries, so that every
//! attempt carries the same key.
//!
//! Use them only with a server that supports idempotency keys. Any other server runs every attempt.
//!
//! ```
//! use bytes::Bytes;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::ServiceBuilder;
//! use tower_once::client::{KeyLayer, RetryPolicy};
//!
//! let client = ServiceBuilder::new()
//!     .layer(KeyLayer::new())
//!     .retry(RetryPolicy::new())
//!     .service(Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>());
//! ```

mod key;
#[cfg(feature = "reqwest")]
mod reqwest;
mod retry;

pub use key::{KeyLayer, KeyService, new_key};
#[cfg(feature = "reqwest")]
pub use reqwest::ReqwestMiddleware;
pub use retry::RetryPolicy;
