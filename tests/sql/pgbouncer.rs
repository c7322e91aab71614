//! The PostgreSQL store behind PgBouncer in transaction mode.

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, Executor};
use testbed::PgBouncer;
use tokio::task::JoinSet;
use tower_once::store::{Store, conformance};

use super::SqlStore;
use super::database::Database;
use super::ledger::{Ledger, once, routes};
use super::stores::id;
use crate::client::{retry, submit};

scenarios!(
    the_store_passes_the_conformance_suite,
    racing_instances_book_each_request_once,
    a_write_after_an_early_end_is_in_doubt,
    a_direct_connection_keeps_its_statements,
);

async fn the_store_passes_the_conformance_suite() {
    let pooler = PgBouncer::before(&Database::empty().await.url).await;
    let database = Database::at(pooler.url());
    conformance::run(database.store(10).await).await;
    // As its users set sqlx up, for the sake of their own queries.
    let uncached = Database::at(format!("{}?statement-cache-capacity=0", pooler.url()));
    conformance::run(uncached.store(10).await).await;
}

async fn racing_instances_book_each_request_once() {
    let ledger = Ledger::new(1).await;
    let pooler = PgBouncer::before(&ledger.database.url).await;
    let mut requests = JoinSet::new();
    for _ in 0..3 {
        let app = routes(|run| async move {
            let insert = sqlx::query("INSERT INTO bookings VALUES ($1)").persistent(false);
            run.tx.lock().await.unwrap().execute(insert.bind(&run.key)).await.unwrap();
            run.booked()
        });
        let app = app.layer(once(&Database::at(pooler.url()).store(4).await).build().unwrap());
        for key in (0..40).map(|key| key.to_string()) {
            let app = app.clone();
            requests.spawn(async move {
                let first = submit(&app, &key).await;
                assert!(matches!(first.code().as_deref(), None | Some("in-flight")), "{first:?}");
                retry(&app, &key).await.assert_booked(&key);
            });
        }
    }
    requests.join_all().await;
    assert_eq!(ledger.bookings().await, 40);
}

async fn a_write_after_an_early_end_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    let pooler = PgBouncer::before(&ledger.database.url).await;
    let store = Database::at(pooler.url()).store(4).await;
    for (booked, end) in (1..).zip(["ROLLBACK", "COMMIT"]) {
        let app = routes(move |run| async move {
            run.tx.lock().await.unwrap().execute(end).await.unwrap();
            run.book().await
        });
        let app = app.layer(once(&store).build().unwrap());
        submit(&app, end).await.assert_refused("in-doubt");
        retry(&app, end).await.assert_refused("in-doubt");
        assert_eq!(ledger.bookings().await, booked);
    }
}

async fn a_direct_connection_keeps_its_statements() {
    let options: PgConnectOptions = Database::empty().await.url.parse().unwrap();
    for options in [options.clone(), options.extra_float_digits(None)] {
        let pool = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
        let store = SqlStore::new(pool.clone());
        store.migrate().await.unwrap();
        pool.acquire().await.unwrap().clear_cached_statements().await.unwrap();
        store.read(id(0)).await.unwrap();
        assert_eq!(pool.acquire().await.unwrap().cached_statements_size(), 1);
    }
}
