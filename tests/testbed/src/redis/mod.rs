//! Redis servers, alone and in groups, and a proxy that breaks the way to them.

mod monitor;
mod proxy;
mod server;

pub use monitor::Monitor;
pub use proxy::Proxy;
pub use server::Redis;
