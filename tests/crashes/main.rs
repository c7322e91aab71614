//! A handler of four steps, crashed at every place, on every store.
//!
//! No case waits for a lease or a grace. Both are long, and the test takes the time off the record.
#![cfg(all(
    feature = "axum",
    feature = "redis",
    feature = "mysql",
    feature = "postgres",
    feature = "sqlite"
))]
#![allow(clippy::duplicate_mod)]

mod everywhere;
mod fuse;
#[path = "../doubles/hooked.rs"]
mod hooked;
mod mariadb;
mod postgres;
mod ride;
mod sqlite;
mod submit;
#[allow(dead_code)]
#[path = "../sql/tap.rs"]
mod tap;

use std::sync::Arc;

use tower_once::store::{MemoryStore, RedisStore};

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    everywhere::crash(Arc::new(MemoryStore::new()), None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn redis() {
    let server = testbed::Redis::start().await;
    let builder = RedisStore::builder().response_timeout(submit::PATIENCE);
    everywhere::crash(Arc::new(builder.connect(&server.url()).await.unwrap()), None).await;
}
