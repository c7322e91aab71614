//! The server stores, while another session holds a row.

use std::time::Duration;

use sqlx::{Executor, Transaction};
use testbed::eventually;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower_once::RecordId;
use tower_once::store::{Store, StoreErrorKind, Write, Written, conformance};

use super::Db;
use super::database::Database;
use super::scans::scan_all;
use super::stores::{HOUR, claim, id};

scenarios!(
    calls_on_a_locked_row_leave_the_pool_free,
    no_call_on_another_row_waits_for_a_locked_one,
    a_swap_gives_up_on_a_row_that_stays_locked,
    a_dropped_call_that_is_blocked_frees_its_connection,
    one_of_the_inserts_behind_a_rollback_wins,
    the_purge_passes_over_a_locked_row,
    a_migration_does_not_wait_for_open_transactions,
);

/// The id that the SQL here spells as text.
const HELD: RecordId = RecordId::from_bytes([b'h'; 32]);
const INSERT: &str =
    "INSERT INTO tower_once VALUES ('hhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhh', 'old', 99999999999999)";
const UPDATE: &str =
    "UPDATE tower_once SET value = 'uncommitted' WHERE id = 'hhhhhhhhhhhhhhhhhhhhhhhhhhhhhhhh'";

async fn hold(database: &Database, statement: &'static str) -> Transaction<'static, Db> {
    let mut transaction = database.observer.begin().await.unwrap();
    assert_eq!(transaction.execute(statement).await.unwrap().rows_affected(), 1);
    transaction
}

fn write(value: &'static str) -> Write {
    Write::claim(HELD, value.into(), HOUR)
}

async fn calls_on_a_locked_row_leave_the_pool_free() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    database.run(INSERT).await;
    let holder = hold(&database, UPDATE).await;

    let swapper = store.clone();
    let swap = tokio::spawn(async move { swapper.swap("old".into(), write("new")).await });
    sleep(Duration::from_millis(100)).await;
    assert_eq!(store.insert(write("new")).await.unwrap(), Written::Found("old".into()));
    assert_eq!(store.swap("x".into(), write("new")).await.unwrap(), Written::Found("old".into()));
    assert_eq!(store.read(HELD).await.unwrap().unwrap().value, "old");
    assert_eq!(scan_all(&store).await.0, [(HELD, "old".into())]);
    assert!(!swap.is_finished());

    holder.rollback().await.unwrap();
    assert_eq!(swap.await.unwrap().unwrap(), Written::Applied);
}

/// A statement that scanned the table, and did not go by the key, would stop at the locked row.
async fn no_call_on_another_row_waits_for_a_locked_one() {
    let database = Database::empty().await;
    let store = database.store(10).await;
    database.run(INSERT).await;
    let _holder = hold(&database, UPDATE).await;
    conformance::run(store).await;
}

async fn a_swap_gives_up_on_a_row_that_stays_locked() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    database.run(INSERT).await;
    let holder = hold(&database, UPDATE).await;

    let error = store.swap("old".into(), write("new")).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused);
    holder.rollback().await.unwrap();
    assert_eq!(store.read(HELD).await.unwrap().unwrap().value, "old");
}

async fn a_dropped_call_that_is_blocked_frees_its_connection() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    let _holder = hold(&database, INSERT).await;

    let blocked = timeout(Duration::from_millis(500), store.insert(write("new"))).await;
    assert!(blocked.is_err(), "an uncommitted insert did not block this one");
    assert_eq!(store.insert(claim(0, HOUR)).await.unwrap(), Written::Applied);
}

/// On InnoDB one of the waiters is always the victim of a deadlock.
async fn one_of_the_inserts_behind_a_rollback_wins() {
    let database = Database::empty().await;
    let store = database.store(3).await;
    let holder = hold(&database, INSERT).await;
    let waiters = JoinSet::from_iter(["a", "b", "c"].map(|value| {
        let store = store.clone();
        async move { store.insert(write(value)).await.unwrap() }
    }));
    sleep(Duration::from_millis(500)).await;
    holder.rollback().await.unwrap();

    let results = waiters.join_all().await;
    assert_eq!(results.iter().filter(|written| **written == Written::Applied).count(), 1);
}

async fn the_purge_passes_over_a_locked_row() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    database.run(&INSERT.replace("99999999999999", "1")).await;
    let _holder = hold(&database, UPDATE).await;
    for number in 0..3 {
        store.insert(claim(number, Duration::from_millis(1))).await.unwrap();
    }

    eventually("one row is left", async || (database.count("tower_once").await == 1).then_some(()))
        .await;
    assert_eq!(store.read(id(0)).await.unwrap(), None);
}

async fn a_migration_does_not_wait_for_open_transactions() {
    let database = Database::empty().await;
    let store = database.store(1).await;
    let _holder = hold(&database, INSERT).await;
    timeout(Duration::from_secs(20), store.migrate()).await.expect("it waits").unwrap();
}
