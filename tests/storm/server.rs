//! One server process: the layer, around a handler whose every effect shows in a ledger.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, post};
use http::StatusCode;
use testbed::{Sentinel, eventually};
use tower_once::store::{MySqlStore, PostgresStore, RedisStore};
use tower_once::{Keyring, OnceBuilder, OnceLayer, Outcome, Scope};

use crate::backend::Store;
use crate::child::Setup;
use crate::forgetting::Topology;
use crate::ledger::{Effect, Kind, Ledger};
use crate::payments::Payments;
use crate::provider::Provider;
use crate::{Handler, Storm, charges, limit, transactions, work};

pub const LEASE: Duration = Duration::from_secs(2);
/// The longest pause and a late booking take about two seconds of it. The rest is for a busy
/// machine, where a call can wait long in the provider's queue.
pub const GRACE: Duration = Duration::from_secs(8);
pub const STORE_TIMEOUT: Duration = Duration::from_millis(600);
/// Where Redis forgets, a second layer guards this route, and encrypts its records.
pub const ENCRYPTED_PATH: &str = "/encrypted";
/// With `replica_acks`. It is full early in a run, so that its growth hides no leak.
const SMALL_JOURNAL_BYTES: usize = 1 << 20;

/// Evaluates `$body` with a builder on the store, which has another type for each store.
macro_rules! with_builder {
    ($store:expr, $urls:expr, |$builder:ident| $body:expr) => {
        match $store {
            Store::Redis | Store::Forgetful(_) => {
                let $builder = builder(on_redis($urls).await);
                $body
            }
            Store::MariaDb => {
                let $builder = builder(on_sql!(MySqlStore, $urls));
                $body
            }
            Store::Postgres => {
                let $builder = builder(on_sql!(PostgresStore, $urls));
                $body
            }
        }
    };
}

macro_rules! on_sql {
    ($store:ty, $urls:expr) => {{
        let store = <$store>::new(transactions::pool(&$urls[0]));
        eventually("the table exists", || async { store.migrate().await.ok() }).await;
        store
    }};
}

pub async fn app(storm: Storm, setup: &Setup) -> Router {
    let (urls, provider) = (&setup.urls, Provider::at(setup.provider_port));
    let (once, handler) = match (storm.handler, storm.store) {
        (_, Store::Forgetful(topology)) => return on_forgetful_redis(storm, topology, setup).await,
        (Handler::Plain | Handler::Unjournaled, Store::Redis) => {
            (builder(on_redis(urls).await).build(), plain(setup))
        }
        (Handler::Plain | Handler::Unjournaled | Handler::Completing, store) => {
            let once = match store {
                Store::MariaDb => builder(on_sql!(MySqlStore, urls)).transactional().build(),
                _ => builder(on_sql!(PostgresStore, urls)).transactional().build(),
            };
            match storm.handler {
                Handler::Completing => (once, transactions::with_completion(store, &urls[0])),
                _ => (once, transactions::with_tx(store)),
            }
        }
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
    if storm.handler.has_reconciler() {
        // A sweep reads the whole store, which a longer run makes larger.
        tokio::spawn(once.sweep_every(Duration::from_secs(1 + crate::requests() / 100_000)));
    }
    Router::new().route("/", handler).layer(once)
}

async fn on_forgetful_redis(storm: Storm, topology: Topology, setup: &Setup) -> Router {
    let connect = || async {
        let store = match crate::setting("STORM_JOURNAL_BYTES") {
            _ if storm.handler == Handler::Unjournaled => RedisStore::builder().journal_bytes(0),
            Some(bytes) => RedisStore::builder().journal_bytes(bytes as usize),
            None => RedisStore::builder(),
        };
        match topology {
            Topology::Single => store.connect(&setup.urls[0]).await.ok(),
            Topology::Sentinel => store.connect_sentinel(&setup.urls, Sentinel::NAME).await.ok(),
            Topology::Cluster => store.connect_cluster(&setup.urls).await.ok(),
        }
    };
    let store = eventually("Redis takes connections", connect).await;
    let unencrypted = builder(store.clone()).build().unwrap();
    let encrypted = builder(store).encrypt(Keyring::new([7; 32])).build().unwrap();
    Router::new()
        .route("/", plain(setup).layer(unencrypted))
        .route(ENCRYPTED_PATH, plain(setup).layer(encrypted))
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
        builder.journal_bytes(SMALL_JOURNAL_BYTES).connect_sentinel(urls, Sentinel::NAME).await.ok()
    };
    eventually("Redis takes connections", connect).await
}

/// After its effect, the plain handler passes on another service's 503 for these submits.
pub fn relays_a_503(submit: i64) -> bool {
    submit % 1001 == 7
}

fn plain(setup: &Setup) -> MethodRouter {
    let ledger = Arc::new(Ledger::open(&setup.directory));
    post(|submit: String| async move {
        work().await;
        if rand::random_ratio(1, 50) {
            return (StatusCode::SERVICE_UNAVAILABLE, Outcome::Failed, ()).into_response();
        }
        let effect = Effect::new(submit.parse().unwrap(), Kind::Charge);
        ledger.append(effect);
        work().await;
        if relays_a_503(effect.submit) {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        effect.receipt.to_string().into_response()
    })
}
