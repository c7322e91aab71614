//! The store's operations, on any dialect.
//!
//! No statement here queues on a row lock. A write skips a locked row, and is tried again after
//! a pause without a connection, so duplicates of a slow transaction cannot drain the pool.

use std::sync::Arc;

use bytes::Bytes;
use sqlx::{Connection, SqlStr};

use super::acquire::finish;
use super::dialect::{Arg, Dialect, Insert, Row, Statements, statement};
use super::failure::{Backoff, Fault, failed};
use super::pool::SharedPool;
use super::purge;
use super::table::Table;
use crate::RecordId;
use crate::store::{Entry, StoreError, Write, Written};
use crate::upkeep::Upkeep;

pub(super) struct Records<D: Dialect> {
    pub(super) pool: Arc<SharedPool<D>>,
    pub(super) table: Table,
    pub(super) sql: Statements,
    purger: Upkeep,
}

impl<D: Dialect> Records<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: Table) -> Arc<Self> {
        Arc::new(Self { pool, sql: D::statements(&table), table, purger: Upkeep::default() })
    }

    pub(super) fn schema(&self) -> String {
        self.table.rename_in(D::SCHEMA)
    }

    pub(super) async fn migrate(&self) -> Result<(), StoreError> {
        let mut connection = self.pool.writer().await?;
        // Even `IF NOT EXISTS` needs the right to create, and waits for open transactions.
        match D::fetch(&mut connection, &self.sql.read, &[Arg::Bytes(&[0; 32])]).await {
            Err(error) if Fault::of::<D>(&error) == Fault::MissingTable => {
                self.create_table(&mut connection).await
            }
            probed => probed.map(drop),
        }
        .map_err(|error| self.failed(error))?;
        connection.give_back();
        Ok(())
    }

    async fn create_table(&self, connection: &mut D::Connection) -> sqlx::Result<()> {
        let mut transaction =
            connection.begin_with(SqlStr::from_static(D::BEGIN_MIGRATION)).await?;
        D::script(&mut transaction, statement(self.schema())).await?;
        transaction.commit().await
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
                let result = D::fetch(&mut connection, &sql, &[Arg::id(&id)]).await;
                connection.give_back_after(&result);
                result
            })
            .await;
            match self.unless_conflict(result.map(Some))? {
                Some(row) => return Ok(row),
                None => backoff.pause().await?,
            }
        }
    }

    pub(super) async fn insert(self: &Arc<Self>, write: Write) -> Result<Written, StoreError> {
        self.purger.ensure_running(|| purge::run(Arc::downgrade(self)));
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
                    let result = this.try_insert(&mut connection, &write).await;
                    if write.is_provisional && matches!(result, Ok(Some(Written::Applied))) {
                        this.pool.hand_on(connection);
                    } else {
                        connection.give_back_after(&result);
                    }
                    result
                })
                .await;
                if let Some(written) = self.unless_conflict(result)? {
                    return Ok(written);
                }
            }
            backoff.pause().await?;
        }
    }

    async fn try_insert(
        &self,
        connection: &mut D::Connection,
        write: &Write,
    ) -> sqlx::Result<Option<Written>> {
        let row = match D::insert(connection, &self.sql, write).await? {
            Insert::Applied => return Ok(Some(Written::Applied)),
            Insert::Raced => return Ok(None),
            Insert::Present(row) => row,
        };
        if let Some(entry) = row.live() {
            return Ok(Some(Written::Found(entry.value)));
        }
        let revived = D::execute(connection, &self.sql.revive, &Arg::of(write)).await?;
        Ok((revived > 0).then_some(Written::Applied))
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
                    let result = D::execute(&mut connection, &sql, &args).await;
                    connection.give_back_after(&result);
                    result
                })
                .await;
                if let Some(1..) = self.unless_conflict(result.map(Some))? {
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

    /// Turns an error that a retry can get past into `None`.
    pub(super) fn unless_conflict<T>(
        &self,
        result: sqlx::Result<Option<T>>,
    ) -> Result<Option<T>, StoreError> {
        match result {
            Err(error) if Fault::of::<D>(&error) == Fault::Conflict => Ok(None),
            result => result.map_err(|error| self.failed(error)),
        }
    }

    pub(super) fn failed(&self, error: sqlx::Error) -> StoreError {
        failed::<D>(&self.table, error)
    }
}
