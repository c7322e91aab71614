//! One table of records, on any dialect: reading and swapping them.
//!
//! No statement here queues on a row lock. A write skips a locked row, and is tried again after
//! a pause without a connection, so duplicates of a slow transaction cannot drain the pool.

use std::sync::Arc;

use bytes::Bytes;
use sqlx::SqlStr;

use super::acquire::finish;
use super::backoff::Backoff;
use super::batch::Queue;
use super::dialect::{Dialect, Statements};
use super::driver::{Arg, Row};
use super::pool::SharedPool;
use super::purge::Purge;
use super::scan::{Scanner, examine};
use super::table::Table;
use crate::RecordId;
use crate::store::{Entry, Page, Scan, StoreError, Write, Written};

pub(super) struct Records<D: Dialect> {
    pub(super) pool: Arc<SharedPool<D>>,
    pub(super) table: Table,
    pub(super) sql: Statements,
    pub(super) purge: Arc<Purge<D>>,
    pub(super) claims: Queue,
    scanner: Scanner,
}

impl<D: Dialect> Records<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: Table) -> Arc<Self> {
        let sql = D::statements(&table);
        let purge = Purge::new(Arc::clone(&pool), table.clone(), sql.purge.clone());
        Arc::new(Self { pool, table, sql, purge, claims: Queue::new(), scanner: Scanner::new() })
    }

    pub(super) async fn read(&self, id: RecordId) -> Result<Option<Entry>, StoreError> {
        Ok(self.fetch(&self.sql.read, id).await?.and_then(Row::live))
    }

    pub(super) async fn fetch(
        &self,
        sql: &SqlStr,
        id: RecordId,
    ) -> Result<Option<Row>, StoreError> {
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
        let first = Scanner::first_id(&scan)?;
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
