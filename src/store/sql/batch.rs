//! Letting the claims and reads that are ready together share one statement, and so one commit.
//!
//! A batch settles only the plain cases of a claim: a row that is absent, and one that is live. Any
//! other claim goes on alone, so a batch needs no rules of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

use super::acquire::finish;
use super::dialect::{Dialect, MOST_IN_A_BATCH, Statements};
use super::driver::{Arg, StoredRow};
use super::pool::{Borrowed, SharedPool};
use super::table::TableName;
use crate::RecordId;
use crate::store::{Entry, StoreError, StoreErrorKind, Write};
use crate::sync::Mutex;

/// A longer value goes alone, so that no batch outgrows the server's limit for a packet.
pub(super) const LONGEST_VALUE: usize = 4096;
/// How long calls gather behind a statement, so that a stuck statement holds up no others.
const LONGEST_WAIT: Duration = Duration::from_millis(25);
/// After this many batches in a row a connection goes back to the pool, where others may be waiting.
const MOST_IN_A_ROW: u8 = 16;

/// What a batch did for one of its calls.
pub(super) enum Batched {
    Inserted,
    Live(Entry),
    /// The record is absent or has expired, and the batch wrote nothing to it.
    Missing,
    /// The batch found out nothing, so the call has to go on alone.
    Skipped,
}

struct BatchedCall<D: Dialect> {
    id: RecordId,
    /// `None` for a read.
    claim: Option<Write>,
    answer: oneshot::Sender<Result<Batched, StoreError>>,
    /// Makes this call's caller the sender of the next batch.
    baton: Option<oneshot::Sender<Baton<D>>>,
}

/// What it takes to send a batch. Passing it on saves the round trips in which the pool tests a
/// connection and the store resets it.
struct Baton<D: Dialect> {
    connection: Borrowed<D>,
    /// `None` if the batch before is taking too long.
    lane: Option<OwnedSemaphorePermit>,
    batches: u8,
}

/// The calls to one table that have not been sent yet.
pub(super) struct Batcher<D: Dialect> {
    pool: Arc<SharedPool<D>>,
    table: TableName,
    sql: Arc<Statements>,
    waiting: Mutex<VecDeque<BatchedCall<D>>>,
    /// Held while a batch is on its way, during which the next one gathers.
    lane: Arc<Semaphore>,
}

impl<D: Dialect> Batcher<D> {
    pub(super) fn new(
        pool: Arc<SharedPool<D>>,
        table: TableName,
        sql: Arc<Statements>,
    ) -> Arc<Self> {
        let lane = Arc::new(Semaphore::new(1));
        Arc::new(Self { pool, table, sql, waiting: Mutex::default(), lane })
    }

    /// Inserts `claim`, or only reads the record if there is none. Whichever caller gets a
    /// connection first sends the calls that are waiting, whether or not its own is among them.
    pub(super) async fn call(
        self: &Arc<Self>,
        id: RecordId,
        claim: Option<&Write>,
    ) -> Result<Batched, StoreError> {
        let ((sender, mut answer), (baton, passed)) = (oneshot::channel(), oneshot::channel());
        self.join(BatchedCall { id, claim: claim.cloned(), answer: sender, baton: Some(baton) });
        let mut passed = passed.fuse();
        loop {
            let baton = tokio::select! {
                biased;
                answer = &mut answer => return answer.unwrap_or_else(|_| Err(unanswered())),
                Ok(baton) = &mut passed => Ok(baton),
                baton = self.new_baton() => baton,
            };
            let baton = match baton {
                Ok(baton) => baton,
                Err(error) if claim.is_none_or(|claim| self.recall(claim)) => return Err(error),
                // Another caller has sent this claim.
                Err(_) => return answer.await.unwrap_or_else(|_| Err(unanswered())),
            };
            let (this, batch) = (Arc::clone(self), self.take());
            finish(async move { this.send(baton, batch).await }).await;
        }
    }

    async fn new_baton(&self) -> Result<Baton<D>, StoreError> {
        let lane = timeout(LONGEST_WAIT, Arc::clone(&self.lane).acquire_owned()).await;
        let lane = lane.ok().and_then(Result::ok);
        Ok(Baton { connection: self.pool.writer().await?, lane, batches: 0 })
    }

    /// Gives the baton to the oldest call that waits, or else returns it.
    fn pass(&self, mut baton: Baton<D>) -> Result<(), Baton<D>> {
        baton.batches += 1;
        if baton.lane.is_none() || baton.batches == MOST_IN_A_ROW {
            return Err(baton);
        }
        let next = self.waiting.lock().front_mut().and_then(|call| call.baton.take());
        let Some(next) = next else { return Err(baton) };
        baton.connection.untaint();
        next.send(baton)
    }

    /// Takes a claim out of the queue again. False if it has been sent.
    pub(super) fn recall(&self, claim: &Write) -> bool {
        let mut waiting = self.waiting.lock();
        let is_it = |other: &Write| other.id == claim.id && other.value == claim.value;
        let at = waiting.iter().position(|call| call.claim.as_ref().is_some_and(is_it));
        at.and_then(|at| waiting.remove(at)).is_some()
    }

    fn join(&self, call: BatchedCall<D>) {
        let mut waiting = self.waiting.lock();
        // Callers give up in the order of their coming, so the queue stays short in an outage.
        while waiting.pop_front_if(|call| call.answer.is_closed()).is_some() {}
        waiting.push_back(call);
    }

    /// The oldest calls whose callers still wait, in the order of their ids. With one order, the
    /// batches of two instances cannot deadlock.
    fn take(&self) -> Vec<BatchedCall<D>> {
        let (mut waiting, mut batch) = (self.waiting.lock(), Vec::<BatchedCall<D>>::new());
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

    async fn send(&self, mut baton: Baton<D>, batch: Vec<BatchedCall<D>>) {
        baton.connection.taint();
        let result = self.run(&mut baton.connection, &batch).await;
        let unused = if result.is_ok() { self.pass(baton).err() } else { Some(baton) };
        if let Some(Baton { connection, lane: _lane, .. }) = unused {
            match &result {
                Ok(rows) if rows.iter().any(|row| row.value.is_none()) => {
                    self.pool.hand_on(connection)
                }
                result => connection.give_back_after(result),
            }
        }
        let has_claims = batch.iter().any(|call| call.claim.is_some());
        let mut rows = D::unless_conflict(&self.table, result);
        for call in batch {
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

    /// Gives the rows that were there, and a row with no value for each that it has inserted.
    async fn run(
        &self,
        connection: &mut Borrowed<D>,
        batch: &[BatchedCall<D>],
    ) -> sqlx::Result<Vec<StoredRow>> {
        let Some(last) = batch.len().checked_sub(1) else { return Ok(Vec::new()) };
        let claims = || batch.iter().filter_map(|call| call.claim.as_ref());
        if D::INSERT_READS && claims().next().is_some() {
            let args = Vec::from_iter(batch.iter().flat_map(|call| match &call.claim {
                Some(claim) => D::insert_args(claim),
                None => vec![Arg::id(&call.id), Arg::Bytes(&[]), Arg::Int(0), Arg::Int(0)],
            }));
            return Ok(connection.run(&self.sql.insert_several[last], &args).await?.rows);
        }
        let ids = Vec::from_iter(batch.iter().map(|call| Arg::id(&call.id)));
        let mut rows = connection.run(&self.sql.read_several[last], &ids).await?.rows;
        let is_absent = |claim: &&Write| rows.iter().all(|row| row.id != claim.id.as_bytes());
        let absent = Vec::from_iter(claims().filter(is_absent));
        let Some(last) = absent.len().checked_sub(1) else { return Ok(rows) };
        let args = Vec::from_iter(absent.iter().flat_map(|claim| D::insert_args(claim)));
        match connection.run(&self.sql.insert_several[last], &args).await {
            Ok(_) => {
                let new = |claim: &Write| StoredRow {
                    id: claim.id.as_bytes().into(),
                    ..StoredRow::default()
                };
                rows.extend(absent.into_iter().map(new));
            }
            // The statement has inserted none of them.
            Err(sqlx::Error::Database(error)) if error.is_unique_violation() => {}
            Err(error) => return Err(error),
        }
        Ok(rows)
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
