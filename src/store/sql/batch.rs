//! Letting the claims and reads that are ready together share one statement, and so one commit.
//!
//! A batch settles only the plain cases of a claim: a row that is absent, and one that is live. Any
//! other claim goes on alone, so a batch needs no rules of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::acquire::GRACE;
use super::dialect::Dialect;
use super::driver::StoredRow;
use super::pool::{Borrowed, SharedPool};
use super::table::TableName;
use crate::RecordId;
use crate::store::{Entry, StoreError, StoreErrorKind, Write};
use crate::sync::Mutex;

/// A longer value goes alone, so that no batch outgrows the server's limit for a packet.
pub(super) const LONGEST_VALUE: usize = 4096;
/// On MySQL each number of claims is a statement of its own, which a connection keeps prepared.
const MOST_IN_A_BATCH: usize = 32;
/// How long calls gather behind a statement, so that a stuck statement holds up no others.
const LONGEST_WAIT: Duration = Duration::from_millis(25);

/// What a batch did for one of its calls.
pub(super) enum Batched {
    Inserted,
    Live(Entry),
    /// The record is absent or has expired, and the batch wrote nothing to it.
    Missing,
    /// The batch found out nothing, so the call has to go on alone.
    Skipped,
}

struct BatchedCall {
    id: RecordId,
    /// `None` for a read.
    claim: Option<Write>,
    answer: oneshot::Sender<Result<Batched, StoreError>>,
}

/// The calls to one table that have not been sent yet.
pub(super) struct Batcher<D: Dialect> {
    pool: Arc<SharedPool<D>>,
    table: TableName,
    waiting: Mutex<VecDeque<BatchedCall>>,
    /// Held while a batch is on its way, during which the next one gathers.
    lane: Arc<Semaphore>,
}

impl<D: Dialect> Batcher<D> {
    pub(super) fn new(pool: Arc<SharedPool<D>>, table: TableName) -> Arc<Self> {
        Arc::new(Self { pool, table, waiting: Mutex::default(), lane: Arc::new(Semaphore::new(1)) })
    }

    /// Inserts `claim`, or only reads the record if there is none. Whichever caller gets a
    /// connection first starts sending the calls that are waiting.
    pub(super) async fn call(
        self: &Arc<Self>,
        id: RecordId,
        claim: Option<&Write>,
    ) -> Result<Batched, StoreError> {
        let (sender, mut answer) = oneshot::channel();
        self.join(BatchedCall { id, claim: claim.cloned(), answer: sender });
        while !self.waiting.lock().is_empty() {
            let started = tokio::select! {
                biased;
                answer = &mut answer => return answer.unwrap_or_else(|_| Err(unanswered())),
                started = self.start_sending() => started,
            };
            match started {
                Ok(()) => {}
                Err(error) if claim.is_none_or(|claim| self.recall(claim)) => return Err(error),
                // Another caller has sent this claim.
                Err(_) => break,
            }
        }
        answer.await.unwrap_or_else(|_| Err(unanswered()))
    }

    async fn start_sending(self: &Arc<Self>) -> Result<(), StoreError> {
        let lane = timeout(LONGEST_WAIT, Arc::clone(&self.lane).acquire_owned()).await;
        if !self.waiting.lock().is_empty() {
            let (connection, lane) = (self.pool.writer().await?, lane.ok().and_then(Result::ok));
            tokio::spawn(Arc::clone(self).keep_sending(connection, self.take(), lane));
        }
        Ok(())
    }

    /// Takes a claim out of the queue again. False if it has been sent.
    pub(super) fn recall(&self, claim: &Write) -> bool {
        let mut waiting = self.waiting.lock();
        let is_it = |other: &Write| other.id == claim.id && other.value == claim.value;
        let at = waiting.iter().position(|call| call.claim.as_ref().is_some_and(is_it));
        at.and_then(|at| waiting.remove(at)).is_some()
    }

    fn join(&self, call: BatchedCall) {
        let mut waiting = self.waiting.lock();
        // Callers give up in the order of their coming, so the queue stays short in an outage.
        while waiting.pop_front_if(|call| call.answer.is_closed()).is_some() {}
        waiting.push_back(call);
    }

    /// The oldest calls whose callers still wait, in the order of their ids. With one order, the
    /// batches of two instances cannot deadlock.
    fn take(&self) -> Vec<BatchedCall> {
        let (mut waiting, mut batch) = (self.waiting.lock(), Vec::<BatchedCall>::new());
        while batch.len() < MOST_IN_A_BATCH
            && let Some(call) = waiting.pop_front()
        {
            if batch.iter().any(|other| other.id == call.id) {
                let _ = call.answer.send(Ok(Batched::Skipped));
            } else if !call.answer.is_closed() {
                batch.push(call);
            }
        }
        batch.sort_unstable_by_key(|call| call.id);
        batch
    }

    /// Sends `batch`, and then those that have gathered meanwhile if it has the lane.
    async fn keep_sending(
        self: Arc<Self>,
        mut connection: Borrowed<D>,
        mut batch: Vec<BatchedCall>,
        lane: Option<OwnedSemaphorePermit>,
    ) {
        loop {
            let Some(result) = self.send(&mut connection, &mut batch).await else { return };
            let goes_on = result.is_ok() && lane.is_some() && !connection.is_due_back();
            let next = if goes_on { self.take() } else { Vec::new() };
            if next.is_empty() {
                self.pool.give_back(connection, &result);
                return self.answer(batch, result);
            }
            self.answer(std::mem::replace(&mut batch, next), result);
        }
    }

    /// Gives the rows that were there, and a row with no value for each that it has inserted.
    /// `None` if the server is still silent a while after the last caller has left.
    async fn send(
        &self,
        connection: &mut Borrowed<D>,
        batch: &mut Vec<BatchedCall>,
    ) -> Option<sqlx::Result<Vec<StoredRow>>> {
        if batch.is_empty() {
            return Some(Ok(Vec::new()));
        }
        if !D::INSERT_READS || batch.iter().all(|call| call.claim.is_none()) {
            let ids = Vec::from_iter(batch.iter().map(|call| call.id));
            let rows = match while_wanted(batch, read(connection, &self.table, &ids)).await? {
                Ok(rows) => rows,
                Err(error) => return Some(Err(error)),
            };
            // These need not wait for the others' commit.
            let is_settled = |call: &mut BatchedCall| {
                call.claim.is_none() || rows.iter().any(|row| row.id == call.id.as_bytes())
            };
            self.answer(batch.extract_if(.., is_settled).collect(), Ok(rows));
        }
        let claims = Vec::from_iter(batch.iter().filter_map(|call| call.claim.clone()));
        let reads = batch.iter().filter(|call| call.claim.is_none()).map(|call| call.id);
        let reads = Vec::from_iter(reads);
        while_wanted(batch, insert(connection, &self.table, &claims, &reads)).await
    }

    fn answer(&self, calls: Vec<BatchedCall>, result: sqlx::Result<Vec<StoredRow>>) {
        let has_claims = calls.iter().any(|call| call.claim.is_some());
        let mut rows = D::unless_conflict(&self.table, result);
        for call in calls {
            let answer = match &mut rows {
                Ok(Some(rows)) => Ok(outcome(rows, call.id)),
                Ok(None) => Ok(Batched::Skipped),
                // A server that refuses the claims may still answer the read.
                Err(_) if has_claims && call.claim.is_none() => Ok(Batched::Skipped),
                Err(error) => Err(error.clone()),
            };
            let _ = call.answer.send(answer);
        }
    }
}

pub(super) async fn read<D: Dialect>(
    connection: &mut Borrowed<D>,
    table: &TableName,
    ids: &[RecordId],
) -> sqlx::Result<Vec<StoredRow>> {
    Ok(connection.run_query(D::read(table, ids)).await?.rows)
}

/// Gives a row with no value for each of `writes` that it has inserted, and the rows that it has read.
pub(super) async fn insert<D: Dialect>(
    connection: &mut Borrowed<D>,
    table: &TableName,
    writes: &[Write],
    reads: &[RecordId],
) -> sqlx::Result<Vec<StoredRow>> {
    if writes.is_empty() {
        return Ok(Vec::new());
    }
    let new = |write: &Write| StoredRow { id: write.id.as_bytes().into(), ..StoredRow::default() };
    match connection.run_query(D::insert(table, writes, reads)).await {
        Ok(reply) if D::INSERT_READS => Ok(reply.rows),
        Ok(_) => Ok(writes.iter().map(new).collect()),
        // The statement has inserted none of them.
        Err(sqlx::Error::Database(error)) if error.is_unique_violation() => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// Runs `statement` until a grace after the last caller of `batch` has left.
async fn while_wanted<T>(
    batch: &mut [BatchedCall],
    statement: impl Future<Output = T>,
) -> Option<T> {
    let unwanted = async {
        for call in batch {
            call.answer.closed().await;
        }
        sleep(GRACE).await;
    };
    tokio::select! {
        biased;
        result = statement => Some(result),
        () = unwanted => None,
    }
}

fn outcome(rows: &mut Vec<StoredRow>, id: RecordId) -> Batched {
    match rows.iter().position(|row| row.id == id.as_bytes()).map(|at| rows.swap_remove(at)) {
        Some(StoredRow { value: None, .. }) => Batched::Inserted,
        row => row.and_then(StoredRow::live).map_or(Batched::Missing, Batched::Live),
    }
}

fn unanswered() -> StoreError {
    StoreError::new(StoreErrorKind::Uncertain, "the statement that carried this call got no answer")
}
