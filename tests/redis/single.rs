//! One server, called directly.

use testbed::Redis;
use tower_once::store::{RedisStore, conformance};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn passes_the_conformance_suite() {
    let redis = Redis::start().await;
    conformance::run(RedisStore::connect(redis.url()).await.unwrap()).await;
}
