//! Adding a record, or reviving its expired row.

use std::sync::Arc;

use super::acquire::finish;
use super::backoff::Backoff;
use super::batch::{Answer, LONGEST_VALUE, Waiter, insert_together};
use super::dialect::Dialect;
use super::driver::{Arg, Row};
use super::pool::Borrowed;
use super::records::Records;
use crate::store::{StoreError, StoreErrorKind, Write, Written};

enum Insert {
    Applied,
    Present(Row),
    /// Another's insert came between the read and the write.
    Raced,
}

impl<D: Dialect> Records<D> {
    pub(super) async fn insert(self: &Arc<Self>, write: Write) -> Result<Written, StoreError> {
        self.purge.ensure_running();
        if write.is_provisional
            && !D::IS_EMBEDDED
            && write.value.len() <= LONGEST_VALUE
            && !self.pool.is_open(write.id)
            && let Some(written) = self.insert_in_a_batch(&write).await?
        {
            return Ok(written);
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

    /// Whichever caller gets a connection first sends the claims that wait, its own or not.
    async fn insert_in_a_batch(self: &Arc<Self>, write: &Write) -> Answer {
        let mut answer = self.claims.join(write.clone());
        loop {
            let turn = async { (self.claims.lane().await, self.pool.writer().await) };
            let (lane, connection) = tokio::select! {
                biased;
                answer = &mut answer => return answer.unwrap_or_else(|_| Err(unanswered())),
                turn = turn => turn,
            };
            let connection = match connection {
                Ok(connection) => connection,
                Err(error) if self.claims.leave(write) => return Err(error),
                // Another caller has sent this claim.
                Err(_) => return answer.await.unwrap_or_else(|_| Err(unanswered())),
            };
            let (this, batch) = (Arc::clone(self), self.claims.take());
            finish(async move {
                this.send(connection, batch).await;
                drop(lane);
            })
            .await;
        }
    }

    async fn send(&self, mut connection: Borrowed<D>, batch: Vec<Waiter>) {
        let writes = Vec::from_iter(batch.iter().map(|waiter| &waiter.write));
        let result = match writes[..] {
            [] => Ok(Vec::new()),
            [write] => self.insert_or_revive(&mut connection, write).await.map(|only| vec![only]),
            _ => insert_together(&mut connection, &self.sql, &writes).await,
        };
        if result.as_ref().is_ok_and(|all| all.contains(&Some(Written::Applied))) {
            self.pool.hand_on(connection);
        } else {
            connection.give_back_after(&result);
        }
        let mut answers = D::unless_conflict(&self.table, result).map(Option::unwrap_or_default);
        for (at, waiter) in batch.into_iter().enumerate() {
            let answer = match &mut answers {
                Ok(answers) => Ok(answers.get_mut(at).and_then(Option::take)),
                Err(error) => Err(error.clone()),
            };
            let _ = waiter.answer.send(answer);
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
        let args = D::insert_args(write);
        if D::INSERT_READS {
            return Ok(match connection.run(&self.sql.insert, &args).await?.rows.pop() {
                Some(Row { value: None, .. }) => Insert::Applied,
                Some(row) => Insert::Present(row),
                // The winner's row is newer than this statement's snapshot.
                None => Insert::Raced,
            });
        }
        if let Some(row) = connection.run(&self.sql.read, &[Arg::id(&write.id)]).await?.rows.pop() {
            return Ok(Insert::Present(row));
        }
        match connection.run(&self.sql.insert, &args).await {
            Ok(_) => Ok(Insert::Applied),
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(Insert::Raced),
            Err(error) => Err(error),
        }
    }
}

fn unanswered() -> StoreError {
    StoreError::new(StoreErrorKind::Uncertain, "the statement that carried the claim got no answer")
}
