//! A Redis Cluster, called directly.

use std::time::Duration;

use redis::cluster::ClusterClient;
use testbed::{Cluster, Proxy, Redis, eventually, free_port};
use tower_once::store::{RedisStore, Store, StoreErrorKind, Write, Written, conformance};

use crate::groups::{
    RECORDS, allow, holds, key_of, new_claim, patient, recovers, remembers, serves_from, with_login,
};

const CLUSTER: &str = "+cluster|slots +asking +ping";

async fn slot_of(node: &Redis, write: &Write) -> u16 {
    node.run(&["CLUSTER", "KEYSLOT", &key_of(write)]).await.parse().unwrap()
}

/// New claims, each with a slot below `end`.
async fn claims_below<const N: usize>(end: u16, node: &Redis) -> [Write; N] {
    let mut claims = Vec::new();
    while claims.len() < N {
        let claim = new_claim();
        if slot_of(node, &claim).await < end {
            claims.push(claim);
        }
    }
    claims.try_into().unwrap()
}

/// How many times the node has answered with this error.
async fn answered(node: &Redis, code: &str) -> usize {
    let count = node.info(&format!("errorstat_{code}")).await;
    count.strip_prefix("count=").map_or(0, |count| count.parse().unwrap())
}

/// The URL of the first node, for a user with the least permissions.
async fn least_privileged(cluster: &Cluster, acks: u16) -> String {
    let rules = format!("{RECORDS} {CLUSTER}{}", if acks > 0 { " +wait" } else { "" });
    for node in cluster.nodes() {
        allow(node, &format!("once{acks}"), "x", &rules).await;
    }
    with_login(&cluster.urls()[0], &format!("once{acks}:x"))
}

async fn own_connection(url: String) -> RedisStore {
    let client = ClusterClient::new([url]).unwrap();
    RedisStore::from_connection(client.get_async_connection().await.unwrap()).await.unwrap()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn passes_the_conformance_suite_with_the_least_permissions_and_no_redirect() {
    let cluster = Cluster::start().await;
    for acks in [0, 1] {
        let seed = least_privileged(&cluster, acks).await;
        conformance::run(patient(acks).connect_cluster([seed]).await.unwrap()).await;
    }
    for node in cluster.nodes() {
        assert_eq!(answered(node, "MOVED").await, 0);
    }
    conformance::run(own_connection(cluster.primary(0).url()).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_record_is_one_record_at_every_step_of_a_migration() {
    let cluster = Cluster::start().await;
    let (source, target) = (cluster.primary(0), cluster.primary(1));
    let mut stores = vec![own_connection(source.url()).await];
    for acks in [0, 1] {
        let seed = least_privileged(&cluster, acks).await;
        stores.push(patient(acks).connect_cluster([seed]).await.unwrap());
    }
    let [before, during @ ..] = claims_below::<4>(300, source).await;
    assert_eq!(stores[1].insert(before.clone()).await.unwrap(), Written::Applied);
    let all_find_all = async || {
        for store in &stores {
            for claim in during.iter().chain([&before]) {
                let second = Write::claim(claim.id, "second".into(), claim.ttl);
                assert_eq!(store.insert(second).await.unwrap(), Written::Found("first".into()));
                assert_eq!(store.read(claim.id).await.unwrap().unwrap().value, "first");
                let rewritten = store.swap("first".into(), claim.clone()).await.unwrap();
                assert_eq!(rewritten, Written::Applied);
            }
        }
    };

    let migration = cluster.migrate(0..300, 0, 1).await;
    // A script must be loaded by way of a redirect, too.
    target.run(&["SCRIPT", "FLUSH"]).await;
    for (store, claim) in stores.iter().zip(&during) {
        assert_eq!(store.insert(claim.clone()).await.unwrap(), Written::Applied);
    }
    assert!(answered(source, "ASK").await >= 3);
    all_find_all().await;
    assert_eq!(migration.move_keys().await, 1);
    all_find_all().await;
    migration.finish().await;
    all_find_all().await;
    assert!(holds(target, &before).await && answered(source, "MOVED").await > 0);
    eventually("the stores go straight to the new node", || async {
        let redirects = answered(source, "MOVED").await;
        all_find_all().await;
        (answered(source, "MOVED").await == redirects).then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_claim_waits_for_the_replica_of_the_node_that_took_it_and_redirects_are_bounded() {
    let cluster = Cluster::start().await;
    let (source, target) = (cluster.primary(0), cluster.primary(1));
    // With no canary, whose slot this test could move, every redirect is a claim's.
    let builder = patient(1).replica_timeout(Duration::from_millis(300)).journal_bytes(0);
    let store = builder.connect_cluster(cluster.urls()).await.unwrap();
    let [redirected, circling] = claims_below(5000, source).await;

    // The source sends the key away, and the target sends it back.
    let (slot, id) = (slot_of(source, &circling).await, target.run(&["CLUSTER", "MYID"]).await);
    source.run(&["CLUSTER", "SETSLOT", &slot.to_string(), "MIGRATING", &id]).await;
    let error = store.insert(circling).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
    assert_eq!(answered(source, "ASK").await + answered(target, "MOVED").await, 6);

    let slot = slot_of(source, &redirected).await;
    let _migration = cluster.migrate(slot..slot + 1, 0, 1).await;
    cluster.replica(1).freeze();
    let error = store.insert(redirected).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Uncertain, "{error}");
    assert!(error.to_string().contains("0 of 1"), "{error}");
    serves_from(&store, source).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn follows_failovers() {
    let mut cluster = Cluster::start().await;
    // The only seed is the node that will be killed.
    let store = RedisStore::builder().connect_cluster([cluster.primary(0).url()]).await.unwrap();
    let confirming = patient(1).connect_cluster(cluster.urls()).await.unwrap();

    let (claim, _) = serves_from(&confirming, cluster.primary(0)).await;
    cluster.crash(0).await;
    recovers("Cluster, killed", &store, cluster.primary(0)).await;
    remembers(&confirming, &claim).await;
    cluster.heal().await;

    let (claim, _) = serves_from(&confirming, cluster.primary(1)).await;
    cluster.promote(1).await;
    recovers("Cluster, planned", &store, cluster.primary(1)).await;
    remembers(&confirming, &claim).await;
    cluster.heal().await;

    let (claim, _) = serves_from(&confirming, cluster.primary(2)).await;
    cluster.primary(2).freeze();
    let seeds = [cluster.primary(2).url(), cluster.primary(0).url()];
    cluster.promotion(2).await;
    recovers("Cluster, frozen", &store, cluster.primary(2)).await;
    let connect = || async { RedisStore::builder().connect_cluster(&seeds).await.ok() };
    remembers(&eventually("a frozen seed is passed over", connect).await, &claim).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn only_the_applications_connection_resends_and_its_claim_meets_itself() {
    let proxy = Proxy::start(free_port()).await;
    let config = format!(
        "{}cluster-announce-ip 127.0.0.1\ncluster-announce-port {}\n",
        Cluster::CONFIG,
        proxy.port()
    );
    let node = Redis::start_from(&config, &[]).await;
    proxy.point_to(node.port());
    Cluster::assign_all(&node).await;
    let lose_the_reply = async |store: &RedisStore, meanwhile: &[&str]| {
        let claim = new_claim();
        proxy.drop_replies();
        let fault = async {
            eventually("the claim lands", || async { holds(&node, &claim).await.then_some(()) })
                .await;
            node.run(meanwhile).await;
            proxy.cut();
        };
        tokio::join!(store.insert(claim.clone()), fault).0
    };

    let store = patient(0).connect_cluster([proxy.url()]).await.unwrap();
    let error = lose_the_reply(&store, &["PING"]).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Uncertain);

    let store = own_connection(proxy.url()).await;
    assert_eq!(lose_the_reply(&store, &["PING"]).await.unwrap(), Written::Found("first".into()));
    // The second copy is turned down, which says nothing of the first.
    let refuse_writes = ["ACL", "SETUSER", "default", "resetkeys"];
    let error = lose_the_reply(&store, &refuse_writes).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Uncertain, "{error}");
    assert!(error.to_string().contains("permission"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_mistake_is_named_at_connect() {
    let (alone, empty, node) = (Redis::start().await, Cluster::node().await, Cluster::node().await);
    Cluster::assign_all(&node).await;
    let dead = format!("redis://127.0.0.1:{}", free_port());
    let mut mistakes = vec![
        (vec![], "no node"),
        (vec![dead.clone()], "cannot connect"),
        (vec![alone.url()], "cluster support disabled"),
        (vec![empty.url()], "a primary for every slot"),
        (vec![node.url(), with_login(&node.url(), "a:s3cret")], "the same scheme, credentials"),
        (vec![with_login(&node.url(), "a:s3cret")], "rejected the user"),
    ];
    for (user, needed) in CLUSTER.split(' ').enumerate() {
        let rest = CLUSTER.split(' ').filter(|&rule| rule != needed).collect::<Vec<_>>().join(" ");
        allow(&node, &format!("u{user}"), "s3cret", &format!("{RECORDS} {rest}")).await;
        mistakes.push((vec![with_login(&node.url(), &format!("u{user}:s3cret"))], "permission"));
    }
    for (seeds, cause) in mistakes {
        let error = patient(0).connect_cluster(seeds).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{cause}: {error}");
        assert!(!format!("{error:?}").contains("s3cret"), "{error:?}");
    }
    let store = patient(0).connect_cluster([dead, empty.url(), node.url()]).await.unwrap();
    serves_from(&store, &node).await;
}

#[cfg(feature = "redis-tls")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_nodes_that_a_seed_names_are_reached_by_tls_too() {
    let authority = testbed::Authority::generate();
    let args = ["--cluster-enabled", "yes", "--tls-cluster", "yes"];
    let node = testbed::TlsRedis::start(&authority, "127.0.0.1", &args).await;
    Cluster::assign_all(&node.redis).await;
    let (chain, key) = authority.issue("client");
    let builder = patient(0).tls_ca(authority.pem()).tls_identity(chain, key);
    serves_from(&builder.connect_cluster([&node.url]).await.unwrap(), &node.redis).await;
}
