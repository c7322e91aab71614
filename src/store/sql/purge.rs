//! Deletes expired rows in the background.

use std::error::Error;
use std::sync::Weak;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::dialect::{Arg, Dialect};
use super::records::Records;
use crate::store::StoreError;

const BATCH: u32 = 500;
const BATCH_TIMEOUT: Duration = Duration::from_secs(30);
const SHORTEST_REST: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_secs(30);

/// Runs until the store is dropped or its pool is closed.
pub(super) async fn run<D: Dialect>(records: Weak<Records<D>>) {
    let mut rest = SHORTEST_REST;
    loop {
        sleep(rest).await;
        let Some(records) = records.upgrade().filter(|records| !records.pool.pool().is_closed())
        else {
            return;
        };
        let started = Instant::now();
        let deleted = match timeout(BATCH_TIMEOUT, delete_batch(&records)).await {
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

async fn delete_batch<D: Dialect>(records: &Records<D>) -> Result<u64, StoreError> {
    let mut connection = records.pool.writer().await?;
    let result = D::execute(&mut connection, &records.sql.purge, &[Arg::Int(BATCH.into())]).await;
    connection.give_back_after(&result);
    Ok(records.unless_conflict(result.map(Some))?.unwrap_or(0))
}

fn report(error: &(dyn Error + 'static)) -> u64 {
    tracing::warn!(error, "cannot purge expired records; will try again");
    0
}
