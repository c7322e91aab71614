//! What a queue worker and its service need: locks, jobs, the readiness check and config files.
#![cfg(all(
    feature = "axum",
    feature = "redis",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]
#![allow(clippy::duplicate_mod)]

mod config;
mod enclosing;
mod errors;
mod health;
#[path = "../doubles/hooked.rs"]
mod hooked;
mod locks;
mod operators;
mod payloads;
mod recovery;
mod support;
mod transactions;
