//! Listing the unsettled records, a range of the primary key at a time.
//!
//! These are plain reads, which no row lock holds up.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::dialect::{Dialect, Statements};
use super::driver::{Arg, StoredRow};
use super::pool::Borrowed;
use crate::RecordId;
use crate::store::{Page, Scan, StoreError, StoreErrorKind};

type Id = [u8; 32];

const FEWEST_ROWS: u32 = 16;
const FIRST_ROWS: u32 = 128;
const MOST_ROWS: u32 = 8192;
/// A page that is quicker than this doubles the next, and one that is slower than `SLOW` cuts it.
const QUICK: Duration = Duration::from_millis(80);
const SLOW: Duration = Duration::from_millis(250);

const MOST_RECORDS: u16 = 256;
/// A longer value is read by itself.
const LONGEST_LISTED: u16 = 4096;
/// A page ends once it has read this many long values, or this many bytes of them.
const MOST_LONG_VALUES: usize = 8;
const MOST_LONG_BYTES: usize = 1 << 20;

pub(super) struct PageSizer {
    /// How many rows a page examines. Most databases read a whole value to look at its start, so
    /// the time that a row takes depends on the size of the stored responses.
    rows: AtomicU32,
}

impl PageSizer {
    pub(super) fn new() -> Self {
        Self { rows: AtomicU32::new(FIRST_ROWS) }
    }

    pub(super) fn first_id(scan: &Scan) -> Result<Id, StoreError> {
        let Some(cursor) = &scan.cursor else { return Ok([0; 32]) };
        Id::try_from(&cursor[..]).map_err(|error| {
            let message = "the scan's cursor does not come from a SQL store";
            StoreError::with_source(StoreErrorKind::Refused, message, error)
        })
    }

    /// Awaits a page that `examine` makes of so many rows. A page whose caller has given up may
    /// well end, but must not bring back the size that was too slow.
    pub(super) async fn page<F: Future<Output = sqlx::Result<Page>>>(
        &self,
        examine: impl FnOnce(u32) -> F,
    ) -> sqlx::Result<Page> {
        let (rows, started) = (self.rows.load(Relaxed), Instant::now());
        // Stays if this call is dropped, so that its retry asks for less.
        self.rows.store((rows / 4).max(FEWEST_ROWS), Relaxed);
        let page = examine(rows).await?;
        match started.elapsed() {
            time if time < QUICK => self.rows.store((rows * 2).min(MOST_ROWS), Relaxed),
            time if time < SLOW => self.rows.store(rows, Relaxed),
            _ => {}
        }
        Ok(page)
    }
}

pub(super) async fn examine<D: Dialect>(
    connection: &mut Borrowed<D>,
    sql: &Statements,
    first: Id,
    rows: u32,
) -> sqlx::Result<Page> {
    let mut end = connection.run(&sql.skip, &[Arg::Bytes(&first), Arg::Int(rows.into())]).await?;
    let mut last = end.rows.pop().map_or([0xff; 32], |row| padded(&row.id));
    let (longest, limit) = (Arg::Int(LONGEST_LISTED.into()), Arg::Int(MOST_RECORDS.into()));
    let args = [longest, Arg::Bytes(&first), Arg::Bytes(&last), limit];
    let listed = connection.run(&sql.unsettled, &args).await?.rows;

    let (mut records, mut long_values, mut long_bytes) = (Vec::new(), 0, 0);
    for (row, count) in listed.into_iter().zip(1..) {
        let id = padded(&row.id);
        let entry = if row.value.is_some() {
            row.live()
        } else {
            let mut read = connection.run(&sql.read, &[Arg::Bytes(&id)]).await?;
            let entry = read.rows.pop().and_then(StoredRow::live);
            long_values += 1;
            long_bytes += entry.as_ref().map_or(0, |entry| entry.value.len());
            entry
        };
        records.extend(entry.map(|entry| (RecordId::from_bytes(id), entry)));
        if count == MOST_RECORDS || long_values == MOST_LONG_VALUES || long_bytes >= MOST_LONG_BYTES
        {
            last = id;
            break;
        }
    }
    Ok(Page::new(records, after(last).map(Bytes::from_owner)))
}

/// Only MySQL's table holds an id to its length.
fn padded(id: &[u8]) -> Id {
    std::array::from_fn(|at| id.get(at).copied().unwrap_or(0))
}

/// The next higher id.
fn after(mut id: Id) -> Option<Id> {
    let at = id.iter().rposition(|&byte| byte < 0xff)?;
    id[at] += 1;
    id[at + 1..].fill(0);
    Some(id)
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::super::acquire::finish;
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_retry_of_a_page_that_timed_out_asks_for_less() {
        let (scanner, mut in_time) = (PageSizer::new(), Vec::new());
        let examine = |rows: u32| {
            finish(async move {
                sleep(Duration::from_millis(rows.into())).await;
                Ok(Page::new(Vec::new(), None))
            })
        };
        for _ in 0..2 {
            in_time.push(timeout(Duration::from_millis(100), scanner.page(examine)).await.is_ok());
            sleep(SLOW).await;
        }
        assert_eq!(in_time, [false, true]);
    }
}
