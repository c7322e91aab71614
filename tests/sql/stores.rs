//! The stores, called directly.

use std::error::Error;
use std::time::Duration;

use bytes::Bytes;
use sqlx::pool::PoolOptions;
use testbed::{eventually, free_port};
use tokio::task::JoinSet;
use tower_once::RecordId;
use tower_once::store::{Store, StoreErrorKind, Write, Written, conformance};

use super::SqlStore;
use super::database::Database;

scenarios!(
    passes_the_conformance_suite,
    passes_the_conformance_suite_on_one_connection,
    many_instances_can_migrate_at_once,
    a_second_migration_keeps_the_records,
    the_published_schema_needs_no_migration,
    tables_keep_their_records_apart,
    a_bad_table_name_is_an_error,
    a_missing_table_is_reported_with_its_fix,
    an_unreachable_database_refuses_and_shows_no_secret,
    expired_rows_are_purged_unasked,
    inserts_that_race_with_deletes_never_fail,
);

pub const HOUR: Duration = Duration::from_secs(3600);

pub fn id(number: u16) -> RecordId {
    let mut bytes = [0; 32];
    bytes[..2].copy_from_slice(&number.to_be_bytes());
    RecordId::from_bytes(bytes)
}

pub fn claim(number: u16, ttl: Duration) -> Write {
    Write::claim(id(number), Bytes::from_static(b"secret-value"), ttl)
}

async fn passes_the_conformance_suite() {
    let database = Database::empty().await;
    conformance::run(database.store(10).await).await;
}

async fn passes_the_conformance_suite_on_one_connection() {
    let database = Database::empty().await;
    conformance::run(database.store(1).await).await;
}

async fn many_instances_can_migrate_at_once() {
    let database = Database::empty().await;
    let pools = Vec::from_iter((0..8).map(|_| database.pool(1)));
    for round in 0..5 {
        let instances = pools.iter().zip(0..).map(|(pool, number)| {
            let store = SqlStore::new(pool.clone()).with_table(&format!("round_{round}")).unwrap();
            async move {
                store.migrate().await.unwrap();
                store.insert(claim(number, HOUR)).await.unwrap();
            }
        });
        JoinSet::from_iter(instances).join_all().await;
        assert_eq!(database.count(&format!("round_{round}")).await, 8);
    }
}

async fn a_second_migration_keeps_the_records() {
    let database = Database::empty().await;
    database.store(1).await.insert(claim(0, HOUR)).await.unwrap();
    assert!(database.store(1).await.read(id(0)).await.unwrap().is_some());
}

async fn the_published_schema_needs_no_migration() {
    let database = Database::empty().await;
    let store = SqlStore::new(database.pool(1)).with_table("submits").unwrap();
    database.run(&store.schema()).await;
    assert_eq!(store.insert(claim(0, HOUR)).await.unwrap(), Written::Applied);
    assert_eq!(database.count("submits").await, 1);
}

async fn tables_keep_their_records_apart() {
    let database = Database::empty().await;
    for name in ["order", "_1", &"x".repeat(48)] {
        let store = SqlStore::new(database.pool(1)).with_table(name).unwrap();
        store.migrate().await.unwrap();
        assert_eq!(store.insert(claim(0, HOUR)).await.unwrap(), Written::Applied, "{name}");
    }
}

async fn a_bad_table_name_is_an_error() {
    let store = SqlStore::new(Database::empty().await.pool(1));
    let long = "x".repeat(49);
    for name in ["", "1st", "Once", "a b", "a.b", "a\"b", "a`b", "a;--", "é", "sqlite_x", &long] {
        let error = store.clone().with_table(name).unwrap_err().to_string();
        assert!(error.starts_with(&format!("bad table name {name:?}")), "{error}");
    }
}

async fn a_missing_table_is_reported_with_its_fix() {
    let database = Database::empty().await;
    let store = SqlStore::new(database.pool(1)).with_table("absent").unwrap();
    let errors = [
        store.insert(claim(0, HOUR)).await.unwrap_err(),
        store.read(id(0)).await.unwrap_err(),
        store.swap("secret-old".into(), claim(0, HOUR)).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), StoreErrorKind::Refused);
        assert!(error.to_string().contains("no table `absent`: call the store's `migrate()`"));
        assert!(error.source().unwrap().is::<sqlx::Error>());
        assert!(!format!("{error:?}").contains("secret"), "{error:?}");
    }
}

async fn an_unreachable_database_refuses_and_shows_no_secret() {
    let url = match Database::empty().await.url.split_once(':').unwrap().0 {
        "sqlite" => "sqlite:///no/such/directory/test.db".to_owned(),
        scheme => format!("{scheme}://user:secret-password@127.0.0.1:{}/test", free_port()),
    };
    let options = PoolOptions::new().acquire_timeout(Duration::from_millis(200));
    let store = SqlStore::new(options.connect_lazy(&url).unwrap());
    let error = store.insert(claim(0, HOUR)).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused);
    assert!(!format!("{error} {error:?} {store:?}").contains("secret"), "{error:?}");
}

async fn expired_rows_are_purged_unasked() {
    let database = Database::empty().await;
    let store = database.store(2).await;
    // Several batches' worth, left by an earlier process.
    let rows = Vec::from_iter((0..1700).map(|number| format!("('{number:032}', '', {number})")));
    database.run(&format!("INSERT INTO tower_once VALUES {}", rows.join(","))).await;
    store.insert(claim(0, HOUR)).await.unwrap();
    store.insert(claim(1, Duration::from_millis(1))).await.unwrap();

    eventually("one row is left", async || (database.count("tower_once").await == 1).then_some(()))
        .await;
    assert!(store.read(id(0)).await.unwrap().is_some());
}

/// The pattern of the per-user lock, which deadlocks on InnoDB when rows are really deleted.
async fn inserts_that_race_with_deletes_never_fail() {
    let database = Database::empty().await;
    let store = database.store(6).await;
    let clients = (0..6).map(|client: u8| {
        let (store, mine) = (store.clone(), Bytes::from(vec![client]));
        async move {
            let mut held = 0;
            while held < 20 {
                let written = store.insert(Write::claim(id(0), mine.clone(), HOUR)).await.unwrap();
                if written == Written::Applied {
                    let release = Write::new(id(0), Bytes::new(), Duration::ZERO);
                    assert_eq!(store.swap(mine.clone(), release).await.unwrap(), Written::Applied);
                    held += 1;
                }
            }
        }
    });
    JoinSet::from_iter(clients).join_all().await;
    assert_eq!(store.read(id(0)).await.unwrap(), None);
}
