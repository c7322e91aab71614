//! A payment of four effects that finishes with each effect once, wherever its server dies.
//! `shop/handler.rs` is the part to copy.
//!
//! ```sh
//! # Kills a server at every stage in turn, retries as a client would, and prints what is left.
//! cargo run --example payments --features reqwest,sqlite,mysql,postgres
//!
//! # Runs the shop and its provider, and prints a `curl` command that pays.
//! cargo run --example payments --features reqwest,sqlite,mysql,postgres -- serve
//! ```
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `DATABASE_URL` | a SQLite file | a `sqlite:`, `mysql:` or `postgres:` URL, for the rows |
//! | `REDIS_URL` | none | keeps the records on Redis, and not beside the rows |
//!
//! `settings.rs` has the further ones that `serve` takes.

// An application has one database. This one compiles `shop` for each of three.
#![allow(clippy::duplicate_mod)]

mod api;
mod auth;
mod drill;
mod process;
mod provider;
mod settings;
#[cfg(test)]
mod snapshot_tests;
#[cfg(test)]
mod tests;

use std::env;
use std::process::ExitCode;

use tower_once::BoxError;

use crate::process::Process;
use crate::settings::{Settings, Stores};

#[path = "."]
mod sqlite {
    type Db = sqlx::Sqlite;
    type SqlStore = tower_once::store::SqliteStore;
    pub mod shop;
}

#[path = "."]
mod mysql {
    type Db = sqlx::MySql;
    type SqlStore = tower_once::store::MySqlStore;
    pub mod shop;
}

#[path = "."]
mod postgres {
    type Db = sqlx::Postgres;
    type SqlStore = tower_once::store::PostgresStore;
    pub mod shop;
}

/// Awaits a call into the `shop` that is compiled for the database at `$url`.
macro_rules! on_database {
    ($url:expr, $($call:tt)*) => {
        match $url.split(':').next() {
            Some("sqlite") => $crate::sqlite::shop::$($call)*.await,
            Some("mysql" | "mariadb") => $crate::mysql::shop::$($call)*.await,
            Some("postgres" | "postgresql") => $crate::postgres::shop::$($call)*.await,
            _ => Err("DATABASE_URL must start with sqlite:, mysql: or postgres:".into()),
        }
    };
}
use on_database;

fn main() -> ExitCode {
    let Err(error) = run(env::args().nth(1).as_deref()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

#[tokio::main]
async fn run(command: Option<&str>) -> Result<(), BoxError> {
    match command {
        None => drill::print().await,
        Some("serve") => serve().await,
        Some("provider") => provider::server::serve().await,
        Some(other) => Err(format!("the command is `serve` or `provider`, not {other:?}").into()),
    }
}

async fn serve() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let (stores, settings) = (Stores::from_env("payments.db".as_ref()), Settings::from_env()?);
    let (provider_url, _provider) = match env::var("PROVIDER_URL") {
        Ok(url) => (url, None),
        Err(_) => {
            let provider = Process::start("provider", &[]).await?;
            println!("the provider's ledger is at {}/ledger", provider.url);
            (provider.url.clone(), Some(provider))
        }
    };
    on_database!(stores.database_url, serve(&stores, &settings, &provider_url))
}
