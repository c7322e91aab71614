//! Hosted servers and proxies, by the replies that their makers document.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use testbed::{Redis, Sentinel};
use tower_once::store::{RedisStore, Scan, Store, StoreErrorKind, Write, Written, conformance};

use crate::groups::{new_claim, patient, remembers};
use crate::host::Treatment::{HangUp, Pass, Refuse};
use crate::host::{Host, Treatment};
use crate::kit::{Handler, keyed};
use crate::scan::{haystack, listed};
use crate::support::{connect, manager, once};

async fn refusals(url: String) -> [String; 2] {
    let own = RedisStore::from_connection(manager(&url).await).await;
    [patient(0).connect(url).await.unwrap_err().to_string(), own.unwrap_err().to_string()]
}

async fn without(commands: &[&str]) -> Redis {
    let config: String =
        commands.iter().map(|name| format!("rename-command {name} \"\"\n")).collect();
    Redis::start_from(&config, &[]).await
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_missing_command_is_named_at_connect_with_its_fix() {
    for (command, cause) in [
        ("EVAL", "accept EVAL; the store needs Lua scripts"),
        ("EVALSHA", "accept EVALSHA; the store needs Lua scripts"),
        ("PTTL", "accept PTTL"),
        ("SET", "accept SET"),
    ] {
        let redis = without(&[command]).await;
        for refusal in refusals(redis.url()).await {
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
    let redis = without(&["WAIT"]).await;
    connect(redis.url()).await;
    let error = patient(1).connect(redis.url()).await.unwrap_err();
    assert!(error.to_string().contains("accept WAIT; replica_acks needs it"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_sentinels_port_or_one_node_of_a_cluster_is_named_at_connect() {
    let primary = Redis::start().await;
    let sentinel = Sentinel::watcher(primary.port(), 2, "").await;
    for refusal in refusals(sentinel.url()).await {
        assert!(refusal.contains("is a Sentinel") && refusal.contains("connect_sentinel"));
    }
    let cluster = testbed::Cluster::start().await;
    for shard in 0..3 {
        for refusal in refusals(cluster.primary(shard).url()).await {
            assert!(
                refusal.contains("one node of a Redis Cluster; use connect_cluster"),
                "{refusal}"
            );
        }
    }
    // A cluster with one shard, as a serverless host shows itself, holds every key.
    let whole = testbed::Cluster::node().await;
    testbed::Cluster::assign_all(&whole).await;
    conformance::run(connect(whole.url()).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_before_redis_5_is_named_as_too_old() {
    let redis = without(&["HELLO", "GETEX"]).await;
    let host = Host::start(redis.port(), |words| match words[0].as_str() {
        "INFO" => Treatment::Answer("redis_version:4.0.14\r\nrole:master\r\n"),
        _ => Pass,
    })
    .await;
    for refusal in refusals(host.url()).await {
        assert!(refusal.contains("Redis 4 is too old; upgrade it to 5.0"), "{refusal}");
    }
}

/// Redis 6.0 has neither `GETEX` nor `SET NX GET`.
#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_with_the_commands_of_redis_6_0_even_when_full_or_demoted() {
    let (redis, successor) = (without(&["GETEX"]).await, Redis::start().await);
    let host = Host::start(redis.port(), |words| match words {
        [set, .., get, _, _] if set == "SET" && get == "GET" => Refuse("ERR syntax error"),
        _ => Pass,
    })
    .await;
    let store = connect(host.url()).await;
    conformance::run(store.clone()).await;

    let claim = new_claim();
    store.insert(claim.clone()).await.unwrap();
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(store.insert(new_claim()).await.unwrap_err().kind(), StoreErrorKind::Full);
    remembers(&store, &claim).await;
    let settle = Write::new(claim.id, "done".into(), claim.ttl);
    assert_eq!(store.swap(claim.value.clone(), settle).await.unwrap(), Written::Applied);

    redis.run(&["REPLICAOF", "127.0.0.1", &successor.port().to_string()]).await;
    store.read(claim.id).await.unwrap_err();
}

/// Tair's proxy reads a script for a literal command and key in each call, and keeps it to one slot.
fn as_tair(words: &[String]) -> Treatment {
    let [name, script, keys, ..] = words else { return Pass };
    if name.starts_with("EVAL") && keys != "1" {
        return Refuse(
            "ERR for redis cluster, eval/evalsha number of keys can't be negative or zero",
        );
    }
    let mut calls = script.split("call(").skip(1).filter(|_| name == "EVAL");
    let is_literal = |call: &str| {
        let (command, rest) = call.split_once(", ").unwrap_or_default();
        let command = command.strip_prefix('\'').and_then(|command| command.strip_suffix('\''));
        command.is_some_and(|command| command.chars().all(char::is_alphabetic))
            && rest.starts_with("KEYS[1]")
    };
    if calls.all(is_literal) { Pass } else { Refuse("ERR bad lua script for redis cluster") }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_and_lists_behind_tairs_proxy() {
    let redis = Redis::start().await;
    let host = Host::start(redis.port(), as_tair).await;
    let store = connect(host.url()).await;
    let wanted = haystack(&store).await;
    assert_eq!(listed(&store).await, wanted);
    drop(store);
    redis.run(&["FLUSHALL"]).await;
    let store = connect(host.url()).await;
    conformance::run(store).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn other_hosts_words_for_full_refuse_new_work_and_still_replay() {
    for words_for_full in ["ERR Out of memory", "ERR DB capacity quota exceeded"] {
        let (redis, is_full) = (Redis::start().await, Arc::new(AtomicBool::new(false)));
        let full = Arc::clone(&is_full);
        let host = Host::start(redis.port(), move |words| match words[0].as_str() {
            "SET" | "GETEX" | "EVAL" | "EVALSHA" if full.load(SeqCst) => Refuse(words_for_full),
            _ => Pass,
        })
        .await;
        let store = connect(host.url()).await;
        let app = Handler::default().behind(once(store.clone()));
        assert_eq!(keyed().send(&app).await, "201 run 1");
        is_full.store(true, SeqCst);
        assert_eq!(store.insert(new_claim()).await.unwrap_err().kind(), StoreErrorKind::Full);
        assert_eq!(keyed().send(&app).await, "201 run 1 again");
        connect(host.url()).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn works_behind_twemproxy_which_hangs_up_on_a_command_with_no_key() {
    let redis = Redis::start().await;
    let host = Host::start(redis.port(), |words| match words[0].as_str() {
        "HELLO" | "INFO" | "SCAN" | "WAIT" => HangUp,
        _ => Pass,
    })
    .await;
    let error = patient(0).connect(host.url()).await.unwrap_err();
    assert!(error.to_string().contains("skip_eviction_check"), "{error}");
    let store = patient(0).skip_eviction_check().connect(host.url()).await.unwrap();
    let app = Handler::default().behind(once(store.clone()));
    assert_eq!(keyed().send(&app).await, "201 run 1");
    assert_eq!(store.scan(Scan::default()).await.unwrap_err().kind(), StoreErrorKind::Unsupported);
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    let error = patient(1).connect(host.url()).await.unwrap_err();
    assert!(error.to_string().contains("replica_acks"), "{error}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn like_dragonfly_a_server_may_have_no_run_id_and_your_connection_gets_no_hello() {
    let (redis, has_hello) = (Redis::start().await, Arc::new(AtomicBool::new(false)));
    let seen = Arc::clone(&has_hello);
    let host = Host::start(redis.port(), move |words| {
        seen.fetch_or(words[0] == "HELLO", SeqCst);
        match words[0].as_str() {
            "INFO" => Treatment::Answer("maxmemory_policy:noeviction\r\n"),
            _ => Pass,
        }
    })
    .await;
    conformance::run(crate::support::own_connection(host.url()).await).await;
    assert!(!has_hello.load(SeqCst));

    // With no id to compare, a broken connection has to count as a loss.
    let proxy = testbed::Proxy::start(host.port()).await;
    let store = connect(proxy.url()).await;
    store.insert(new_claim()).await.unwrap();
    proxy.cut();
    crate::groups::is_refused_for("may have lost records", &store).await;
    crate::groups::serves_from(&store, &redis).await;
}

#[cfg(feature = "redis-cluster")]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_may_lack_asking() {
    let config = format!("{}rename-command ASKING \"\"\n", testbed::Cluster::CONFIG);
    let node = Redis::start_from(&config, &[]).await;
    testbed::Cluster::assign_all(&node).await;
    conformance::run(patient(0).connect_cluster([node.url()]).await.unwrap()).await;
}

#[cfg(all(feature = "redis-cluster", feature = "redis-tls"))]
#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_node_that_announces_an_address_may_have_the_seeds_name_and_no_other() {
    use testbed::{Authority, Cluster, TlsRedis};

    let authority = Authority::generate();
    let start = async |name: &str, more: &[&str]| {
        let args = "--cluster-enabled yes --tls-cluster yes --tls-auth-clients no \
                    --cluster-announce-ip 127.0.0.1";
        let args: Vec<_> = args.split_whitespace().chain(more.iter().copied()).collect();
        let node = TlsRedis::start(&authority, name, &args).await;
        Cluster::assign_all(&node.redis).await;
        node
    };
    let connect = |seed: &TlsRedis| {
        let url = seed.url.replace("127.0.0.1", "localhost");
        patient(0).tls_ca(authority.pem()).connect_cluster([url])
    };
    let node = start("localhost", &[]).await;
    crate::groups::serves_from(&connect(&node).await.unwrap(), &node.redis).await;

    let stranger = start("other.test", &[]).await;
    let port = stranger.url.rsplit_once(':').unwrap().1;
    let seed = start("localhost", &["--cluster-announce-tls-port", port]).await;
    let shown = crate::support::everything_about(&connect(&seed).await.unwrap_err());
    assert!(shown.contains("not valid for name"), "{shown}");
}
