//! Redis servers, alone and in groups, and a proxy that breaks the way to them.

mod cluster;
mod monitor;
mod proxy;
mod sentinel;
mod server;
mod tls;

pub use cluster::{Cluster, Migration};
pub use monitor::Monitor;
pub use proxy::Proxy;
pub use sentinel::Sentinel;
pub use server::Redis;
pub use tls::{Authority, TlsRedis};
