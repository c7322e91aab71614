//! Deletes expired rows in the background.

use std::error::Error;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sqlx::SqlStr;
use tokio::time::{Instant, sleep, timeout};

use super::dialect::Dialect;
use super::driver::Arg;
use super::pool::SharedPool;
use super::table::TableName;
use crate::store::StoreError;
use crate::upkeep::Upkeep;

const BATCH: u32 = 500;
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);

/// The purge of one table. It runs until this is dropped or the pool is closed.
pub(super) struct Purge<D: Dialect> {
    pool: Arc<SharedPool<D>>,
    table: TableName,
    sql: SqlStr,
    task: Upkeep,
}

impl<D: Dialect> Purge<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: TableName, sql: SqlStr) -> Arc<Self> {
        Arc::new(Self { pool, table, sql, task: Upkeep::default() })
    }

    pub(super) fn ensure_running(self: &Arc<Self>) {
        self.task.ensure_running(|| run(Arc::downgrade(self)));
    }

    async fn delete_batch(&self) -> Result<u64, StoreError> {
        let mut connection = self.pool.writer().await?;
        let mut result = connection.run(&self.sql, &[Arg::Int(BATCH.into())]).await;
        if let Ok(listed) = &result
            && let Some(delete) = D::delete_listed(&self.table, &listed.rows)
        {
            result = connection.run_once(&delete).await;
        }
        self.pool.give_back(connection, &result);
        Ok(D::unless_conflict(&self.table, result)?.map_or(0, |reply| reply.changed))
    }
}

async fn run<D: Dialect>(purge: Weak<Purge<D>>) {
    let mut rest = SHORTEST_REST;
    loop {
        sleep(rest).await;
        let Some(purge) = purge.upgrade().filter(|purge| !purge.pool.pool().is_closed()) else {
            return;
        };
        let started = Instant::now();
        let deleted = match timeout(BATCH_TIMEOUT, purge.delete_batch()).await {
            Ok(Ok(deleted)) => deleted,
            Ok(Err(error)) => report(&error),
            Err(elapsed) => report(&elapsed),
        };
        rest = match deleted {
            0 => (rest * 2).clamp(SHORTEST_REST, LONGEST_REST),
            // With a backlog, requests still get at least half of one connection's time.
            full if full >= BATCH.into() => started.elapsed(),
            _ => SHORTEST_REST,
        };
    }
}

fn report(error: &(dyn Error + 'static)) -> u64 {
    tracing::warn!(error, "cannot purge expired records; will try again");
    0
}
