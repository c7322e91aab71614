//! The SQL stores, where a record is also sealed inside the handler's transaction.

use axum::Router;
use http::{HeaderMap, StatusCode};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{Database, Executor, Pool};
use tower_once::store::{MySqlStore, PostgresStore, SqliteStore};
use tower_once::{Attempt, OnDoubt, OnceBuilder, OnceLayer, StepError, Steps, Tx};

use crate::kit::{Handler, SECOND, Stores, keyed, users};
use crate::raw::{self, CARD, holds};
use crate::sealing::keyring;

const BOOK: &str = "INSERT INTO bookings VALUES (1)";

/// Makes a transactional builder.
type Make<'a, S> = &'a dyn Fn() -> OnceBuilder<S>;

macro_rules! on {
    ($store:ident, $pool:expr) => {{
        let pool = $pool;
        let store = $store::new(pool.clone());
        store.migrate().await.unwrap();
        pool.execute("CREATE TABLE bookings (seats INT)").await.unwrap();
        let stores = Stores::new(store.clone(), store.clone());
        crate::on_every_store(stores.clone()).await;
        let builder = || OnceLayer::builder(store.clone(), users()).store_timeout(20 * SECOND);
        transactions_are_sealed(&stores, &pool, &|| builder().transactional()).await;
        steps_are_sealed(&stores, &pool).await;
    }};
}

#[tokio::test]
#[ignore = "needs mariadbd"]
async fn mariadb() {
    let server = testbed::MariaDb::start().await;
    on!(MySqlStore, Pool::<sqlx::MySql>::connect_lazy(&server.url()).unwrap());
}

#[tokio::test]
#[ignore = "needs postgres"]
async fn postgres() {
    let server = testbed::Postgres::start().await;
    on!(PostgresStore, Pool::<sqlx::Postgres>::connect_lazy(&server.url()).unwrap());
}

#[tokio::test]
async fn sqlite() {
    let directory = tempfile::tempdir().unwrap();
    let options = SqliteConnectOptions::new()
        .filename(directory.path().join("test.db"))
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal);
    on!(SqliteStore, Pool::<sqlx::Sqlite>::connect_lazy_with(options));
}

/// Counts the bookings since the last call.
async fn take_bookings<DB: Database>(pool: &Pool<DB>) -> usize
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let rows = pool.fetch_all("SELECT seats FROM bookings").await.unwrap();
    pool.execute("DELETE FROM bookings").await.unwrap();
    rows.len()
}

async fn transactions_are_sealed<DB: Database, S>(
    stores: &Stores,
    pool: &Pool<DB>,
    builder: Make<'_, S>,
) where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let handler = Handler::default();
    let counter = handler.clone();
    let book = move |attempt: Attempt, tx: Tx<DB>, headers: HeaderMap| async move {
        let downstream_id = attempt.downstream_id();
        counter.count(Some(attempt));
        counter.held().await;
        let mut connection = tx.lock().await.unwrap();
        connection.execute(BOOK).await.unwrap();
        let order = headers.get("x-do").map_or("200", |order| order.to_str().unwrap());
        if order == "commit" {
            connection.execute("COMMIT").await.unwrap();
        }
        (order.parse().unwrap_or(StatusCode::OK), format!("{CARD} {downstream_id}"))
    };
    let behind = |builder: OnceBuilder<S>| {
        Router::new().fallback(book.clone()).layer(builder.build().unwrap())
    };
    let (app, stranger) =
        (behind(builder().encrypt(keyring())), behind(builder().on_doubt(OnDoubt::Rerun)));

    let failing = keyed().doing("500").spawn(&app);
    handler.has_started(1).await;
    let id = handler.attempt(1).record_id();
    let claim = raw::value(stores, id).await;
    handler.release();
    assert_eq!(failing.await.unwrap().status, 500);
    let fixed = raw::value(stores, id).await;
    // It was rolled back, with its payload fixed. Then its claim is put back, as after a crash.
    for left in [&fixed, &claim] {
        raw::put(stores, id, left.clone()).await;
        assert_eq!(keyed().json("{}").send(&app).await, "422 key-reused");
        assert_eq!(keyed().json("{}").send(&stranger).await, "500 in-doubt");
    }
    let body = format!("{CARD} {}", handler.attempt(1).downstream_id());
    assert_eq!(keyed().send(&app).await.summary(), format!("200 {body}"));
    assert_eq!(keyed().send(&app).await.summary(), format!("200 {body} again"));
    assert_eq!((handler.runs(), take_bookings(pool).await), (2, 1));
    let mut values = vec![claim, fixed, raw::value(stores, id).await];

    // SQLite vetoes a handler's own commit.
    if DB::NAME != "SQLite" {
        let escaped = keyed().key("escaped").doing("commit").send(&app).await;
        values.push(raw::value(stores, escaped.record_id()).await);
        assert_eq!(keyed().key("escaped").send(&app).await, "500 in-doubt");
        assert_eq!(take_bookings(pool).await, 1);
    }

    assert_eq!(keyed().key("plain").send(&stranger).await.status, 200);
    assert_eq!(take_bookings(pool).await, 1);
    let plain = raw::value(stores, handler.attempt(handler.runs()).record_id()).await;
    for secret in [CARD.into(), "/orders".into(), raw::digest(&plain)] {
        assert!(!values.iter().any(|value| holds(value, &secret)), "{secret:?} is in the clear");
    }
}

/// The second step begins on a record that holds nearly all that `max_step_values` allows.
async fn steps_are_sealed<DB: Database>(stores: &Stores, pool: &Pool<DB>)
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let handler = Handler::default();
    let counter = handler.clone();
    let book_twice = move |attempt: Attempt, steps: Steps| async move {
        let run = counter.count(Some(attempt));
        for (name, cards) in [("outward", 3500), ("return", 1)] {
            let book = move |tx: Tx<DB>| async move {
                tx.lock().await.unwrap().execute(BOOK).await?;
                Ok::<_, sqlx::Error>(CARD.repeat(cards))
            };
            steps.step(name).transaction(book).await?;
        }
        Ok::<_, StepError>(if run == 1 { StatusCode::BAD_GATEWAY } else { StatusCode::OK })
    };
    let once = stores.within("steps").once(0).encrypt(keyring()).resumable().build().unwrap();
    let app = Router::new().fallback(book_twice).layer(once);

    let value = raw::value(stores, keyed().send(&app).await.record_id()).await;
    assert!(value.len() > 56_000 && !holds(&value, CARD) && !holds(&value, "outward"));
    assert_eq!(keyed().send(&app).await.status, 200);
    assert_eq!((handler.runs(), take_bookings(pool).await), (2, 2));
}
