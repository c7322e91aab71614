//! Compiles the code in the manual, as doctests.

#[cfg(feature = "axum")]
#[doc = include_str!("../README.md")]
struct Readme;

macro_rules! pages {
    ($($name:ident: $file:literal),* $(,)?) => {$(
        #[cfg(all(
            feature = "axum",
            feature = "postgres",
            feature = "redis-cluster",
            feature = "redis-sentinel",
            feature = "redis-tls",
            feature = "reqwest",
            feature = "testing",
        ))]
        #[doc = include_str!(concat!("../docs/", $file))]
        struct $name;
    )*};
}

pages! {
    Architecture: "architecture.md",
    Choosing: "choosing.md",
    Clients: "clients.md",
    Forms: "forms.md",
    Guarantees: "guarantees.md",
    HttpContract: "http-contract.md",
    Jobs: "jobs.md",
    Locks: "locks.md",
    Operations: "operations.md",
    Payloads: "payloads.md",
    Performance: "performance.md",
    Protocols: "protocols.md",
    Redis: "redis.md",
    RedisFailover: "redis-failover.md",
    Settings: "settings.md",
    Sql: "sql.md",
    Stacks: "stacks.md",
    Stores: "stores.md",
}
