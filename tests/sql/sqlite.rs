//! The scenarios on SQLite.

use sqlx::{Connection, Executor, Pool, SqliteConnection};

type Db = sqlx::Sqlite;
type OtherDb = sqlx::MySql;
type SqlStore = tower_once::store::SqliteStore;

/// Ways to leave a pooled connection with something open.
const LEFT_OPEN: &[&str] = &["BEGIN", "BEGIN; INSERT INTO bookings VALUES ('abandoned')"];

fn bytes(bytes: &[u8]) -> String {
    format!("x'{}'", hex::encode(bytes))
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!($($name),*);
        }
    };
}

#[path = "commit_hook.rs"]
mod commit_hook;
#[path = "completions.rs"]
mod completions;
#[path = "crashes.rs"]
mod crashes;
#[path = "database.rs"]
mod database;
#[path = "deferred.rs"]
mod deferred;
#[path = "endings.rs"]
mod endings;
#[path = "executor.rs"]
mod executor;
#[path = "in_memory.rs"]
mod in_memory;
#[path = "ledger.rs"]
mod ledger;
#[path = "mistakes.rs"]
mod mistakes;
#[path = "pooled_connections.rs"]
mod pooled_connections;
#[path = "protocols.rs"]
mod protocols;
#[path = "scans.rs"]
mod scans;
#[path = "sharing.rs"]
mod sharing;
#[path = "step_commits.rs"]
mod step_commits;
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

/// Meets an error on which SQLite rolls the transaction back by itself.
async fn break_the_transaction(connection: &mut SqliteConnection, _other: &Pool<Db>) {
    connection.execute("INSERT OR ROLLBACK INTO counters VALUES (1, 0)").await.unwrap_err();
}
