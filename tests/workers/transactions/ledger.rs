//! A database with a table for the jobs to write to.

use std::error::Error;
use std::sync::Arc;

use sqlx::{Executor, Pool};
use tower_once::{AnyFailure, Attempt, BoxError, Completed, JobError, Jobs};

use super::{Db, fresh_url, store_at};
use crate::support::{AnyStore, builder};

pub type Ran = Result<Completed<()>, JobError<Arc<dyn Error + Send + Sync>>>;
pub type Job = Result<(), AnyFailure>;

pub struct Ledger {
    pub store: AnyStore,
    pub jobs: Jobs,
    pub observer: Pool<Db>,
}

impl Ledger {
    pub async fn new() -> Self {
        let url = fresh_url().await;
        let (store, observer) = (store_at(&url).await, Pool::<Db>::connect(&url).await.unwrap());
        observer.execute("CREATE TABLE bookings (cents INT)").await.unwrap();
        Self { jobs: builder(store.clone()).transactional().build().unwrap(), store, observer }
    }

    pub async fn rows(&self) -> i64 {
        sqlx::query_scalar("SELECT COUNT(*) FROM bookings").fetch_one(&self.observer).await.unwrap()
    }

    /// Delivers a message whose job books one row.
    pub async fn deliver(&self, key: &str) -> Ran {
        self.jobs.try_run("bookings", key, async |attempt| book(&attempt).await).await
    }
}

pub async fn execute(attempt: &Attempt, sql: &'static str) -> Result<(), BoxError> {
    attempt.tx::<Db>()?.lock().await?.execute(sql).await?;
    Ok(())
}

pub async fn book(attempt: &Attempt) -> Result<(), BoxError> {
    execute(attempt, "INSERT INTO bookings VALUES (10)").await
}
