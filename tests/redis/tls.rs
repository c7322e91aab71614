//! Whom a `rediss://` connection trusts. `tests/layer` runs the scenarios over one.
#![cfg(feature = "redis-tls")]

use testbed::{Authority, TlsRedis};
use tower_once::store::{RedisStore, RedisStoreBuilder};

use crate::kit::{Handler, keyed};
use crate::support::{PATIENT, everything_about, once, once_served};

const ANY_CLIENT: [&str; 2] = ["--tls-auth-clients", "no"];

fn trusting(authority: &Authority) -> RedisStoreBuilder {
    RedisStore::builder().response_timeout(PATIENT).tls_ca(authority.pem())
}

async fn refusal(builder: RedisStoreBuilder, url: &str) -> String {
    everything_about(&builder.connect(url).await.unwrap_err())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn speaks_both_current_versions_and_reconnects() {
    let authority = Authority::generate();
    for version in ["TLSv1.2", "TLSv1.3"] {
        let args = ["--tls-auth-clients", "no", "--tls-protocols", version];
        let server = TlsRedis::start(&authority, "127.0.0.1", &args).await;
        let store = trusting(&authority).connect(&server.url).await.unwrap();
        let app = Handler::default().behind(once(store));
        assert_eq!(keyed().send(&app).await, "201 run 1");
        assert_ne!(server.redis.run(&["CLIENT", "KILL", "TYPE", "normal"]).await, "0");
        assert_eq!(once_served(keyed(), &app).await, "201 run 1 again");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn refuses_a_certificate_of_another_authority_or_for_another_name() {
    let authority = Authority::generate();
    let server = TlsRedis::start(&authority, "127.0.0.1", &ANY_CLIENT).await;
    for stranger in [trusting(&Authority::generate()), RedisStore::builder()] {
        assert!(refusal(stranger, &server.url).await.contains("certificate"));
    }
    let insecure = format!("{}/#insecure", server.url);
    assert!(refusal(RedisStore::builder(), &insecure).await.contains("not supported"));

    let server = TlsRedis::start(&authority, "other.test", &ANY_CLIENT).await;
    assert!(refusal(trusting(&authority), &server.url).await.contains("not valid for name"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_asks_for_a_client_certificate_takes_only_its_own() {
    let authority = Authority::generate();
    let server = TlsRedis::start(&authority, "127.0.0.1", &[]).await;
    let (chain, key) = Authority::generate().issue("shop.test");
    for stranger in [trusting(&authority), trusting(&authority).tls_identity(chain, key)] {
        let shown = refusal(stranger, &server.url).await;
        assert!(!shown.contains("password"), "the error blames the login: {shown}");
    }
    let (chain, key) = authority.issue("shop.test");
    trusting(&authority).tls_identity(chain, key).connect(&server.url).await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn bad_settings_are_named_and_the_key_is_never_shown() {
    let authority = Authority::generate();
    let server = TlsRedis::start(&authority, "127.0.0.1", &ANY_CLIENT).await;
    let ((chain, key), (_, other_key)) = (authority.issue("a.test"), authority.issue("b.test"));
    let identity = |chain: &str, key: &str| trusting(&authority).tls_identity(chain, key);
    let secret = key.lines().nth(2).unwrap();
    for (builder, url, cause) in [
        (RedisStore::builder().tls_ca("ca.pem"), &server.url, "tls_ca holds no certificate"),
        (identity(&key, &key), &server.url, "tls_identity holds no certificate"),
        (identity(&chain, &chain), &server.url, "tls_identity holds no private key"),
        (identity(&chain, &other_key), &server.url, "tls_identity cannot be used"),
        (identity(&chain, &key), &server.redis.url(), "need a rediss:// URL"),
    ] {
        let shown = format!("{builder:?}") + &refusal(builder, url).await;
        assert!(shown.contains(cause) && !shown.contains(secret), "{shown}");
    }
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_confirmed_claim_outlives_a_failover_in_which_everything_speaks_tls() {
    use testbed::{Sentinel, eventually, free_port};

    use crate::groups::{patient, remembers, serves_from};

    let authority = Authority::generate();
    let mut old = TlsRedis::start(&authority, "127.0.0.1", &["--tls-replication", "yes"]).await;
    let port = old.url.rsplit_once(':').unwrap().1.to_owned();
    let args = ["--tls-replication", "yes", "--replicaof", "127.0.0.1", &port];
    let new = TlsRedis::start(&authority, "127.0.0.1", &args).await;
    let sentinel_port = free_port();
    let mut config = format!("tls-port {sentinel_port}\ntls-replication yes\n");
    for file in ["tls-ca-cert-file", "tls-cert-file", "tls-key-file"] {
        config += &(new.redis.run(&["CONFIG", "GET", file]).await.replace('\n', " ") + "\n");
    }
    let (chain, key) = authority.issue("shop.test");
    let builder = |acks| patient(acks).tls_ca(authority.pem()).tls_identity(&*chain, &*key);
    let confirming = builder(1).connect(&old.url).await.unwrap();
    let (claim, _) = serves_from(&confirming, &new.redis).await;

    let sentinel = Sentinel::watcher(port.parse().unwrap(), 1, &config).await;
    let sentinels = [format!("rediss://127.0.0.1:{sentinel_port}")];
    let store = builder(0).connect_sentinel(sentinels, format!("rediss://{}", Sentinel::NAME));
    let store = store.await.unwrap();
    eventually("the Sentinel knows the replica", || async {
        let replicas = sentinel.run(&["SENTINEL", "REPLICAS", Sentinel::NAME]).await;
        replicas.contains("master-link-status\nok").then_some(())
    })
    .await;
    old.redis.kill();
    serves_from(&store, &new.redis).await;
    remembers(&store, &claim).await;
}
