//! One server process: the layer, around a handler whose every effect shows in a ledger.

use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::{MethodRouter, post};
use http::StatusCode;
use sqlx::pool::PoolOptions;
use sqlx::{MySql, Postgres};
use testbed::{Sentinel, eventually};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore};
use tower_once::{OnceBuilder, OnceLayer, Scope, Tx};

use crate::backend::{LEDGER_FILE, Mode};

pub const LEASE: Duration = Duration::from_secs(2);
pub const STORE_TIMEOUT: Duration = Duration::from_millis(600);

pub struct Setup {
    pub urls: Vec<String>,
    /// Where the server writes its port once it listens. The ledger's file is beside it.
    pub port_file: PathBuf,
}

impl Setup {
    pub fn pass_to(&self, command: &mut Command) {
        command.env("STORM_URLS", self.urls.join(" ")).env("STORM_PORT_FILE", &self.port_file);
    }

    pub fn from_environment() -> Option<Self> {
        let urls = env::var("STORM_URLS").ok()?.split(' ').map(str::to_owned).collect();
        Some(Self { urls, port_file: env::var_os("STORM_PORT_FILE")?.into() })
    }
}

macro_rules! transactional {
    ($database:ty, $store:ty, $url:expr, $insert:literal) => {{
        let pool = PoolOptions::<$database>::new().acquire_timeout(Duration::from_secs(5));
        let store = <$store>::new(pool.connect_lazy($url).unwrap());
        eventually("the table exists", || async { store.migrate().await.ok() }).await;
        let book = |tx: Tx<$database>, submit: String| async move {
            let broken = StatusCode::INTERNAL_SERVER_ERROR;
            let receipt = new_receipt();
            let mut connection = tx.lock().await.map_err(|_| broken)?;
            let insert = sqlx::query($insert).bind(submit.parse::<i64>().unwrap()).bind(receipt);
            insert.execute(&mut *connection).await.map_err(|_| broken)?;
            work().await;
            if rand::random_ratio(1, 50) { Err(broken) } else { Ok(receipt.to_string()) }
        };
        guard(OnceLayer::builder(store, Scope::shared()).transactional(), post(book))
    }};
}

pub async fn serve(mode: Mode, setup: Setup) {
    let storm = parent_id();
    let url = &setup.urls[0];
    let app = match mode {
        Mode::Redis => on_redis(&setup).await,
        Mode::MariaDb => transactional!(MySql, MySqlStore, url, "INSERT INTO ledger VALUES (?, ?)"),
        Mode::Postgres => {
            transactional!(Postgres, PostgresStore, url, "INSERT INTO ledger VALUES ($1, $2)")
        }
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    fs::write(&setup.port_file, listener.local_addr().unwrap().port().to_string()).unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    // So that it ends by itself if the storm is killed.
    while parent_id() == storm {
        sleep(Duration::from_millis(200)).await;
    }
}

async fn on_redis(setup: &Setup) -> Router {
    let connect = || async {
        let builder = RedisStore::builder().replica_acks(1).replica_timeout(STORE_TIMEOUT / 3);
        builder.connect_sentinel(&setup.urls, Sentinel::NAME).await.ok()
    };
    let store = eventually("Redis takes connections", connect).await;
    let ledger = File::options().append(true).open(setup.port_file.with_file_name(LEDGER_FILE));
    let ledger = Arc::new(ledger.unwrap());
    let book = |submit: String| async move {
        work().await;
        if rand::random_ratio(1, 50) {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let receipt = new_receipt();
        // One write, which neither a kill nor another process can split: a page holds whole lines.
        (&*ledger).write_all(format!("{submit:>15} {receipt:>15}\n").as_bytes()).unwrap();
        work().await;
        Ok(receipt.to_string())
    };
    guard(OnceLayer::builder(store, Scope::shared()), post(book))
}

fn guard<S>(builder: OnceBuilder<S>, book: MethodRouter) -> Router {
    let once = builder.lease(LEASE).store_timeout(STORE_TIMEOUT).build().unwrap();
    Router::new().route("/", book).layer(once)
}

/// New for every run, so that a second run gives a different success.
fn new_receipt() -> i64 {
    rand::random_range(0..10_i64.pow(15))
}

async fn work() {
    sleep(Duration::from_millis(rand::random_range(0..2))).await;
}
