//! Adding a record, or reviving its expired row.

use std::sync::Arc;

use super::acquire::finish;
use super::backoff::Backoff;
use super::dialect::Dialect;
use super::driver::{Arg, Row};
use super::pool::Borrowed;
use super::records::Records;
use crate::store::{StoreError, Write, Written};

enum Insert {
    Applied,
    Present(Row),
    /// Another's insert came between the read and the write.
    Raced,
}

impl<D: Dialect> Records<D> {
    pub(super) async fn insert(self: &Arc<Self>, write: Write) -> Result<Written, StoreError> {
        self.purge.ensure_running();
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
                    if write.is_provisional && matches!(result, Ok(Some(Written::Applied))) {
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
            Insert::Applied => return Ok(Some(Written::Applied)),
            Insert::Raced => return Ok(None),
            Insert::Present(row) => row,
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
    ) -> sqlx::Result<Insert> {
        let [id, value, ttl] = Arg::of(write);
        if D::INSERT_READS {
            let args = [id, value, ttl, Arg::Int(write.is_provisional.into())];
            return Ok(match connection.run(&self.sql.insert, &args).await?.rows.pop() {
                Some(Row { value: None, .. }) => Insert::Applied,
                Some(row) => Insert::Present(row),
                // The winner's row is newer than this statement's snapshot.
                None => Insert::Raced,
            });
        }
        if let Some(row) = connection.run(&self.sql.read, &[id]).await?.rows.pop() {
            return Ok(Insert::Present(row));
        }
        match connection.run(&self.sql.insert, &[id, value, ttl]).await {
            Ok(_) => Ok(Insert::Applied),
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(Insert::Raced),
            Err(error) => Err(error),
        }
    }
}
