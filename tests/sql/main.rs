//! The SQL stores, on real databases.
//!
//! Each file of scenarios is compiled once for each database, against the names that the
//! database's module gives it.
#![cfg(all(
    feature = "axum",
    feature = "encryption",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]
#![allow(clippy::duplicate_mod)]

mod client;
mod log;
mod mariadb;
mod postgres;
mod sqlite;
mod tap;

#[path = "../stacks/protocols"]
mod recipes {
    pub(crate) mod connect;
    pub(crate) mod graphql;
    pub(crate) mod guard;
    pub(crate) mod json_rpc;
}

/// Makes a test of each named function.
macro_rules! tests {
    ($(#[$needs:meta])?) => {};
    ($(#[$needs:meta])? $name:ident $(, $rest:ident)* $(,)?) => {
        #[tokio::test(flavor = "multi_thread")]
        $(#[$needs])?
        async fn $name() {
            let limit = std::time::Duration::from_secs(180);
            tokio::time::timeout(limit, super::$name()).await.expect("the scenario hangs");
        }
        crate::tests!($(#[$needs])? $($rest),*);
    };
}

use tests;
