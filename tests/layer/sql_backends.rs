//! The scenarios of [`everywhere`] on the SQL stores, each instance with a pool of its own.

use sqlx::Pool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use tower_once::store::{MySqlStore, PostgresStore, SqliteStore};

use crate::everywhere;
use crate::kit::Stores;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mariadbd"]
async fn mariadb() {
    let server = testbed::MariaDb::start().await;
    let [one, other] =
        [(); 2].map(|()| MySqlStore::new(Pool::connect_lazy(&server.url()).unwrap()));
    one.migrate().await.unwrap();
    everywhere::run(Stores::new(one, other)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn postgres() {
    let server = testbed::Postgres::start().await;
    let [one, other] =
        [(); 2].map(|()| PostgresStore::new(Pool::connect_lazy(&server.url()).unwrap()));
    one.migrate().await.unwrap();
    everywhere::run(Stores::new(one, other)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite() {
    let directory = tempfile::tempdir().unwrap();
    let options = SqliteConnectOptions::new()
        .filename(directory.path().join("test.db"))
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal);
    let [one, other] = [(); 2].map(|()| SqliteStore::new(Pool::connect_lazy_with(options.clone())));
    one.migrate().await.unwrap();
    everywhere::run(Stores::new(one, other)).await;
}
