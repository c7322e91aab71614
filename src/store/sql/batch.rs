//! Letting the claims that are ready together share one statement, and so one commit.
//!
//! A batch settles only the plain cases: a row that is absent, and one that is live. Any other
//! claim goes on alone, so a batch needs no rules of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

use super::dialect::{Dialect, MOST_IN_A_BATCH, Statements};
use super::driver::{Arg, Row};
use super::pool::Borrowed;
use crate::store::{StoreError, Write, Written};
use crate::sync::Mutex;

/// A longer value goes alone, so that no batch outgrows the server's limit for a packet.
pub(super) const LONGEST_VALUE: usize = 4096;
/// How long claims gather behind a statement, so that a stuck one holds up no others.
const LONGEST_WAIT: Duration = Duration::from_millis(25);

/// What became of a claim in a batch. `None` if it has to go on alone.
pub(super) type Answer = Result<Option<Written>, StoreError>;

pub(super) struct Waiter {
    pub(super) write: Write,
    pub(super) answer: oneshot::Sender<Answer>,
}

/// The claims that have not been sent yet.
pub(super) struct Queue {
    waiters: Mutex<VecDeque<Waiter>>,
    lane: Arc<Semaphore>,
}

impl Queue {
    pub(super) fn new() -> Self {
        Self { waiters: Mutex::default(), lane: Arc::new(Semaphore::new(1)) }
    }

    pub(super) fn join(&self, write: Write) -> oneshot::Receiver<Answer> {
        let (answer, receiver) = oneshot::channel();
        let mut waiters = self.waiters.lock();
        // Callers give up in the order of their coming, so the queue stays short in an outage.
        while waiters.pop_front_if(|waiter| waiter.answer.is_closed()).is_some() {}
        waiters.push_back(Waiter { write, answer });
        receiver
    }

    /// Takes a claim out again. False if it has been sent.
    pub(super) fn leave(&self, write: &Write) -> bool {
        let mut waiters = self.waiters.lock();
        let is_it = |other: &Write| other.id == write.id && other.value == write.value;
        let at = waiters.iter().position(|waiter| is_it(&waiter.write));
        at.and_then(|at| waiters.remove(at)).is_some()
    }

    /// Waits for the statement before, for a short time.
    pub(super) async fn lane(&self) -> Option<OwnedSemaphorePermit> {
        timeout(LONGEST_WAIT, Arc::clone(&self.lane).acquire_owned()).await.ok()?.ok()
    }

    /// The oldest claims whose callers still wait, in the order of their ids. With one order, the
    /// batches of two instances cannot deadlock.
    pub(super) fn take(&self) -> Vec<Waiter> {
        let (mut waiters, mut batch) = (self.waiters.lock(), Vec::<Waiter>::new());
        while batch.len() < MOST_IN_A_BATCH
            && let Some(waiter) = waiters.pop_front()
        {
            if batch.iter().any(|other| other.write.id == waiter.write.id) {
                let _ = waiter.answer.send(Ok(None));
            } else if !waiter.answer.is_closed() {
                batch.push(waiter);
            }
        }
        batch.sort_unstable_by_key(|waiter| *waiter.write.id.as_bytes());
        batch
    }
}

/// Gives an answer for each of `writes`, which are for different records.
pub(super) async fn insert_together<D: Dialect>(
    connection: &mut Borrowed<D>,
    sql: &Statements,
    writes: &[&Write],
) -> sqlx::Result<Vec<Option<Written>>> {
    let mut rows = if D::INSERT_READS {
        insert(connection, sql, writes).await?
    } else {
        read_and_insert(connection, sql, writes).await?
    };
    let answer = |write: &&Write| {
        let at = rows.iter().position(|row| row.id == write.id.as_bytes())?;
        match rows.swap_remove(at) {
            Row { value: None, .. } => Some(Written::Applied),
            row => row.live().map(|entry| Written::Found(entry.value)),
        }
    };
    Ok(writes.iter().map(answer).collect())
}

/// Gives the rows that were in the way, and one with no value for each that is new.
async fn read_and_insert<D: Dialect>(
    connection: &mut Borrowed<D>,
    sql: &Statements,
    writes: &[&Write],
) -> sqlx::Result<Vec<Row>> {
    let Some(read) = sql.read_several.get(writes.len() - 1) else { return Ok(Vec::new()) };
    let ids = Vec::from_iter(writes.iter().map(|write| Arg::id(&write.id)));
    let mut rows = connection.run(read, &ids).await?.rows;
    let is_absent = |write: &&Write| rows.iter().all(|row| row.id != write.id.as_bytes());
    let absent = Vec::from_iter(writes.iter().copied().filter(is_absent));
    match insert(connection, sql, &absent).await {
        Ok(_) => {
            let new = |write: &Write| Row { id: write.id.as_bytes().into(), ..Row::default() };
            rows.extend(absent.into_iter().map(new));
        }
        // The statement has inserted none of them.
        Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {}
        Err(error) => return Err(error),
    }
    Ok(rows)
}

async fn insert<D: Dialect>(
    connection: &mut Borrowed<D>,
    sql: &Statements,
    writes: &[&Write],
) -> sqlx::Result<Vec<Row>> {
    let Some(insert) = writes.len().checked_sub(1).and_then(|at| sql.insert_several.get(at)) else {
        return Ok(Vec::new());
    };
    let args = Vec::from_iter(writes.iter().flat_map(|write| D::insert_args(write)));
    Ok(connection.run(insert, &args).await?.rows)
}
