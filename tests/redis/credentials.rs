//! A password or token that changes while the store runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use testbed::{Redis, eventually};
use tokio::sync::watch;
use tower_once::store::{RedisCredentials, RedisStoreBuilder, Store, Written};

use crate::groups::{RECORDS, allow, new_claim, patient, serves_from, with_login};
use crate::kit::SECOND;
use crate::support::everything_about;

/// Logs in as the user that `user` holds, whose password is `s3cret-` and its name.
fn logging_in_as(user: &watch::Sender<&'static str>) -> RedisStoreBuilder {
    let user = user.subscribe();
    patient(0).credentials(move || {
        let user = *user.borrow();
        async move {
            match user {
                "error" => Err("the token service is down".into()),
                "panic" => panic!("as the test asked"),
                _ => {
                    Ok(RedisCredentials::new(user, format!("s3cret-{user}")).refresh_after(SECOND))
                }
            }
        }
    })
}

async fn with_users() -> Redis {
    let redis = Redis::start().await;
    for user in ["old", "new"] {
        allow(&redis, user, &format!("s3cret-{user}"), &format!("{RECORDS} +select")).await;
    }
    redis
}

async fn connection_of(redis: &Redis, user: &str) -> String {
    eventually(&format!("{user} is logged in"), || async {
        let clients = redis.run(&["CLIENT", "LIST"]).await;
        let client = clients.lines().find(|line| line.contains(&format!("user={user}")))?;
        client.split(' ').next().map(str::to_owned)
    })
    .await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_open_connection_and_later_ones_take_the_new_credentials() {
    let (redis, user) = (with_users().await, watch::Sender::new("old"));
    let store = logging_in_as(&user).connect(format!("{}/3", redis.url())).await.unwrap();
    let connection = connection_of(&redis, "old").await;
    user.send_replace("new");
    assert_eq!(connection_of(&redis, "new").await, connection);
    redis.run(&["ACL", "DELUSER", "old"]).await;
    assert_eq!(store.insert(new_claim()).await.unwrap(), Written::Applied);

    for state in ["new", "error", "panic"] {
        user.send_replace(state);
        tokio::time::sleep(SECOND).await;
        assert_eq!(redis.run(&["CLIENT", "KILL", "USER", "new"]).await, "1");
        eventually("it serves", || async { store.insert(new_claim()).await.ok() }).await;
    }
    assert_eq!(
        (redis.info("db0").await.is_empty(), redis.info("db3").await.is_empty()),
        (true, false)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_mistake_is_named_and_the_password_is_never_shown() {
    let redis = with_users().await;
    for (user, url, cause) in [
        ("error", redis.url(), "the token service is down"),
        ("panic", redis.url(), "panicked"),
        ("nobody", redis.url(), "rejected the user"),
        ("old", with_login(&redis.url(), "old:s3cret-old"), "not in both"),
    ] {
        let error = logging_in_as(&watch::Sender::new(user)).connect(url).await.unwrap_err();
        let shown = everything_about(&error);
        assert!(shown.contains(cause) && !shown.contains("s3cret"), "{shown}");
    }
    assert!(!format!("{:?}", RedisCredentials::password("s3cret")).contains("s3cret"));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn an_outage_calls_the_function_at_most_once_a_second() {
    let (mut redis, calls) = (Redis::start().await, Arc::new(AtomicUsize::new(0)));
    redis.run(&["ACL", "SETUSER", "default", "resetpass", ">s3cret"]).await;
    let (counted, start) = (Arc::clone(&calls), Instant::now());
    let builder = patient(0).credentials(move || {
        counted.fetch_add(1, SeqCst);
        async { Ok(RedisCredentials::password("s3cret")) }
    });
    let _store = builder.connect(redis.url()).await.unwrap();
    redis.kill();
    eventually("it has asked again", || async { (calls.load(SeqCst) >= 3).then_some(()) }).await;
    assert!(start.elapsed() >= 2 * SECOND);
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinel_keeps_its_own_login() {
    let (redis, user) = (with_users().await, watch::Sender::new("old"));
    let sentinel = testbed::Sentinel::watcher(redis.port(), 2, "").await;
    let store = logging_in_as(&user).connect_sentinel([sentinel.url()], testbed::Sentinel::NAME);
    let store = store.await.unwrap();
    connection_of(&redis, "old").await;
    serves_from(&store, &redis).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_waits_for_a_slow_function() {
    let node = testbed::Cluster::node().await;
    testbed::Cluster::assign_all(&node).await;
    allow(&node, "shop", "s3cret", "~* +@all").await;
    // Longer than a node has for its first answer.
    let builder = tower_once::store::RedisStore::builder().credentials(|| async {
        tokio::time::sleep(6 * SECOND).await;
        Ok(RedisCredentials::new("shop", "s3cret"))
    });
    serves_from(&builder.connect_cluster([node.url()]).await.unwrap(), &node).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_lazy_store_serves_once_the_function_answers() {
    let (redis, user) = (with_users().await, watch::Sender::new("error"));
    let store = logging_in_as(&user).connect_lazy(redis.url()).unwrap();
    store.insert(new_claim()).await.unwrap_err();
    user.send_replace("new");
    serves_from(&store, &redis).await;
}
