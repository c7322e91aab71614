//! A server that can evict records, or will not say, is refused.

use std::time::Instant;

use testbed::Redis;
use tower_once::LockLayer;
use tower_once::store::{RedisStore, RedisStoreBuilder, Store, StoreError, Write, Written};

use crate::groups::{
    RECORDS, RECOVERY, allow, is_refused_for, let_evict, new_claim, patient, remembers,
    serves_from, with_login,
};
use crate::host::{Host, Treatment};
use crate::kit::{Handler, keyed, order, users};
use crate::support::{PATIENT, connect, manager, once};

const FIX: &str = "set maxmemory-policy to noeviction";

/// The store's own connection, and the application's.
async fn both(builder: RedisStoreBuilder, url: &str) -> [Result<RedisStore, StoreError>; 2] {
    [builder.clone().connect(url).await, builder.from_connection(manager(url).await).await]
}

async fn is_refused_unless_skipped(url: &str, fix: &str) {
    for store in both(patient(0), url).await {
        let error = store.unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
    for store in both(patient(0).skip_eviction_check(), url).await {
        assert_eq!(store.unwrap().insert(new_claim()).await.unwrap(), Written::Applied);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn only_a_server_that_cannot_evict_is_accepted_at_connect() {
    for policy in ["volatile-lru", "allkeys-lfu", "volatile-ttl"] {
        let redis = Redis::start_with(&["--maxmemory", "64mb", "--maxmemory-policy", policy]).await;
        is_refused_unless_skipped(&redis.url(), &format!("is {policy}")).await;
        is_refused_for(FIX, &patient(0).connect_lazy(redis.url()).unwrap()).await;
    }
    for args in [["--maxmemory", "64mb"], ["--maxmemory-policy", "volatile-lru"]] {
        let redis = Redis::start_with(&args).await;
        for store in both(patient(0), &redis.url()).await {
            store.unwrap().insert(new_claim()).await.unwrap();
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_host_that_evicts_early_or_hides_its_policy_is_refused() {
    let redis = Redis::start().await;
    let azure =
        "role:master\r\nused_memory:1\r\nmaxmemory:999999999\r\nmaxmemory_policy:volatile-lru\r\n";
    let enterprise = "role:master\r\nused_memory:1\r\n";
    for (info, fix) in [(azure, FIX), (enterprise, "has no maxmemory_policy")] {
        let rule = move |words: &[String]| match words[0].as_str() {
            "INFO" => Treatment::Answer(info),
            _ => Treatment::Pass,
        };
        is_refused_unless_skipped(&Host::start(redis.port(), rule).await.url(), fix).await;
    }
    allow(&redis, "once", "x", &format!("{RECORDS} -info")).await;
    is_refused_unless_skipped(&with_login(&redis.url(), "once:x"), "allow +info").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_later_change_stops_new_submits_within_seconds_and_nothing_else() {
    let redis = Redis::start().await;
    let stores = both(patient(0), &redis.url()).await.map(Result::unwrap);
    let evicting = [
        ["CONFIG", "SET", "maxmemory-policy", "volatile-lru"],
        ["CONFIG", "SET", "maxmemory-policy", "noeviction"],
    ];
    let hidden = [["ACL", "SETUSER", "default", "-info"], ["ACL", "SETUSER", "default", "+info"]];
    redis.run(&["CONFIG", "SET", "maxmemory", "1gb"]).await;
    for ([change, undo], fix) in [(evicting, FIX), (hidden, "allow +info")] {
        let (claim, _) = serves_from(&stores[0], &redis).await;
        redis.run(&change).await;
        let changed = Instant::now();
        for store in &stores {
            is_refused_for(fix, store).await;
            remembers(store, &claim).await;
        }
        assert!(changed.elapsed() < RECOVERY, "it took {:?}", changed.elapsed());
        let settle = Write::new(claim.id, "done".into(), claim.ttl);
        assert_eq!(stores[0].swap(claim.value, settle).await.unwrap(), Written::Applied);
        redis.run(&undo).await;
        serves_from(&stores[1], &redis).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_retry_runs_after_another_application_has_filled_the_cache() {
    let (redis, handler) = (Redis::start().await, Handler::default());
    let store = connect(redis.url()).await;
    let layer = once(store.clone()).build().unwrap();
    let app = handler.router().layer(layer.clone());
    for number in 0..300 {
        assert_eq!(order().key(number.to_string()).send(&app).await.status, 201);
    }
    redis.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-lru"]).await;
    redis.run(&["CONFIG", "SET", "maxmemory", "8mb"]).await;
    for number in 0..12 {
        let _full = redis.try_run(&["SETRANGE", &format!("cache{number}"), "1000000", "x"]).await;
    }
    assert!(redis.records().await < 300);
    is_refused_for(FIX, &store).await;
    assert!(layer.check().await.unwrap_err().to_string().contains(FIX));
    for number in 0..300 {
        order().key(number.to_string()).send(&app).await;
    }
    assert_eq!(keyed().send(&app).await, "503 store-unavailable");
    assert_eq!(handler.runs(), 300);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quorum_refuses_such_a_server_at_connect_and_its_votes_later() {
    let servers = [Redis::start().await, Redis::start().await, Redis::start().await];
    let urls = servers.each_ref().map(Redis::url);
    let lock = async |builder: RedisStoreBuilder| {
        let quorum = builder.connect_quorum(&urls).await?;
        Ok::<_, StoreError>(
            LockLayer::builder(quorum, users()).store_timeout(PATIENT).build().unwrap(),
        )
    };
    let earlier = lock(patient(0)).await.unwrap();
    let_evict(&servers[0]).await;
    assert!(lock(patient(0)).await.unwrap_err().to_string().contains(FIX));
    let_evict(&servers[1]).await;
    let names_the_fix =
        || async { earlier.check().await.err().filter(|error| error.to_string().contains(FIX)) };
    testbed::eventually("new locks are refused", names_the_fix).await;
    lock(patient(0).skip_eviction_check()).await.unwrap().check().await.unwrap();
}

#[cfg(feature = "redis-sentinel")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_promoted_replica_that_can_evict_is_refused() {
    let mut group = testbed::Sentinel::start_with(1, 1).await;
    let urls = group.urls();
    let connect =
        |builder: RedisStoreBuilder| builder.connect_sentinel(&urls, testbed::Sentinel::NAME);
    let store = connect(patient(0)).await.unwrap();
    let_evict(&group.servers()[1]).await;
    group.fail_over().await;
    is_refused_for(FIX, &store).await;
    assert!(connect(patient(0)).await.unwrap_err().to_string().contains(FIX));
    serves_from(&connect(patient(0).skip_eviction_check()).await.unwrap(), group.primary()).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn one_primary_of_a_cluster_that_can_evict_is_refused() {
    let cluster = testbed::Cluster::start().await;
    let client = redis::cluster::ClusterClient::new(cluster.urls()).unwrap();
    let both = async |builder: RedisStoreBuilder| {
        let own = builder.clone().from_connection(client.get_async_connection().await.unwrap());
        [own.await, builder.connect_cluster(cluster.urls()).await]
    };
    let earlier = both(patient(0)).await;
    let_evict(cluster.primary(2)).await;
    for store in earlier {
        is_refused_for(FIX, &store.unwrap()).await;
    }
    for store in both(patient(0)).await {
        assert!(store.unwrap_err().to_string().contains(FIX));
    }
    for store in both(patient(0).skip_eviction_check()).await {
        serves_from(&store.unwrap(), cluster.primary(2)).await;
    }
}
