//! A small shop that shows form tokens and the per-user lock in a browser.
//!
//! Run `cargo run --example checkout`, and open the URL that it prints. `PORT` picks the port
//! (3000 by default, 0 for any free one), and `REDIS_URL` keeps the records and orders in Redis.

mod shop;

use std::env::{self, VarError};
use std::net::Ipv4Addr;
use std::process::ExitCode;
use std::time::Duration;

use shop::{Ledger, Pace, Shop};
use tokio::net::TcpListener;
use tower_once::BoxError;
use tower_once::store::{MemoryStore, RedisStore};

/// The delay is long enough to click again.
const PACE: Pace = Pace { delay: Duration::from_millis(1500), cooldown: Duration::from_secs(30) };

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt::init();
    match serve().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("checkout: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve() -> Result<(), BoxError> {
    let port: u16 = match setting("PORT")? {
        Some(port) => port.parse().map_err(|_| format!("PORT is {port:?}, not 0 to 65535"))?,
        None => 3000,
    };
    let shop = match setting("REDIS_URL")? {
        Some(url) => {
            Shop::new(RedisStore::connect(&url).await?, Ledger::in_redis(&url).await?, PACE)?
        }
        None => Shop::new(MemoryStore::new(), Ledger::in_memory(), PACE)?,
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .await
        .map_err(|error| format!("cannot listen on port {port} (PORT picks another): {error}"))?;
    println!("Listening on http://{}", listener.local_addr()?);

    let ctrl_c = async { tokio::signal::ctrl_c().await.expect("Ctrl-C can be caught") };
    axum::serve(listener, shop.router()).with_graceful_shutdown(ctrl_c).await?;
    shop.drain().await;
    Ok(())
}

/// An environment variable, unless it is unset or empty.
fn setting(name: &str) -> Result<Option<String>, BoxError> {
    match env::var(name) {
        Ok(value) => Ok(Some(value.trim().to_owned()).filter(|value| !value.is_empty())),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not UTF-8").into()),
    }
}
