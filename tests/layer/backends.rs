//! The stores that run the scenarios of [`everywhere`].

use crate::everywhere;
use crate::kit::Stores;

#[tokio::test(flavor = "multi_thread")]
async fn memory() {
    everywhere::run(Stores::memory()).await;
}

#[cfg(feature = "redis")]
mod redis {
    use testbed::Redis;
    use tower_once::store::{RedisStore, RedisStoreBuilder, conformance};

    use super::{Stores, everywhere};
    use crate::kit::SECOND;

    async fn passes_everything(builder: RedisStoreBuilder, url: &str) {
        let builder = builder.response_timeout(20 * SECOND);
        let connect = async || builder.clone().connect(url).await.unwrap();
        conformance::run(connect().await).await;
        everywhere::run(Stores::new(connect().await, connect().await)).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn over_tcp() {
        let redis = Redis::start().await;
        passes_everything(RedisStore::builder(), &redis.url()).await;
    }

    #[cfg(unix)]
    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn over_a_unix_socket() {
        let redis = Redis::start_with(&["--unixsocket", "redis.sock"]).await;
        let url = format!("unix://{}/redis.sock?db=2", redis.dir().display());
        passes_everything(RedisStore::builder(), &url).await;
        assert_ne!(redis.info("db2").await, "");
    }

    #[cfg(feature = "redis-tls")]
    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn over_tls_with_a_client_certificate() {
        let authority = testbed::Authority::generate();
        let server = testbed::TlsRedis::start(&authority, "127.0.0.1", &[]).await;
        let (chain, key) = authority.issue("shop.test");
        let builder = RedisStore::builder().tls_ca(authority.pem()).tls_identity(chain, key);
        passes_everything(builder, &server.url).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn with_replica_acknowledgement() {
        let primary = Redis::start().await;
        let _replica = primary.replica().await;
        let builder = RedisStore::builder().replica_acks(1).replica_timeout(10 * SECOND);
        passes_everything(builder, &primary.url()).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs redis-server"]
    async fn as_a_user_with_the_least_permissions_that_the_manual_gives() {
        let manual = include_str!("../../docs/redis.md");
        let rule = manual.lines().find(|line| line.starts_with("ACL SETUSER once ")).unwrap();
        let redis = Redis::start().await;
        redis.run(&rule.split_whitespace().collect::<Vec<_>>()).await;
        let url = format!("redis://once:password@127.0.0.1:{}", redis.port());
        passes_everything(RedisStore::builder(), &url).await;
    }
}
