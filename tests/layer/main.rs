//! The layers as their users see them. Every test counts the handler's runs.
#![cfg(feature = "axum")]

mod backends;
mod everywhere;
#[path = "../doubles/faulty.rs"]
mod faulty;
#[path = "../doubles/hooked.rs"]
mod hooked;
mod kit;
mod paused;
#[cfg(all(feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod sql_backends;
#[cfg(all(feature = "redis-cluster", feature = "redis-sentinel"))]
mod topologies;
