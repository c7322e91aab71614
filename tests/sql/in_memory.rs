//! A SQLite database in memory, which is lost if its last connection is closed.

use futures_util::FutureExt;
use http::StatusCode;
use sqlx::Executor;
use sqlx::sqlite::SqlitePoolOptions;

use super::SqlStore;
use super::ledger::{once, routes};
use crate::client::submit;

scenarios!(the_database_outlives_cancelled_and_failed_transactions);

async fn the_database_outlives_cancelled_and_failed_transactions() {
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
    let pool = pool.connect("sqlite::memory:").await.unwrap();
    pool.execute("CREATE TABLE bookings (request TEXT)").await.unwrap();
    let store = SqlStore::new(pool.clone());
    store.migrate().await.unwrap();
    let app = routes(|run| async move {
        // Lets the claim's connection get back to the pool, so that `begin` gets as far as SQLite.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        match run.number {
            0..5 => drop(run.tx.lock().now_or_never()),
            5 => drop(run.book().await),
            _ => return Ok(run.book().await),
        }
        Err(StatusCode::INTERNAL_SERVER_ERROR)
    });
    let app = app.layer(once(&store).build().unwrap());
    for _ in 0..6 {
        assert_eq!(submit(&app, "a").await.status, 500);
    }
    submit(&app, "a").await.assert_booked("a");
    assert_eq!(pool.fetch_all("SELECT * FROM bookings").await.unwrap().len(), 1);
}
