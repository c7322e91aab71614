//! The shop's server: its layer, its one route, and its sweep.

mod handler;
pub mod on_redis;
pub mod reconciler;
pub mod rows;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::middleware::{map_request_with_state, map_response};
use axum::routing::post;
use tokio::net::TcpListener;
use tower_once::store::{RedisStore, Store};
use tower_once::{BoxError, OnceLayer, Scope};

use self::reconciler::Reconciler;
use self::rows::Rows;
use super::{Db, SqlStore};
use crate::api::random_id;
use crate::auth::{Tokens, User, authenticate};
use crate::drill::{RowCounts, before_the_reply};
use crate::provider::Provider;
use crate::settings::{Settings, Stores};

/// A burst of requests queues for the pool, or for SQLite's one writer.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn serve(stores: &Stores, settings: &Settings, provider: &str) -> Result<(), BoxError> {
    let rows = Rows::connect(&stores.database_url).await?;
    // A call that has timed out must land, if at all, within the grace.
    let provider = Provider::new(provider, settings.grace / 3)?;
    let (store, pay): (Arc<dyn Store>, _) = match &stores.redis_url {
        None => {
            let store = SqlStore::new(rows.0.clone());
            store.migrate().await?;
            (Arc::new(store), post(handler::pay).with_state(provider.clone()))
        }
        Some(url) => {
            let pay = post(on_redis::pay).with_state((rows.clone(), provider.clone()));
            (Arc::new(RedisStore::connect(url).await?), pay)
        }
    };

    let (is_on_redis, finish_within) = (stores.redis_url.is_some(), settings.finish_within);
    let reconciler = Reconciler { rows, provider, is_on_redis, finish_within };
    let once = OnceLayer::builder(store, Scope::extension(|user: &User| user.0))
        .resumable()
        .reconcile("payments", move |doubt| reconciler.clone().reconcile(doubt))
        .namespace(&settings.namespace)
        .lease(settings.lease)
        .grace(settings.grace)
        .store_timeout(STORE_TIMEOUT)
        .build()?;
    tokio::spawn(once.sweep_every(settings.sweep_every));

    let token = settings.api_token.clone().unwrap_or_else(random_id);
    let tokens = Tokens::new([(token.as_str(), User(settings.customer))]);
    let app = Router::new()
        .route("/payments", pay.route_layer(once.clone()))
        .layer(map_request_with_state(tokens, authenticate))
        .layer(map_response(before_the_reply));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, settings.port)).await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("listening on {url}");
    if settings.api_token.is_none() {
        let headers = format!("-H 'authorization: Bearer {token}' -H 'idempotency-key: first'");
        println!(r#"curl -i {url}/payments {headers} --json '{{"cents": 500}}'"#);
    }
    let interrupted = async { drop(tokio::signal::ctrl_c().await) };
    axum::serve(listener, app).with_graceful_shutdown(interrupted).await?;
    once.drain().await;
    Ok(())
}

/// Counts a customer's rows. It also makes the tables, which servers must not race to do.
pub async fn count_rows(url: &str, customer: i64) -> Result<RowCounts, BoxError> {
    let rows = Rows::connect(url).await?;
    let counts = rows.count(customer).await?;
    rows.0.close().await;
    Ok(counts)
}
