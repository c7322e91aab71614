//! The Redis store, on real servers.
#![cfg(all(feature = "redis", feature = "axum"))]

#[cfg(feature = "redis-cluster")]
mod cluster;
mod crashes;
mod faults;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
mod groups;
#[allow(dead_code, reason = "the layers' own tests use the rest")]
#[path = "../layer/kit.rs"]
mod kit;
mod orders;
mod quorum;
mod scan;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod single;
mod support;
mod tls;
