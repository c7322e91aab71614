//! The Redis store, on real servers.
#![cfg(feature = "redis")]

#[cfg(feature = "redis-sentinel")]
mod sentinel;
mod single;
