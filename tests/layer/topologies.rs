//! The layer on Redis with Sentinel and as a cluster, at rest and through failovers.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use futures_util::future::{FutureExt, join_all};
use testbed::{Cluster, Proxy, Sentinel, eventually};
use tower_once::store::{RedisStore, RedisStoreBuilder};

use crate::everywhere;
use crate::kit::{Handler, Reply, SECOND, Stores, Submit, keyed, order};

const CLIENTS: usize = 4;

fn patient(replica_acks: u16) -> RedisStoreBuilder {
    let builder = RedisStore::builder().replica_acks(replica_acks);
    builder.response_timeout(20 * SECOND).replica_timeout(10 * SECOND)
}

async fn on_sentinel(group: &Sentinel, builder: RedisStoreBuilder) -> Stores {
    let connect = || builder.clone().connect_sentinel(group.urls(), Sentinel::NAME);
    Stores::new(connect().await.unwrap(), connect().await.unwrap())
}

async fn on_cluster(cluster: &Cluster, builder: RedisStoreBuilder) -> Stores {
    let connect = || builder.clone().connect_cluster(cluster.urls());
    Stores::new(connect().await.unwrap(), connect().await.unwrap())
}

async fn on_own_connections(cluster: &Cluster) -> Stores {
    let client = redis::cluster::ClusterClient::new(cluster.urls()).unwrap();
    let connect = async || {
        RedisStore::from_connection(client.get_async_connection().await.unwrap()).await.unwrap()
    };
    Stores::new(connect().await, connect().await)
}

/// Retries for as long as the answer asks for it.
async fn final_reply(submit: &Submit, app: &Router) -> Reply {
    eventually("the submit has a final answer", || async {
        Some(submit.send(app).await).filter(|reply| !reply.headers.contains_key("retry-after"))
    })
    .await
}

/// What became of the submits of [`under_traffic`].
#[derive(Debug, Default, PartialEq)]
struct Harm {
    refused: usize,
    in_doubt: usize,
}

/// Sends new submits to two instances at once from before `event` until after it, and then retries
/// each one. Fails if any ran twice, or had two different successes.
async fn under_traffic(stores: Stores, event: impl Future<Output = ()>) -> Harm {
    let handler = Handler::default();
    let apps = [0, 1].map(|instance| handler.behind(stores.once(instance).lease(6 * SECOND)));
    let submit =
        |number: usize| order().key(number.to_string()).body("text/plain", number.to_string());
    let (next, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = async || {
        let mut history = Vec::new();
        while !is_over.load(Ordering::Relaxed) {
            let submit = submit(next.fetch_add(1, Ordering::Relaxed));
            history.push((submit.copies(2, &apps).join_all().await, submit));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        history
    };
    let (histories, ()) = tokio::join!(join_all((0..CLIENTS).map(|_| client())), async {
        handler.has_started(100).await;
        event.await;
        handler.has_started(handler.runs() + 100).await;
        is_over.store(true, Ordering::Relaxed);
    });

    let mut harm = Harm::default();
    for (replies, submit) in histories.into_iter().flatten() {
        harm.refused += replies.iter().filter(|reply| **reply == "503 store-unavailable").count();
        let last = final_reply(&submit, &apps[0]).await;
        if last == "500 in-doubt" {
            harm.in_doubt += 1;
            continue;
        }
        assert_eq!(last.status, 201, "{last:?}");
        for success in replies.iter().filter(|reply| reply.status == 201) {
            assert_eq!(success.body, last.body);
        }
    }
    let mut runs = HashMap::new();
    for run in 1..=handler.runs() {
        assert_eq!(runs.insert(handler.body(run), run), None, "run {run} was a second run");
    }
    println!("{} submits, {harm:?}", next.into_inner());
    harm
}

/// A failover can lose only the last writes of each client's two copies.
fn assert_few_in_doubt(harm: &Harm) {
    assert!(harm.in_doubt <= 2 * CLIENTS, "{harm:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn sentinel() {
    let group = Sentinel::start_with(1, 1).await;
    everywhere::run(on_sentinel(&group, patient(0)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn sentinel_with_replica_acks() {
    let group = Sentinel::start_with(1, 1).await;
    everywhere::run(on_sentinel(&group, patient(1)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn cluster() {
    let cluster = Cluster::start().await;
    everywhere::run(on_cluster(&cluster, patient(0)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn cluster_with_replica_acks() {
    let cluster = Cluster::start().await;
    everywhere::run(on_cluster(&cluster, patient(1)).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn cluster_by_the_applications_connection() {
    let cluster = Cluster::start().await;
    everywhere::run(on_own_connections(&cluster).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn nothing_runs_twice_through_sentinel_failovers() {
    let mut group = Sentinel::start().await;
    let stores = on_sentinel(&group, RedisStore::builder().replica_acks(1)).await;
    assert_few_in_doubt(&under_traffic(stores.within("planned"), group.fail_over()).await);
    let harm = under_traffic(stores.within("killed"), group.kill_primary()).await;
    assert_few_in_doubt(&harm);
    assert!(harm.refused > 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn only_replica_acks_protect_an_instance_that_is_left_on_the_old_primary() {
    let mut group = Sentinel::start_with(1, 1).await;
    let way_to_sentinel = Proxy::start(group.sentinels()[0].port()).await;
    let mut pairs = Vec::new();
    for acks in [1, 0] {
        let builder = patient(acks).replica_timeout(Duration::from_millis(300));
        let connect = |url| builder.clone().connect_sentinel([url], Sentinel::NAME);
        let cut_off = connect(way_to_sentinel.url()).await.unwrap();
        let stores = Stores::new(cut_off, connect(group.urls().remove(0)).await.unwrap());
        let (stores, handler) = (stores.within(&format!("acks{acks}")), Handler::default());
        pairs.push(([0, 1].map(|instance| handler.behind(stores.once(instance))), handler));
    }
    way_to_sentinel.hold();
    group.promote().await;
    let [([guarded_old, guarded_new], guarded), ([bare_old, bare_new], bare)] = &pairs[..] else {
        unreachable!()
    };

    assert_eq!(keyed().send(guarded_old).await, "503 store-unavailable");
    assert_eq!(guarded.runs(), 0);
    assert_eq!(keyed().send(bare_old).await, "201 run 1");
    group.heal().await;
    assert_eq!(final_reply(&keyed(), bare_new).await, "201 run 2");
    assert_eq!(bare.runs(), 2);

    assert_eq!(final_reply(&keyed(), guarded_new).await, "201 run 1");
    way_to_sentinel.release();
    assert_eq!(final_reply(&keyed(), guarded_old).await, "201 run 1 again");
    assert_eq!(guarded.runs(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn a_slot_migration_refuses_nothing_and_runs_nothing_twice() {
    let cluster = Cluster::start().await;
    let plain = on_cluster(&cluster, patient(0)).await.within("plain");
    let confirming = on_cluster(&cluster, patient(1)).await.within("confirming");
    let own = on_own_connections(&cluster).await.within("own");
    let has_redirected = async |commands: usize| {
        let check = || async {
            let count = cluster.primary(0).info("errorstat_ASK").await;
            (count.strip_prefix("count=")?.parse::<usize>().ok()? >= commands).then_some(())
        };
        eventually("traffic has met the migration", check).await;
    };
    let migration = async {
        let migration = cluster.migrate(0..300, 0, 1).await;
        has_redirected(30).await;
        migration.move_keys().await;
        has_redirected(60).await;
        migration.finish().await;
    };
    // Each kind of store has its traffic during the one migration.
    let migration = migration.shared();
    let traffic = [plain, confirming, own].map(|stores| under_traffic(stores, migration.clone()));
    for harm in join_all(traffic).await {
        assert_eq!(harm, Harm::default());
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn nothing_runs_twice_through_cluster_failovers() {
    let mut cluster = Cluster::start().await;
    // A planned failover waits for the replica to catch up, so it needs no acknowledgement.
    let plain = on_cluster(&cluster, patient(0)).await.within("plain");
    assert_eq!(under_traffic(plain, cluster.fail_over(0)).await.in_doubt, 0);
    let own = on_own_connections(&cluster).await.within("own");
    assert_eq!(under_traffic(own, cluster.fail_over(0)).await.in_doubt, 0);

    let stores = on_cluster(&cluster, RedisStore::builder().replica_acks(1)).await;
    assert_eq!(under_traffic(stores.within("planned"), cluster.fail_over(1)).await.in_doubt, 0);
    let harm = under_traffic(stores.within("killed"), cluster.kill_primary(2)).await;
    assert_few_in_doubt(&harm);
    assert!(harm.refused > 0);
}
