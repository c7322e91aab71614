//! A primary that Sentinels name, called directly.

use std::time::Duration;

use testbed::{Sentinel, eventually};
use tower_once::RecordId;
use tower_once::store::{RedisStore, Store, Write, Written, conformance};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn keeps_confirmed_claims_through_one_failover_after_another() {
    let mut group = Sentinel::start().await;
    let builder = RedisStore::builder().replica_acks(1);
    let store = builder.connect_sentinel(group.urls(), Sentinel::NAME).await.unwrap();
    let write = |n: u8, v: &'static str| {
        Write::claim(RecordId::from_bytes([n; 32]), v.into(), Duration::from_secs(600))
    };
    for round in 1..=4 {
        eventually("the claim counts", || async { store.insert(write(round, "first")).await.ok() })
            .await;
        if round % 2 == 0 {
            group.kill_primary().await
        } else {
            group.fail_over().await
        }
        let found = eventually("the store serves", || async {
            store.insert(write(round, "second")).await.ok()
        })
        .await;
        assert_eq!(found, Written::Found("first".into()));
    }
    conformance::run(store).await;
}
