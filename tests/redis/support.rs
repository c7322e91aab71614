//! What the tests of one server and of the quorum share.

use std::error::Error;
use std::iter;
use std::time::Duration;

use axum::Router;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use testbed::{Redis, eventually};
use tower_once::store::RedisStore;
use tower_once::{OnceBuilder, OnceLayer};

use crate::kit::{Reply, Submit, users};

/// A deadline that a loaded machine does not reach.
pub const PATIENT: Duration = Duration::from_secs(20);
/// What a loaded machine may add to a deadline that is under test.
pub const SLACK: Duration = Duration::from_millis(1500);

pub async fn connect(url: impl AsRef<str>) -> RedisStore {
    RedisStore::builder().response_timeout(PATIENT).connect(url).await.unwrap()
}

pub async fn own_connection(url: impl AsRef<str>) -> RedisStore {
    RedisStore::from_connection(manager(url).await).await.unwrap()
}

pub async fn manager(url: impl AsRef<str>) -> ConnectionManager {
    let config = ConnectionManagerConfig::new()
        .set_connection_timeout(Some(PATIENT))
        .set_response_timeout(Some(PATIENT));
    let client = redis::Client::open(url.as_ref()).unwrap();
    ConnectionManager::new_with_config(client, config).await.unwrap()
}

pub fn once(store: RedisStore) -> OnceBuilder<RedisStore> {
    OnceLayer::builder(store, users()).store_timeout(PATIENT)
}

pub async fn holds_keys(redis: &Redis, count: usize) {
    let check = || async { (redis.records().await == count).then_some(()) };
    eventually(&format!("Redis holds {count} records"), check).await;
}

/// How often the server has run this command, in scripts too.
pub async fn calls(redis: &Redis, command: &str) -> usize {
    let stat = redis.info(&format!("cmdstat_{command}")).await;
    stat.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse().unwrap())
}

/// All that an error can show of itself and of its sources.
pub fn everything_about(error: &(dyn Error + 'static)) -> String {
    let chain = iter::successors(Some(error), |&error| error.source());
    chain.map(|error| format!("{error}\n{error:?}\n")).collect()
}

/// Retries as a client does, for as long as the answer is one that asks for a retry.
pub async fn once_served(submit: Submit, app: &Router) -> Reply {
    eventually("the request is served", || async {
        let reply = submit.send(app).await;
        (!reply.headers.contains_key("retry-after")).then_some(reply)
    })
    .await
}
