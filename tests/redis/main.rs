//! The Redis store, on real servers.
#![cfg(all(feature = "redis", feature = "axum"))]

mod crashes;
mod faults;
#[allow(dead_code, reason = "the layers' own tests use the rest")]
#[path = "../layer/kit.rs"]
mod kit;
mod orders;
mod quorum;
#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod single;
mod support;
mod tls;
