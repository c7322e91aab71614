//! A database of one scenario's own.

use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, Pool};

use super::{Db, SqlStore, fresh_database};

pub struct Database {
    pub url: String,
    /// The test's own connections, apart from those of the stores.
    pub observer: Pool<Db>,
    _files: Option<tempfile::TempDir>,
}

impl Database {
    pub async fn empty() -> Self {
        let (url, _files) = fresh_database().await;
        Self { _files, ..Self::at(url) }
    }

    pub fn at(url: String) -> Self {
        Self { observer: Pool::connect_lazy(&url).unwrap(), url, _files: None }
    }

    /// Adds a table with the rows 1 and 2 to contend for, and gives a pool to do so from.
    pub async fn with_counters(&self) -> Pool<Db> {
        self.run("CREATE TABLE counters (id INT PRIMARY KEY, total INT)").await;
        self.run("INSERT INTO counters VALUES (1, 0), (2, 0)").await;
        self.observer.clone()
    }

    pub fn pool(&self, connections: u32) -> Pool<Db> {
        PoolOptions::new().max_connections(connections).connect_lazy(&self.url).unwrap()
    }

    /// A store with a pool of its own, as another instance has.
    pub async fn store(&self, connections: u32) -> SqlStore {
        let store = SqlStore::new(self.pool(connections));
        store.migrate().await.unwrap();
        store
    }

    pub async fn run(&self, sql: &str) {
        self.observer.execute(AssertSqlSafe(sql)).await.unwrap();
    }

    /// Counts `rows`: a table, and perhaps a `WHERE` clause.
    pub async fn count(&self, rows: &str) -> i64 {
        let count = AssertSqlSafe(format!("SELECT COUNT(*) FROM {rows}"));
        sqlx::query_scalar(count).fetch_one(&self.observer).await.unwrap()
    }
}
