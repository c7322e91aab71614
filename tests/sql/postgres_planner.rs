//! How PostgreSQL runs the store's statements: their plans, and their predicate locks.

use std::time::Duration;

use axum::Router;
use sqlx::postgres::PgPoolOptions;
use sqlx::{Executor, PgPool};
use testbed::eventually;
use tokio::task::JoinSet;
use tower_once::store::{Store, Write};

use super::SqlStore;
use super::database::Database;
use super::ledger::{Gate, Ledger, just_book, once, routes};
use super::stores::{HOUR, claim, id};
use super::traffic::frozen;
use crate::client::submit;

scenarios!(
    distinct_keys_never_conflict_at_serializable,
    the_layer_takes_no_predicate_locks,
    every_statement_on_one_record_uses_the_primary_key,
);

fn serializable(database: &Database) -> PgPool {
    let options = PgPoolOptions::new().max_connections(9).after_connect(|connection, _| {
        let setting = "SET default_transaction_isolation = serializable";
        Box::pin(async move { connection.execute(setting).await.map(drop) })
    });
    options.connect_lazy(&database.url).unwrap()
}

async fn distinct_keys_never_conflict_at_serializable() {
    let ledger = Ledger::new(1).await;
    ledger.database.run("ANALYZE tower_once").await;
    let store = SqlStore::new(serializable(&ledger.database));
    let app = routes(just_book).layer(once(&store).build().unwrap());
    let client = async |app: Router, client: u8| {
        for key in (0..25).map(|number| format!("{client}-{number}")) {
            submit(&app, &key).await.assert_booked(&key);
        }
    };
    JoinSet::from_iter((0..8).map(|number| client(app.clone(), number))).join_all().await;
    assert_eq!(ledger.bookings().await, 200);
}

/// The open transaction makes the server keep the predicate locks of those that have ended.
async fn the_layer_takes_no_predicate_locks() {
    let (ledger, gate) = (Ledger::new(1).await, Gate::new());
    let layer = once(&SqlStore::new(serializable(&ledger.database))).build().unwrap();
    let open = tokio::spawn(submit(&gate.after_booking().layer(layer.clone()), "open"));
    gate.wait_for_arrival().await;
    let app = routes(just_book).layer(layer);
    for key in ["a", "a", "open"] {
        submit(&app, key).await;
    }
    let locks = "pg_locks WHERE mode = 'SIReadLock' \
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    assert_eq!(ledger.database.count(locks).await, 0);
    gate.open();
    open.await.unwrap().assert_booked("open");
}

async fn every_statement_on_one_record_uses_the_primary_key() {
    let database = Database::empty().await;
    let schema = SqlStore::new(database.pool(1)).schema();
    database.run(&format!("{schema} CREATE TABLE bookings (request TEXT)")).await;
    database.run("ANALYZE tower_once").await;
    let url = database.url.clone();
    // No purge runs while the clock stands still.
    frozen(async move || {
        let pool = PgPoolOptions::new().max_connections(1).connect_lazy(&url).unwrap();
        let store = SqlStore::new(pool.clone());
        let app = routes(just_book).layer(once(&store).build().unwrap());
        // The server plans a prepared statement anew five times, and then keeps a plan.
        for number in 0..10 {
            assert_eq!(submit(&app, &number.to_string()).await.status, 200);
            let first = claim(number, HOUR);
            store.insert(first.clone()).await.unwrap();
            store.read(id(number)).await.unwrap();
            store
                .swap(first.value.clone(), Write::new(id(number), "".into(), Duration::ZERO))
                .await
                .unwrap();
            store.insert(first).await.unwrap();
        }
        pool.close().await;
    })
    .await;

    // A session reports its counts as it ends. Building the two indexes took a scan each.
    let counts = "SELECT seq_scan FROM pg_stat_user_tables \
        WHERE relname = 'tower_once' AND n_tup_ins = 20";
    let reported =
        async || sqlx::query_scalar(counts).fetch_optional(&database.observer).await.unwrap();
    let scans: i64 = eventually("the counts are reported", reported).await;
    assert!(scans <= 2, "{scans} sequential scans");
}
