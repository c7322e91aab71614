//! MySQL's settings, for the server or the pool, that change what a statement does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use http::StatusCode;
use sqlx::pool::PoolOptions;
use sqlx::{Executor, Pool};
use testbed::eventually;
use tower_once::store::{Store, conformance};

use super::database::Database;
use super::ledger::{Ledger, just_book, once, routes};
use super::stores::{HOUR, claim, id};
use super::{Db, Server, SqlStore};
use crate::client::{retry, submit};

scenarios!(
    ten_submits_run_ten_times_with_autocommit_off_for_the_server,
    autocommit_off_for_the_pool_changes_nothing_and_stays_off,
    safe_updates_change_nothing,
    a_write_that_cannot_be_rolled_back_is_in_doubt,
);

fn pool_with(database: &Database, connections: u32, setting: &'static str) -> Pool<Db> {
    let options = PoolOptions::<Db>::new().after_connect(move |connection, _| {
        Box::pin(async move { connection.execute(setting).await.map(drop) })
    });
    options.max_connections(connections).connect_lazy(&database.url).unwrap()
}

async fn ten_submits_run_ten_times_with_autocommit_off_for_the_server() {
    let (server, runs) = (Server::start().await, Arc::new(AtomicUsize::new(0)));
    let database = Database::at(server.url());
    for is_replay in [false, true] {
        database.run("SET GLOBAL autocommit = 0").await;
        let counter = Arc::clone(&runs);
        let app = Router::new().fallback(async move || counter.fetch_add(1, SeqCst).to_string());
        let app = app.layer(once(&database.store(2).await).non_transactional().build().unwrap());
        for key in (0..10).map(|key| key.to_string()) {
            let reply = submit(&app, &key).await;
            assert_eq!((reply.body, reply.is_replay), (key, is_replay));
        }
        if !is_replay {
            server.restart().await;
        }
    }
    assert_eq!(runs.load(SeqCst), 10);
}

async fn autocommit_off_for_the_pool_changes_nothing_and_stays_off() {
    let ledger = Ledger::new(1).await;
    conformance::run(SqlStore::new(pool_with(&ledger.database, 4, "SET autocommit = 0"))).await;

    let pool = pool_with(&ledger.database, 1, "SET autocommit = 0");
    let store = SqlStore::new(pool.clone()).with_table("own").unwrap();
    let assert_still_off = async || {
        let setting = sqlx::query_scalar("SELECT CAST(@@autocommit AS SIGNED)").fetch_one(&pool);
        assert_eq!(setting.await.ok(), Some(0_i64));
    };
    store.migrate().await.unwrap();
    assert_still_off().await;

    // The user's own read leaves a snapshot open, from before another instance's write.
    pool.execute("SELECT * FROM own").await.unwrap();
    ledger.store.clone().with_table("own").unwrap().insert(claim(0, HOUR)).await.unwrap();
    assert!(store.read(id(0)).await.unwrap().is_some());

    let failing = routes(|run| async move { (StatusCode::BAD_REQUEST, run.book().await) });
    for (app, status) in [(failing, 400), (routes(just_book), 200), (routes(just_book), 200)] {
        assert_eq!(submit(&app.layer(once(&store).build().unwrap()), "a").await.status, status);
        assert_still_off().await;
    }
    assert_eq!(ledger.bookings().await, 1);
}

async fn safe_updates_change_nothing() {
    let ledger = Ledger::new(1).await;
    let store = SqlStore::new(pool_with(&ledger.database, 4, "SET sql_safe_updates = 1"));
    store.migrate().await.unwrap();
    conformance::run(store.clone()).await;
    submit(&routes(just_book).layer(once(&store).build().unwrap()), "a").await.assert_booked("a");

    let store = store.with_table("purged").unwrap();
    store.migrate().await.unwrap();
    for number in 0..20 {
        store.insert(claim(number, Duration::from_millis(1))).await.unwrap();
    }
    let is_purged = async || (ledger.database.count("purged").await == 0).then_some(());
    eventually("the rows are purged", is_purged).await;
}

async fn a_write_that_cannot_be_rolled_back_is_in_doubt() {
    let ledger = Ledger::new(1).await;
    ledger.database.run("ALTER TABLE bookings ENGINE = MyISAM").await;
    let app = ledger.app(|run| async move { (StatusCode::BAD_REQUEST, run.book().await) });
    for _ in 0..3 {
        retry(&app, "a").await.assert_refused("in-doubt");
    }
    assert_eq!(ledger.bookings().await, 1);
}
