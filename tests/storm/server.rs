//! One server process: the layer, around a handler whose every effect shows in a ledger.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::{MethodRouter, post};
use http::StatusCode;
use sqlx::pool::PoolOptions;
use sqlx::{MySql, Postgres};
use testbed::{Sentinel, eventually};
use tokio::time::sleep;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore};
use tower_once::{OnceBuilder, OnceLayer, Scope, Tx};

use crate::backend::Store;
use crate::child::Setup;
use crate::ledger::{Effect, Kind, Ledger, insert};
use crate::payments::Payments;
use crate::provider::Provider;
use crate::{Handler, Storm, charges, limit};

pub const LEASE: Duration = Duration::from_secs(2);
/// The longest pause and a late booking take about two seconds of it. The rest is for a busy
/// machine, where a call can wait long in the provider's queue.
pub const GRACE: Duration = Duration::from_secs(8);
pub const STORE_TIMEOUT: Duration = Duration::from_millis(600);

/// Evaluates `$body` with a builder on the store, which has another type for each store.
macro_rules! with_builder {
    ($store:expr, $urls:expr, |$builder:ident| $body:expr) => {
        match $store {
            Store::Redis => {
                let $builder = builder(on_redis($urls).await);
                $body
            }
            Store::MariaDb => {
                let $builder = builder(on_sql!(MySql, MySqlStore, $urls));
                $body
            }
            Store::Postgres => {
                let $builder = builder(on_sql!(Postgres, PostgresStore, $urls));
                $body
            }
        }
    };
}

macro_rules! on_sql {
    ($database:ty, $store:ty, $urls:expr) => {{
        let pool = PoolOptions::<$database>::new().acquire_timeout(Duration::from_secs(5));
        let store = <$store>::new(pool.connect_lazy(&$urls[0]).unwrap());
        eventually("the table exists", || async { store.migrate().await.ok() }).await;
        store
    }};
}

macro_rules! transactional {
    ($database:ident, $store:ty, $urls:expr) => {{
        let book = |tx: Tx<$database>, submit: String| async move {
            let broken = StatusCode::INTERNAL_SERVER_ERROR;
            let effect = Effect::new(submit.parse().unwrap(), Kind::Charge);
            let receipt = insert!($database, tx, effect).await.map_err(|_| broken)?;
            work().await;
            if rand::random_ratio(1, 50) { Err(broken) } else { Ok(receipt.to_string()) }
        };
        (builder(on_sql!($database, $store, $urls)).transactional().build(), post(book))
    }};
}

pub async fn app(storm: Storm, setup: &Setup) -> Router {
    let (urls, provider) = (&setup.urls, Provider::at(setup.provider_port));
    let (once, handler) = match (storm.handler, storm.store) {
        (Handler::Plain, Store::Redis) => {
            (builder(on_redis(urls).await).build(), plain(Ledger::open(&setup.directory)))
        }
        (Handler::Plain, Store::MariaDb) => transactional!(MySql, MySqlStore, urls),
        (Handler::Plain, Store::Postgres) => transactional!(Postgres, PostgresStore, urls),
        (Handler::Reconciled | Handler::PausedTooLong, _) => {
            let provider = Arc::new(provider);
            let trap = (storm.handler == Handler::PausedTooLong).then(|| limit::Trap::of(setup));
            let grace = if trap.is_some() { limit::GRACE } else { GRACE };
            let handler = charges::handler(Arc::clone(&provider), trap);
            let find = move |doubt| charges::reconcile(Arc::clone(&provider), doubt);
            (builder(on_redis(urls).await).grace(grace).reconcile("charges", find).build(), handler)
        }
        (Handler::Steps, store) => {
            let payments = Arc::new(Payments { provider, store, release: setup.release });
            let handler = Arc::clone(&payments).handler();
            let finish = move |doubt| Arc::clone(&payments).reconcile(doubt);
            let once = with_builder!(store, urls, |builder| {
                builder.grace(GRACE).resumable().reconcile("payments", finish).build()
            });
            (once, handler)
        }
    };
    let once = once.unwrap();
    if storm.handler != Handler::Plain {
        // A sweep reads the whole store, which a longer run makes larger.
        tokio::spawn(once.sweep_every(Duration::from_secs(1 + crate::requests() / 100_000)));
    }
    Router::new().route("/", handler).layer(once)
}

/// A layer with no reconciler, through which the storm only reads.
pub async fn observer(store: Store, urls: &[String]) -> OnceLayer {
    with_builder!(store, urls, |builder| builder.store_timeout(GRACE).lease(GRACE * 4).build())
        .unwrap()
}

fn builder<S: tower_once::store::Store>(store: S) -> OnceBuilder<S> {
    OnceLayer::builder(store, Scope::shared()).lease(LEASE).store_timeout(STORE_TIMEOUT)
}

async fn on_redis(urls: &[String]) -> RedisStore {
    let connect = || async {
        let builder = RedisStore::builder().replica_acks(1).replica_timeout(STORE_TIMEOUT / 3);
        builder.connect_sentinel(urls, Sentinel::NAME).await.ok()
    };
    eventually("Redis takes connections", connect).await
}

fn plain(ledger: Ledger) -> MethodRouter {
    let ledger = Arc::new(ledger);
    post(|submit: String| async move {
        work().await;
        if rand::random_ratio(1, 50) {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let effect = Effect::new(submit.parse().unwrap(), Kind::Charge);
        ledger.append(effect);
        work().await;
        Ok(effect.receipt.to_string())
    })
}

pub async fn work() {
    sleep(Duration::from_millis(rand::random_range(0..2))).await;
}
