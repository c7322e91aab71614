//! A server that can evict records counts as full before it does.

use testbed::{Redis, eventually};
use tower_once::store::{RedisStore, Store, StoreErrorKind, Written};

use crate::groups::{allow, holds, new_claim, patient, with_login};
use crate::support::{PATIENT, everything_about};

/// Adds another program's 24 MB, and sets an evicting limit of which that is over seven eighths.
async fn fill(redis: &Redis) {
    redis.run(&["SETRANGE", "ballast", "24000000", "x"]).await;
    let info = redis.run(&["INFO", "memory"]).await;
    let used = info.lines().find_map(|line| line.strip_prefix("used_memory:")).unwrap();
    let limit = used.trim().parse::<u64>().unwrap() / 15 * 16;
    redis.run(&["CONFIG", "SET", "maxmemory", &limit.to_string()]).await;
    redis.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_policy_set_after_connect_stops_claims_before_a_record_is_evicted() {
    let redis = Redis::start().await;
    let store = RedisStore::builder().response_timeout(PATIENT).connect(redis.url()).await.unwrap();
    let first = new_claim();
    assert_eq!(store.insert(first.clone()).await.unwrap(), Written::Applied);

    fill(&redis).await;

    let claim = || async { store.insert(new_claim()).await };
    let error = eventually("claims are refused", || async { claim().await.err() }).await;
    assert_eq!(error.kind(), StoreErrorKind::Full);
    assert!(everything_about(&error).contains("noeviction"), "{error:?}");
    assert!(holds(&redis, &first).await);
    assert_eq!(store.insert(first.clone()).await.unwrap(), Written::Found(first.value.clone()));

    redis.run(&["CONFIG", "SET", "maxmemory-policy", "noeviction"]).await;
    eventually("claims are taken again", || async { claim().await.ok() }).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_guard_returns_once_the_server_answers_again() {
    let redis = Redis::start().await;
    allow(&redis, "shop", "x", "~* +@all").await;
    let store = patient(0).connect(with_login(&redis.url(), "shop:x")).await.unwrap();
    let claim = || async { store.insert(new_claim()).await };
    fill(&redis).await;
    eventually("claims are refused", || async { claim().await.err() }).await;

    redis.run(&["ACL", "SETUSER", "shop", "-info"]).await;
    eventually("the store cannot ask", || async { claim().await.ok() }).await;
    redis.run(&["ACL", "SETUSER", "shop", "+info"]).await;
    let error = eventually("claims are refused again", || async { claim().await.err() }).await;
    assert_eq!(error.kind(), StoreErrorKind::Full);
}
