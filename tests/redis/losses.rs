//! Noticing that Redis may have lost records, and holding new submits meanwhile.

use std::time::Instant;

use testbed::{Proxy, Redis, eventually};
use tokio::time::sleep;
use tower_once::store::{RedisStore, Store, Written};

use crate::groups::{RECOVERY, is_refused_for, new_claim, patient, remembers, serves_from};
use crate::kit::SECOND;
use crate::support::{connect, own_connection};

const HELD: &str = "may have lost records";

#[tokio::test]
#[ignore = "needs redis-server"]
async fn every_instance_notices_a_flush_and_serves_again_within_five_seconds() {
    let redis = Redis::start().await;
    let stores = [connect(redis.url()).await, own_connection(redis.url()).await];
    redis.run(&["FLUSHALL"]).await;
    let flushed = Instant::now();
    for store in &stores {
        is_refused_for(HELD, store).await;
    }
    for store in &stores {
        serves_from(store, &redis).await;
    }
    assert!((2 * SECOND..RECOVERY).contains(&flushed.elapsed()), "{:?}", flushed.elapsed());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_claim_reaches_a_restarted_server_before_the_hold_and_duplicates_are_answered() {
    let mut redis = Redis::start().await;
    let _replica = redis.replica().await;
    let confirming = patient(1).connect(redis.url()).await.unwrap();
    let stores = [connect(redis.url()).await, own_connection(redis.url()).await, confirming];
    let (saved, _) = serves_from(&stores[0], &redis).await;
    redis.run(&["SAVE"]).await;
    redis.restart().await;
    for store in &stores {
        eventually("the store has reconnected", || async {
            store.insert(new_claim()).await.unwrap_err().to_string().contains(HELD).then_some(())
        })
        .await;
        remembers(store, &saved).await;
    }
    assert_eq!(redis.records().await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_broken_connection_a_first_replica_or_a_new_instance_holds_nothing() {
    let redis = Redis::start().await;
    let proxy = Proxy::start(redis.port()).await;
    let stores = [connect(proxy.url()).await, own_connection(proxy.url()).await];
    let is_never_held = async |store: &RedisStore| {
        for _ in 0..15 {
            let written = store.insert(new_claim()).await;
            assert!(!written.is_err_and(|error| error.to_string().contains(HELD)));
            sleep(SECOND / 10).await;
        }
        serves_from(store, &redis).await;
    };
    proxy.cut();
    tokio::join!(is_never_held(&stores[0]), is_never_held(&stores[1]));
    let (_replica, newcomer) = (redis.replica().await, connect(redis.url()).await);
    tokio::join!(is_never_held(&stores[0]), is_never_held(&stores[1]), is_never_held(&newcomer));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flush_during_a_broken_connection_is_noticed_before_the_next_claim() {
    let redis = Redis::start().await;
    let proxy = Proxy::start(redis.port()).await;
    let store = connect(proxy.url()).await;
    proxy.hold();
    proxy.cut();
    redis.run(&["FLUSHALL"]).await;
    proxy.release();
    eventually("the store has reconnected", || async {
        store.insert(new_claim()).await.unwrap_err().to_string().contains(HELD).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn with_no_journal_the_store_writes_no_canary_and_holds_nothing() {
    let mut redis = Redis::start().await;
    let store = patient(0).journal_bytes(0).connect(redis.url()).await.unwrap();
    assert_eq!(redis.run(&["DBSIZE"]).await, "0");
    redis.restart().await;
    eventually("it has reconnected", || async { store.read(new_claim().id).await.ok() }).await;
    assert_eq!(store.insert(new_claim()).await.unwrap(), Written::Applied);
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flush_of_one_primary_is_noticed_even_after_its_canarys_slot_has_moved() {
    let cluster = testbed::Cluster::start().await;
    let store = patient(0).connect_cluster(cluster.urls()).await.unwrap();
    let client = redis::cluster::ClusterClient::new(cluster.urls()).unwrap();
    let own = RedisStore::from_connection(client.get_async_connection().await.unwrap());
    let own = own.await.unwrap();
    let source = cluster.primary(1);
    let canaries = async || source.run(&["KEYS", "once:canary:*"]).await;
    let canary = canaries().await.lines().next().unwrap().to_owned();
    let slot: u16 = source.run(&["CLUSTER", "KEYSLOT", &canary]).await.parse().unwrap();
    let migration = cluster.migrate(slot..slot + 1, 1, 2).await;
    assert_eq!(migration.move_keys().await, 2);
    migration.finish().await;
    let has_both = || async { (canaries().await.lines().count() == 2).then_some(()) };
    eventually("both stores have a new canary there", has_both).await;

    source.run(&["FLUSHALL"]).await;
    is_refused_for(HELD, &store).await;
    is_refused_for(HELD, &own).await;
    serves_from(&store, source).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_applications_connection_notices_a_failover_back_to_an_earlier_primary() {
    let mut cluster = testbed::Cluster::start().await;
    let client = redis::cluster::ClusterClient::new(cluster.urls()).unwrap();
    let own = RedisStore::from_connection(client.get_async_connection().await.unwrap());
    let own = own.await.unwrap();
    for _ in 0..2 {
        tokio::join!(cluster.fail_over(0), is_refused_for(HELD, &own));
        serves_from(&own, cluster.primary(0)).await;
    }
}
