//! The manual. This module holds only documentation.
//!
//! Start with what you came to do:
//!
//! - [Guard a route](routes)
//! - [Take a payment](steps)
//! - [Protect a form](forms)
//! - [Consume a queue](jobs)
//! - [Replace `@RepeatSubmit`](repeat_submit)
//! - [Go to production](production)
//!
//! The other pages are for looking things up. [Choosing](choosing) says which mode fits a handler,
//! and the [glossary] explains the terms.

#[cfg(all(doctest, feature = "axum"))]
#[doc = include_str!("../README.md")]
struct Readme;

// A page links by labels, which it defines as paths in the repository. The first definition of a
// label counts, so those in `links.md` take their place here. rustdoc does not copy pictures, so
// they are hidden. The pages' code is tested only when the features that it uses are on.
macro_rules! pages {
    ($($name:ident: $file:literal),* $(,)?) => {$(
        #[cfg_attr(
            any(
                not(doctest),
                all(
                    feature = "axum",
                    feature = "encryption",
                    feature = "postgres",
                    feature = "redis-cluster",
                    feature = "redis-sentinel",
                    feature = "reqwest",
                    feature = "testing",
                ),
            ),
            doc = concat!(
                include_str!("manual/links.md"),
                "\n",
                include_str!(concat!("../docs/", $file)),
                "\n<style>.docblock img { display: none }</style>",
            )
        )]
        pub mod $name {}
    )*};
}

pages! {
    architecture: "architecture.md",
    choosing: "choosing.md",
    clients: "clients.md",
    command: "command.md",
    encryption: "encryption.md",
    forms: "forms.md",
    glossary: "glossary.md",
    guarantees: "guarantees.md",
    http_contract: "http-contract.md",
    jobs: "jobs.md",
    locks: "locks.md",
    operations: "operations.md",
    payloads: "payloads.md",
    performance: "performance.md",
    production: "production.md",
    protocols: "protocols.md",
    redis: "redis.md",
    redis_failover: "redis-failover.md",
    repeat_submit: "repeat-submit.md",
    results: "results.md",
    routes: "routes.md",
    settings: "settings.md",
    sql: "sql.md",
    stacks: "stacks.md",
    steps: "steps.md",
    stored_format: "stored-format.md",
    stores: "stores.md",
    testing: "testing.md",
}
