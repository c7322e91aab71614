//! One table of records, on any dialect: inserting, reading and swapping them.
//!
//! No statement here queues on a row lock. A write gives up on a locked row, and is tried again after
//! a pause without a connection, so duplicates of a slow transaction cannot drain the pool.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sqlx::SqlStr;
use tokio::time::{Instant, sleep};

use super::acquire::finish;
use super::batch::{self, Batched, Batcher, LONGEST_VALUE};
use super::dialect::{Dialect, HEAD_LENGTH, Statements};
use super::driver::{Arg, Query, SqlReply, StoredRow, ttl};
use super::pool::{Borrowed, SharedPool};
use super::purge::Purge;
use super::scan::{PageSizer, examine};
use super::table::TableName;
use crate::RecordId;
use crate::store::transaction::CompletionStatement;
use crate::store::{Entry, Page, Scan, StoreError, StoreErrorKind, Write, Written, millis};
use crate::sync::Mutex;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
/// Callers usually have a shorter deadline of their own.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct SqlRecords<D: Dialect> {
    pub(super) pool: Arc<SharedPool<D>>,
    pub(super) table: TableName,
    pub(super) sql: Statements,
    purge: Arc<Purge<D>>,
    pub(super) batcher: Arc<Batcher<D>>,
    scanner: PageSizer,
    /// The last completion's time to live, slack and text, which the next one nearly always shares.
    last_completion: Mutex<Option<(i64, u64, Arc<str>)>>,
}

impl<D: Dialect> SqlRecords<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: TableName) -> Arc<Self> {
        let sql = D::statements(&table);
        let batcher = Batcher::new(Arc::clone(&pool), table.clone());
        let purge = Purge::new(Arc::clone(&pool), table.clone(), sql.purge.clone());
        let (scanner, last_completion) = (PageSizer::new(), Mutex::default());
        Arc::new(Self { pool, table, sql, purge, batcher, scanner, last_completion })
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
                    this.pool.give_back(connection, &result);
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
        let mut rows = Vec::new();
        if !D::INSERT_READS {
            rows = batch::read(connection, &self.table, &[write.id]).await?;
        }
        if rows.is_empty() {
            rows = batch::insert(connection, &self.table, slice::from_ref(write), &[]).await?;
        }
        let Some(row) = rows.pop() else { return Ok(None) };
        if row.value.is_none() {
            return Ok(Some(Written::Applied));
        }
        if let Some(entry) = row.live() {
            return Ok(Some(Written::Found(entry.value)));
        }
        let revived = connection.run(&self.sql.revive, &Arg::of(write)).await?;
        Ok((revived.changed > 0).then_some(Written::Applied))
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
            let query = D::bind(sql, &[Arg::id(&id)]);
            let result = self.run(self.pool.reader().await?, query).await;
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
                let [id, value, ttl] = Arg::of(&write);
                let query = D::bind(&self.sql.swap, &[id, Arg::Bytes(&expected), value, ttl]);
                let result = self.run(self.pool.writer().await?, query).await;
                if let Some(SqlReply { changed: 1.., .. }) =
                    D::unless_conflict(&self.table, result)?
                {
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

    /// Runs one statement, and gives the connection back even if the caller leaves.
    async fn run(&self, mut connection: Borrowed<D>, query: Query<D>) -> sqlx::Result<SqlReply> {
        let pool = Arc::clone(&self.pool);
        finish(async move {
            let result = connection.run_query(query).await;
            pool.give_back(connection, &result);
            result
        })
        .await
    }

    pub(super) fn completion(&self, claimed: &Bytes, done: Write) -> CompletionStatement {
        let (ttl, slack, mut last) = (ttl(&done), millis(done.slack), self.last_completion.lock());
        last.take_if(|last| (last.0, last.1) != (ttl, slack));
        let (.., prepared) =
            last.get_or_insert_with(|| (ttl, slack, D::completion(&self.table, ttl, slack).into()));
        let id = Bytes::from_owner(*done.id.as_bytes());
        let head = claimed.slice(..HEAD_LENGTH.min(claimed.len()));
        CompletionStatement {
            prepared: Arc::clone(prepared),
            parameters: [id.clone(), id, head, done.value],
            placeholders: D::PLACEHOLDERS,
            literal: D::literal,
        }
    }

    pub(super) async fn scan(self: &Arc<Self>, scan: Scan) -> Result<Page, StoreError> {
        let first = PageSizer::first_id(&scan)?;
        let (mut connection, this) = (self.pool.reader().await?, Arc::clone(self));
        let result = self.scanner.page(|rows| {
            finish(async move {
                let result = examine(&mut connection, &this.sql, first, rows).await;
                this.pool.give_back(connection, &result);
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
