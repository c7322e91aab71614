//! Many swaps at once, and large values beside small ones.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use testbed::{Proxy, Redis, eventually};
use tower_once::store::{RedisStore, Store, StoreError, StoreErrorKind, Write, Written};

use crate::groups::{key_of, new_claim, patient};
use crate::support::connect;

async fn claims(store: &RedisStore, count: usize) -> Vec<Write> {
    let claims: Vec<_> = (0..count).map(|_| new_claim()).collect();
    for written in join_all(claims.iter().map(|claim| store.insert(claim.clone()))).await {
        assert_eq!(written.unwrap(), Written::Applied);
    }
    claims
}

async fn settle(store: &RedisStore, claim: &Write, value: Bytes) -> Result<Written, StoreError> {
    store.swap(claim.value.clone(), Write::new(claim.id, value, 2 * claim.ttl)).await
}

async fn settle_all(store: &RedisStore, claims: &[Write]) -> Vec<Result<Written, StoreError>> {
    join_all(claims.iter().map(|claim| settle(store, claim, key_of(claim).into()))).await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn each_swap_has_its_own_result_even_on_a_full_server() {
    let redis = Redis::start().await;
    let store = connect(redis.url()).await;
    let claims = claims(&store, 25).await;
    redis.run(&["SET", &key_of(&claims[5]), "rival"]).await;
    redis.run(&["DEL", &key_of(&claims[6]), &key_of(&claims[7])]).await;
    redis.run(&["LPUSH", &key_of(&claims[7]), "list"]).await;
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;

    let release = Write::new(claims[23].id, Bytes::new(), Duration::ZERO);
    let (mut results, released, reclaimed) = tokio::join!(
        biased;
        settle_all(&store, &claims[..23]),
        store.swap("first".into(), release),
        store.swap("first".into(), claims[24].clone()),
    );
    assert_eq!(released.unwrap(), Written::Applied);
    assert_eq!(reclaimed.unwrap_err().kind(), StoreErrorKind::Full);
    assert_eq!(results.remove(7).unwrap_err().kind(), StoreErrorKind::Refused);
    assert_eq!(results.remove(6).unwrap(), Written::Absent);
    assert_eq!(results.remove(5).unwrap(), Written::Found("rival".into()));
    assert!(results.into_iter().all(|result| result.unwrap() == Written::Applied));
    for claim in claims[..5].iter().chain(&claims[8..23]) {
        let entry = store.read(claim.id).await.unwrap().unwrap();
        assert!(entry.value == key_of(claim) && entry.ttl > claim.ttl);
    }
    assert_eq!(store.read(claims[23].id).await.unwrap(), None);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_swap_whose_reply_is_lost_is_uncertain() {
    let redis = Redis::start().await;
    let proxy = Proxy::start(redis.port()).await;
    let store = connect(proxy.url()).await;
    let claims = claims(&store, 20).await;
    redis.run(&["SCRIPT", "FLUSH"]).await;
    let results = settle_all(&store, &claims[..10]).await;
    assert!(results.into_iter().all(|result| result.unwrap() == Written::Applied));

    proxy.drop_replies();
    let (results, ()) = tokio::join!(settle_all(&store, &claims[10..]), async {
        let landed =
            || async { (redis.run(&["GET", &key_of(&claims[19])]).await != "first").then_some(()) };
        eventually("the swaps have landed", landed).await;
        proxy.cut();
    });
    assert!(
        results.into_iter().all(|result| result.unwrap_err().kind() == StoreErrorKind::Uncertain)
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn small_calls_pass_large_ones_of_which_only_a_few_are_under_way() {
    let (redis, large) = (Redis::start().await, Bytes::from(vec![7; 1_000_000]));
    let proxy = Proxy::start(redis.port()).await;
    let store = connect(proxy.url()).await;
    let claims = claims(&store, 21).await;
    assert_eq!(settle(&store, &claims[0], large.clone()).await.unwrap(), Written::Applied);
    assert_eq!(proxy.connections(), 2);

    proxy.hold_replies_of(1);
    let is_settled = async |claim: &Write| redis.run(&["STRLEN", &key_of(claim)]).await != "5";
    let landed = async || {
        join_all(claims[1..].iter().map(is_settled)).await.into_iter().filter(|&is| is).count()
    };
    let settles = join_all(claims[1..].iter().map(|claim| settle(&store, claim, large.clone())));
    let is_replayed = Cell::new(false);
    let replay = async {
        assert_eq!(store.insert(claims[0].clone()).await.unwrap(), Written::Found(large.clone()));
        is_replayed.set(true);
    };
    let small = async {
        eventually("three have landed", || async { (landed().await >= 3).then_some(()) }).await;
        for _ in 0..20 {
            let claim = self::claims(&store, 1).await.remove(0);
            assert_eq!(settle(&store, &claim, "done".into()).await.unwrap(), Written::Applied);
        }
        assert_eq!((landed().await, is_replayed.get()), (3, false));
        proxy.release();
    };
    // The replay takes the first place of four.
    let ((), settled, ()) = tokio::join!(biased; replay, settles, small);
    assert!(settled.into_iter().all(|result| result.unwrap() == Written::Applied));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_large_claim_still_waits_for_its_replica() {
    let primary = Redis::start().await;
    let replica = primary.replica().await;
    let builder = patient(1).replica_timeout(Duration::from_millis(300));
    let store = builder.connect(primary.url()).await.unwrap();
    replica.freeze();
    let claim = new_claim();
    let error = store.insert(Write::claim(claim.id, vec![7; 100_000].into(), claim.ttl)).await;
    assert!(error.unwrap_err().to_string().contains("0 of 1"));
}
