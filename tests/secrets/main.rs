//! What the store holds of a secret: sealed records, erased responses, and those never stored.
#![cfg(feature = "axum")]

mod erasing;
#[cfg(feature = "encryption")]
#[path = "../doubles/hooked.rs"]
mod hooked;
#[cfg(feature = "encryption")]
mod keys;
#[allow(dead_code, reason = "the tests of the layers use the rest")]
#[path = "../layer/kit.rs"]
mod kit;
mod raw;
#[cfg(feature = "encryption")]
mod sealing;
#[cfg(all(feature = "encryption", feature = "mysql", feature = "postgres", feature = "sqlite"))]
mod transactions;

use kit::Stores;

async fn on_every_store(stores: Stores) {
    erasing::run(&stores).await;
    #[cfg(feature = "encryption")]
    {
        sealing::run(&stores).await;
        keys::run(&stores).await;
    }
}

#[tokio::test]
async fn memory() {
    on_every_store(Stores::memory()).await;
}

#[cfg(feature = "redis")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis() {
    let server = testbed::Redis::start().await;
    let builder = tower_once::store::RedisStore::builder().response_timeout(20 * kit::SECOND);
    let store = builder.connect(&server.url()).await.unwrap();
    on_every_store(Stores::new(store.clone(), store)).await;
}
