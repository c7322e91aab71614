//! Transactional jobs. The scenarios are compiled once for each database.

use tower_once::store::{MemoryStore, SqliteStore};
use tower_once::{Attempt, JobError, JobFailure, TxError};

use crate::support::builder;

macro_rules! database {
    ($module:ident, $database:ty, $store:ident, $url:ident, $needs:literal) => {
        #[path = "."]
        mod $module {
            use crate::support::{$module as store_at, $url as fresh_url};

            type Db = $database;
            type SqlStore = tower_once::store::$store;

            macro_rules! scenario {
                ($name:ident) => {
                    #[tokio::test(flavor = "multi_thread")]
                    #[ignore = $needs]
                    async fn $name() {
                        super::$name(Ledger::new().await).await;
                    }
                };
            }

            mod endings;
            mod ledger;
            mod locks;
        }
    };
}

database!(postgres, sqlx::Postgres, PostgresStore, postgres_url, "needs postgres");
database!(mariadb, sqlx::MySql, MySqlStore, mariadb_url, "needs mariadbd");

async fn sqlite() -> SqliteStore {
    let pool = sqlx::sqlite::SqlitePoolOptions::new().max_connections(1);
    let store = SqliteStore::new(pool.connect("sqlite::memory:").await.unwrap());
    store.migrate().await.unwrap();
    store
}

#[tokio::test]
async fn build_refuses_what_cannot_be_transactional() {
    let error = builder(MemoryStore::new()).transactional().build().unwrap_err();
    assert_eq!(error.setting(), "transactional");
    let error = builder(sqlite().await).transactional().resumable().build().unwrap_err();
    assert_eq!(error.setting(), "resumable");
}

#[tokio::test]
async fn a_job_is_told_why_it_has_no_transaction() {
    let job = async |attempt: Attempt| {
        attempt.tx::<sqlx::Postgres>().map(drop).map_err(JobFailure::NoEffect)
    };
    let plain = builder(sqlite().await).build().unwrap().run("a", "m1", job).await;
    assert!(matches!(plain, Err(JobError::Failed(TxError::NotTransactional))));
    let other = builder(sqlite().await).transactional().build().unwrap().run("a", "m1", job).await;
    assert!(matches!(other, Err(JobError::Failed(TxError::WrongDatabase { .. }))));
}

#[tokio::test]
async fn a_commit_that_is_turned_down_is_not_requeued() {
    let jobs = builder(sqlite().await).transactional().build().unwrap();
    let job = async |attempt: Attempt| {
        let tx = attempt.tx::<sqlx::Sqlite>()?;
        let sql = "CREATE TABLE parts \
            (id INT PRIMARY KEY, parent INT REFERENCES parts DEFERRABLE INITIALLY DEFERRED); \
            INSERT INTO parts VALUES (1, 2)";
        sqlx::raw_sql(sql).execute(&mut *tx.lock().await?).await?;
        anyhow::Ok(())
    };
    for _ in 0..2 {
        let error = jobs.try_run("parts", "m1", job).await.unwrap_err();
        assert!(
            matches!(error, JobError::CommitRefused(_)) && !error.should_requeue(),
            "{error:?}"
        );
    }
}
