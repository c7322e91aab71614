//! [`LockLayer`]: one request of a user at a time.

mod builder;
mod enclosing;
mod error;
mod held;
mod layer;
mod run;
mod service;

pub use builder::LockBuilder;
pub use error::LockError;
pub use layer::LockLayer;
pub use service::LockService;
