//! The stores that run the scenarios of [`everywhere`].

use crate::everywhere;
use crate::kit::Stores;

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    everywhere::run(Stores::memory()).await;
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn redis() {
    let redis = testbed::Redis::start().await;
    let connect = async || tower_once::store::RedisStore::connect(redis.url()).await.unwrap();
    everywhere::run(Stores::new(connect().await, connect().await)).await;
}
