//! Deposits and withdrawals that are booked exactly once. `routes.rs` shows the three defences.
//!
//! ```sh
//! cargo run --example bank --features sqlite,mysql,postgres  # prints `export TOKEN=...` to paste
//! auth="authorization: Bearer $TOKEN"
//! curl localhost:3000/deposits -H "$auth" --json '{"request_id": "a", "amount": 100}'
//! curl localhost:3000/account -H "$auth" -i
//! curl localhost:3000/withdrawals -H "$auth" -H 'if-match: "1"' \
//!     --json '{"request_id": "b", "amount": 30}'
//! ```
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `DATABASE_URL` | the file `bank.db` | a `sqlite:`, `mysql:` or `postgres:` URL |
//! | `USERS` | one user, `demo` | names and bearer tokens, as in `alice:TOKEN,bob:TOKEN` |
//! | `PORT` | 3000 | on loopback; 0 picks a free one |
//! | `COOLDOWN_MS` | 1000 | the pause after a user's withdrawal |

// An application has one database. This one compiles `routes.rs` for each of three.
#![allow(clippy::duplicate_mod)]

mod api;
#[path = "../common/sign_in.rs"]
mod sign_in;
#[cfg(test)]
mod tests;

use std::env;
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::str::FromStr;
use std::time::Duration;

use axum::middleware::map_request_with_state;
use tokio::net::TcpListener;
use tower_once::BoxError;

#[path = "."]
mod sqlite {
    type Db = sqlx::Sqlite;
    type SqlStore = tower_once::store::SqliteStore;
    const SCHEMA: &str = include_str!("sqlite.sql");
    const ON_KNOWN_OWNER: &str = "ON CONFLICT (owner) DO UPDATE SET";
    pub mod routes;
}

#[path = "."]
mod mysql {
    type Db = sqlx::MySql;
    type SqlStore = tower_once::store::MySqlStore;
    const SCHEMA: &str = include_str!("mysql.sql");
    const ON_KNOWN_OWNER: &str = "ON DUPLICATE KEY UPDATE";
    pub mod routes;
}

#[path = "."]
mod postgres {
    type Db = sqlx::Postgres;
    type SqlStore = tower_once::store::PostgresStore;
    const SCHEMA: &str = include_str!("postgres.sql");
    const ON_KNOWN_OWNER: &str = "ON CONFLICT (owner) DO UPDATE SET";
    pub mod routes;
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let Err(error) = serve().await else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn serve() -> Result<(), BoxError> {
    let url = env::var("DATABASE_URL").unwrap_or_else(|_| "sqlite:bank.db?mode=rwc".into());
    let port: u16 = setting("PORT", 3000)?;
    let cooldown = Duration::from_millis(setting("COOLDOWN_MS", 1000)?);
    let users = sign_in::Users::new(&sign_in::accounts_from_env()?);
    let (app, once) = match url.split(':').next() {
        Some("sqlite") => sqlite::routes::app(&url, cooldown).await?,
        Some("mysql" | "mariadb") => mysql::routes::app(&url, cooldown).await?,
        Some("postgres" | "postgresql") => postgres::routes::app(&url, cooldown).await?,
        _ => return Err("DATABASE_URL must start with sqlite:, mysql: or postgres:".into()),
    };
    // The sign-in goes outside the layers, so that they know the user and no replay skips it.
    let app = app.layer(map_request_with_state(users, api::authenticate));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    once.drain().await;
    Ok(())
}

fn setting<T: FromStr>(name: &str, default: T) -> Result<T, String> {
    let Ok(text) = env::var(name) else { return Ok(default) };
    text.parse().map_err(|_| format!("{name} must be a whole number in range, not {text:?}"))
}
