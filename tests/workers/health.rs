//! The readiness check.

use std::io;

use sqlx::Executor;
use testbed::{Redis, eventually};
use tokio::time::{sleep, timeout};
use tower_once::store::{MemoryStore, MySqlStore, PostgresStore, RedisStore, StoreErrorKind};
use tower_once::{Jobs, LockLayer, OnceLayer, Scope};

use crate::support::{self, AMPLE, AnyStore, SECOND, builder, doubts, on_servers};

on_servers!(a_sound_store_is_ready);

async fn can_run(jobs: &Jobs, key: usize) -> bool {
    jobs.try_run("payouts", &key.to_string(), async |_| io::Result::Ok(())).await.is_ok()
}

async fn a_sound_store_is_ready(store: AnyStore) {
    let once = OnceLayer::builder(store.clone(), Scope::shared()).store_timeout(AMPLE);
    let lock = LockLayer::builder(store.clone(), Scope::shared()).store_timeout(AMPLE);
    let (once, lock) = (once.build().unwrap(), lock.build().unwrap());
    let jobs = builder(store).build().unwrap();
    tokio::try_join!(once.check(), once.check(), lock.check(), jobs.check()).unwrap();
    assert!(doubts(&jobs).await.is_empty());
}

#[tokio::test]
async fn it_leaves_nothing_and_fails_no_later_than_a_claim() {
    // Some of these leave room for a small record at the end, but not for a claim.
    for max_bytes in (8192..8704).step_by(16) {
        let store = MemoryStore::with_max_bytes(max_bytes);
        let jobs = builder(store.clone()).build().unwrap();
        jobs.check().await.unwrap();
        assert_eq!(store.used_bytes(), 0);
        let mut key = 0;
        while jobs.check().await.is_ok() {
            key += 1;
            assert!(can_run(&jobs, key).await);
        }
        assert!(key > 5);
        assert_eq!(jobs.check().await.unwrap_err().kind(), StoreErrorKind::Full);
    }
}

#[tokio::test(start_paused = true)]
async fn it_fails_at_max_detached() {
    let jobs = builder(MemoryStore::new()).max_detached(1).build().unwrap();
    let slow = async |_| {
        sleep(10 * SECOND).await;
        io::Result::Ok(())
    };
    timeout(SECOND, jobs.try_run("payouts", "m1", slow)).await.unwrap_err();
    assert!(jobs.check().await.unwrap_err().to_string().contains("max_detached"));
    jobs.drain().await;
    jobs.check().await.unwrap();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_is_not_ready_when_full_or_a_replica() {
    let (server, primary) = tokio::join!(Redis::start(), Redis::start());
    let jobs = builder(support::redis(&server).await).build().unwrap();
    jobs.check().await.unwrap();
    assert_eq!(server.records().await, 0);

    server.run(&["CONFIG", "SET", "maxmemory", "1"]).await;
    assert_eq!(jobs.check().await.unwrap_err().kind(), StoreErrorKind::Full);
    server.run(&["CONFIG", "SET", "maxmemory", "0"]).await;
    eventually("there is room", || async { jobs.check().await.ok() }).await;

    server.run(&["REPLICAOF", "127.0.0.1", &primary.port().to_string()]).await;
    let impatient = Jobs::builder(RedisStore::connect_lazy(server.url()).unwrap()).build().unwrap();
    impatient.check().await.unwrap_err();
    jobs.check().await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_quorum_is_ready_with_a_majority() {
    let mut servers = [Redis::start().await, Redis::start().await, Redis::start().await];
    let urls = servers.iter().map(Redis::url);
    let quorum = RedisStore::builder().response_timeout(AMPLE).connect_quorum(urls).await.unwrap();
    let lock = LockLayer::builder(quorum, Scope::shared()).build().unwrap();
    servers[0].kill();
    eventually("two servers answer", || async { lock.check().await.ok() }).await;
    servers[1].kill();
    lock.check().await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs postgres and mariadbd"]
async fn a_read_only_database_is_not_ready() {
    let (postgres, mariadb) = tokio::join!(support::postgres_url(), support::mariadb_url());
    drop(tokio::join!(support::postgres(&postgres), support::mariadb(&mariadb)));
    let postgres = sqlx::postgres::PgPoolOptions::new()
        .after_connect(|connection, _| {
            Box::pin(async {
                connection.execute("SET default_transaction_read_only = on").await.map(drop)
            })
        })
        .connect_lazy(&postgres);
    let mariadb = sqlx::mysql::MySqlPoolOptions::new()
        .after_connect(|connection, _| {
            Box::pin(async {
                connection.execute("SET SESSION TRANSACTION READ ONLY").await.map(drop)
            })
        })
        .connect_lazy(&mariadb);
    let stores = [
        builder(PostgresStore::new(postgres.unwrap())),
        builder(MySqlStore::new(mariadb.unwrap())),
    ];
    for jobs in stores.map(|jobs| jobs.build().unwrap()) {
        assert!(doubts(&jobs).await.is_empty());
        assert_eq!(jobs.check().await.unwrap_err().kind(), StoreErrorKind::Refused);
    }
}
