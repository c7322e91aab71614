//! The Redis store, on real servers.
#![cfg(feature = "redis")]

mod single;
