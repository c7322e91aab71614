//! The crashes on SQLite.

#[path = "transactions.rs"]
mod transactions;

use std::time::Duration;

use futures_util::FutureExt;
use sqlx::pool::PoolOptions;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteSynchronous};
use sqlx::{Executor, SqliteConnection, SqlitePool};
use tempfile::TempDir;
use testbed::eventually;
use tokio::time::sleep;

use self::transactions::Bench;
use crate::submit::PATIENCE;

type Db = sqlx::Sqlite;
type OtherDb = sqlx::MySql;
type SqlStore = tower_once::store::SqliteStore;

/// The store's hook vetoes a handler's own commit.
async fn allow_commits(connection: &mut SqliteConnection) {
    connection.lock_handle().await.unwrap().remove_commit_hook();
}

fn pool(directory: &TempDir, journal: SqliteJournalMode) -> SqlitePool {
    let options = SqliteConnectOptions::new()
        .filename(directory.path().join("test.db"))
        .create_if_missing(true)
        .journal_mode(journal)
        .synchronous(SqliteSynchronous::Off)
        .busy_timeout(PATIENCE);
    PoolOptions::new().acquire_timeout(PATIENCE).connect_lazy_with(options)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_crash_ends_well() {
    let directory = tempfile::tempdir().unwrap();
    Bench::new(pool(&directory, SqliteJournalMode::Wal)).await.run().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_lands_after_its_timeout_is_not_repeated() {
    tokio::join!(commit_late(false), commit_late(true));
}

/// Without a write-ahead log a commit waits for readers, so one can hold it past `store_timeout`.
#[expect(clippy::async_yields_async, reason = "the reader lets go after the step has returned")]
async fn commit_late(dies: bool) {
    const TIMEOUT: Duration = Duration::from_secs(1);
    // A slow machine can spend the timeout before the commit is sent. That must end well too.
    eventually("a commit lands unheard", || async {
        let directory = tempfile::tempdir().unwrap();
        let pool = || pool(&directory, SqliteJournalMode::Delete);
        let (bench, readers) = (Bench::new(pool()).await, pool());
        let snare = move || {
            let readers = readers.clone();
            let hold = async move {
                let mut reader = readers.begin().await.unwrap();
                reader.fetch_all("SELECT * FROM effects").await.unwrap();
                sleep(2 * TIMEOUT).then(|()| reader.rollback()).map(Result::unwrap).boxed()
            };
            hold.boxed()
        };
        let unheard = bench.lose_a_commits_reply((pool(), TIMEOUT), "b", dies, snare).await;
        let was_heard = unheard.first.is_some_and(|reply| reply.status == 200);
        (unheard.runs == 1 && !was_heard).then_some(())
    })
    .await;
}
