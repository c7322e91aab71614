//! [`LockLayer`]: one request of a user at a time.

mod builder;
mod error;
mod layer;
mod service;

pub use self::builder::LockBuilder;
pub use self::error::LockError;
pub use self::layer::LockLayer;
pub use self::service::LockService;
