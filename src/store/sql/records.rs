//! One table of records, on any dialect: inserting, reading and swapping them.
//!
//! No statement here queues on a row lock. A write gives up on a locked row, and is tried again after
//! a pause without a connection, so duplicates of a slow transaction cannot drain the pool.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sqlx::SqlStr;
use tokio::time::{Instant, sleep};

use super::acquire::finish;
use super::batch::{Batched, Batcher, LONGEST_VALUE};
use super::dialect::{Dialect, Statements};
use super::driver::{Arg, StoredRow};
use super::pool::{Borrowed, SharedPool};
use super::purge::Purge;
use super::scan::{PageSizer, examine};
use super::table::TableName;
use crate::RecordId;
use crate::store::{Entry, Page, Scan, StoreError, StoreErrorKind, Write, Written};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
/// Callers usually have a shorter deadline of their own.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct SqlRecords<D: Dialect> {
    pub(super) pool: Arc<SharedPool<D>>,
    pub(super) table: TableName,
    pub(super) sql: Arc<Statements>,
    purge: Arc<Purge<D>>,
    pub(super) batcher: Arc<Batcher<D>>,
    scanner: PageSizer,
}

enum InsertResult {
    Applied,
    Present(StoredRow),
    /// Another's insert came between the read and the write.
    Raced,
}

impl<D: Dialect> SqlRecords<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: TableName) -> Arc<Self> {
        let sql = Arc::new(D::statements(&table));
        let batcher = Batcher::new(Arc::clone(&pool), table.clone(), Arc::clone(&sql));
        let purge = Purge::new(Arc::clone(&pool), table.clone(), sql.purge.clone());
        Arc::new(Self { pool, table, sql, purge, batcher, scanner: PageSizer::new() })
    }

    pub(super) async fn insert(self: &Arc<Self>, write: Write) -> Result<Written, StoreError> {
        self.purge.ensure_running();
        if write.is_provisional()
            && !D::IS_EMBEDDED
            && write.value.len() <= LONGEST_VALUE
            && !self.pool.is_open(write.id)
        {
            match self.batcher.call(write.id, Some(&write)).await? {
                Batched::Inserted => return Ok(Written::Applied),
                Batched::Live(entry) => return Ok(Written::Found(entry.value)),
                Batched::Missing | Batched::Skipped => {}
            }
        }
        let mut backoff = Backoff::default();
        loop {
            // A replay needs no place in the queue for the write lock.
            if (D::IS_EMBEDDED || self.pool.is_open(write.id))
                && let Some(entry) = self.read(write.id).await?
            {
                return Ok(Written::Found(entry.value));
            }
            if !self.pool.is_open(write.id) {
                let mut connection = self.pool.writer().await?;
                let (this, write) = (Arc::clone(self), write.clone());
                let result = finish(async move {
                    let result = this.insert_or_revive(&mut connection, &write).await;
                    if write.is_provisional() && matches!(result, Ok(Some(Written::Applied))) {
                        this.pool.hand_on(connection);
                    } else {
                        connection.give_back_after(&result);
                    }
                    result
                })
                .await;
                if let Some(Some(written)) = D::unless_conflict(&self.table, result)? {
                    return Ok(written);
                }
            }
            backoff.pause().await?;
        }
    }

    /// `None` if another's write came first.
    async fn insert_or_revive(
        &self,
        connection: &mut Borrowed<D>,
        write: &Write,
    ) -> sqlx::Result<Option<Written>> {
        let row = match self.insert_row(connection, write).await? {
            InsertResult::Applied => return Ok(Some(Written::Applied)),
            InsertResult::Raced => return Ok(None),
            InsertResult::Present(row) => row,
        };
        if let Some(entry) = row.live() {
            return Ok(Some(Written::Found(entry.value)));
        }
        let revived = connection.run(&self.sql.revive, &Arg::of(write)).await?;
        Ok((revived.changed > 0).then_some(Written::Applied))
    }

    /// Adds the row unless there is one, live or expired.
    async fn insert_row(
        &self,
        connection: &mut Borrowed<D>,
        write: &Write,
    ) -> sqlx::Result<InsertResult> {
        let args = D::insert_args(write);
        if D::INSERT_READS {
            return Ok(match connection.run(&self.sql.insert, &args).await?.rows.pop() {
                Some(StoredRow { value: None, .. }) => InsertResult::Applied,
                Some(row) => InsertResult::Present(row),
                // The winner's row is newer than this statement's snapshot.
                None => InsertResult::Raced,
            });
        }
        if let Some(row) = connection.run(&self.sql.read, &[Arg::id(&write.id)]).await?.rows.pop() {
            return Ok(InsertResult::Present(row));
        }
        match connection.run(&self.sql.insert, &args).await {
            Ok(_) => Ok(InsertResult::Applied),
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {
                Ok(InsertResult::Raced)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) async fn read(&self, id: RecordId) -> Result<Option<Entry>, StoreError> {
        if !D::IS_EMBEDDED {
            match self.batcher.call(id, None).await? {
                Batched::Live(entry) => return Ok(Some(entry)),
                Batched::Missing => return Ok(None),
                Batched::Inserted | Batched::Skipped => {}
            }
        }
        Ok(self.fetch(&self.sql.read, id).await?.and_then(StoredRow::live))
    }

    pub(super) async fn fetch(
        &self,
        sql: &SqlStr,
        id: RecordId,
    ) -> Result<Option<StoredRow>, StoreError> {
        let mut backoff = Backoff::default();
        loop {
            let (mut connection, sql) = (self.pool.reader().await?, sql.clone());
            let result = finish(async move {
                let result = connection.run(&sql, &[Arg::id(&id)]).await;
                connection.give_back_after(&result);
                result
            })
            .await;
            match D::unless_conflict(&self.table, result)? {
                Some(mut reply) => return Ok(reply.rows.pop()),
                None => backoff.pause().await?,
            }
        }
    }

    pub(super) async fn swap(&self, expected: Bytes, write: Write) -> Result<Written, StoreError> {
        let mut backoff = Backoff::default();
        loop {
            if !self.pool.is_open(write.id) {
                let mut connection = self.pool.writer().await?;
                let (sql, expected, write) =
                    (self.sql.swap.clone(), expected.clone(), write.clone());
                let result = finish(async move {
                    let [id, value, ttl] = Arg::of(&write);
                    let args = [id, Arg::Bytes(&expected), value, ttl];
                    let result = connection.run(&sql, &args).await;
                    connection.give_back_after(&result);
                    result.map(|reply| reply.changed)
                })
                .await;
                if let Some(1..) = D::unless_conflict(&self.table, result)? {
                    return Ok(Written::Applied);
                }
            }
            match self.read(write.id).await? {
                None => return Ok(Written::Absent),
                Some(entry) if entry.value != expected => return Ok(Written::Found(entry.value)),
                Some(_locked) => backoff.pause().await?,
            }
        }
    }

    pub(super) async fn scan(self: &Arc<Self>, scan: Scan) -> Result<Page, StoreError> {
        let first = PageSizer::first_id(&scan)?;
        let (mut connection, this) = (self.pool.reader().await?, Arc::clone(self));
        let result = self.scanner.page(|rows| {
            finish(async move {
                let result = examine(&mut connection, &this.sql, first, rows).await;
                connection.give_back_after(&result);
                result
            })
        });
        result.await.map_err(|error| D::failed(&self.table, error))
    }
}

/// Growing pauses between tries, during which no connection is held.
#[derive(Default)]
pub(super) struct Backoff {
    /// The next pause, and when to give up. Unset until a try has failed.
    state: Option<(Duration, Instant)>,
}

impl Backoff {
    pub(super) async fn pause(&mut self) -> Result<(), StoreError> {
        let Some((pause, deadline)) = &mut self.state else {
            // Whoever won the race has usually finished, so the first retry is at once.
            self.state = Some((FIRST_PAUSE, Instant::now() + PATIENCE));
            return Ok(());
        };
        if Instant::now() >= *deadline {
            let message = "another transaction keeps the record locked";
            return Err(StoreError::new(StoreErrorKind::Refused, message));
        }
        let jittered = pause.mul_f32(rand::random_range(0.5..1.0));
        *pause = LONGEST_PAUSE.min(*pause * 2);
        sleep(jittered).await;
        Ok(())
    }
}
