//! The scenarios on SQLite.

use sqlx::{Connection, Executor, SqliteConnection};

type Db = sqlx::Sqlite;
type SqlStore = tower_once::store::SqliteStore;

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!($($name),*);
        }
    };
}

#[path = "database.rs"]
mod database;
#[path = "stores.rs"]
mod stores;

/// The URL of an empty database, and whatever must be kept for it to last.
async fn fresh_database() -> (String, Option<tempfile::TempDir>) {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/test.db?mode=rwc", directory.path().display());
    let mut connection = SqliteConnection::connect(&url).await.unwrap();
    connection.execute("PRAGMA journal_mode = WAL").await.unwrap();
    connection.close().await.unwrap();
    (url, Some(directory))
}
