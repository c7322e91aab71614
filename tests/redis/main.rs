//! The Redis store, on real servers.
#![cfg(all(feature = "redis", feature = "axum"))]

#[cfg(feature = "redis-cluster")]
mod cluster;
mod crashes;
mod credentials;
mod eviction;
mod faults;
#[allow(dead_code, reason = "only Sentinel and Cluster use some of it")]
mod groups;
mod host;
mod hosts;
#[allow(dead_code, reason = "the layers' own tests use the rest")]
#[path = "../layer/kit.rs"]
mod kit;
mod lazy;
mod load;
mod losses;
mod orders;
#[path = "../layer/everywhere/locks/overlap.rs"]
mod overlap;
mod quorum;
mod restoring;
mod roles;
mod runs;
mod runtimes;
mod scan;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod single;
mod support;
mod tls;
