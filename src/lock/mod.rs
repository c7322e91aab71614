//! [`LockLayer`]: one request of a user at a time.

mod builder;
mod layer;
mod service;

pub use builder::LockBuilder;
pub use layer::LockLayer;
pub use service::LockService;
