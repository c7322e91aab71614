//! Swaps that are ready together, in one script call.
//!
//! The shared call only says which swaps it applied. Each of the others changed nothing, and is then
//! made by itself, which gives it its own result or error.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::Value;
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, oneshot};

use super::link::Link;
use super::script::Naming;
use super::{Task, command, failure};
use crate::store::{StoreError, StoreErrorKind, Write};

/// Swaps that can wait for a call. Further ones go by themselves.
const QUEUE: usize = 4096;
/// Swaps in one call, which keeps it far below a millisecond of the server's time.
const BATCH: usize = 64;
/// Calls that can be under way.
const CALLS: usize = 64;

pub(super) struct Batcher {
    queue: mpsc::Sender<Swap>,
    /// Held by a swap that found no other under way.
    first: Semaphore,
    _worker: Task,
}

struct Swap {
    expected: Bytes,
    write: Write,
    is_applied: oneshot::Sender<Result<bool, StoreError>>,
}

impl Batcher {
    pub(super) fn start(link: Arc<Link>) -> Self {
        let (queue, swaps) = mpsc::channel(QUEUE);
        Self { queue, first: Semaphore::new(1), _worker: Task::spawn(work(link, swaps)) }
    }

    /// Lets a swap that has no company skip the queue.
    pub(super) fn go_alone(&self) -> Option<SemaphorePermit<'_>> {
        self.first.try_acquire().ok()
    }

    /// Gives whether the swap was applied. If it was not, nothing has changed.
    pub(super) async fn swap(&self, expected: Bytes, write: Write) -> Result<bool, StoreError> {
        let (is_applied, answer) = oneshot::channel();
        if self.queue.try_send(Swap { expected, write, is_applied }).is_err() {
            return Ok(false);
        }
        answer.await.unwrap_or_else(|_| Err(failure::unreadable()))
    }
}

async fn work(link: Arc<Link>, mut swaps: mpsc::Receiver<Swap>) {
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(()) = calls.next() => {}
            first = swaps.recv(), if calls.len() < CALLS => {
                let Some(first) = first else { return };
                super::give_way().await;
                let ready = std::iter::from_fn(|| swaps.try_recv().ok());
                calls.push(call(&link, [first].into_iter().chain(ready).take(BATCH).collect()));
            }
        }
    }
}

async fn call(link: &Link, mut batch: Vec<Swap>) {
    batch.retain(|swap| !swap.is_applied.is_closed());
    if batch.is_empty() {
        return;
    }
    let applied = send(link, &batch).await;
    for (place, swap) in batch.into_iter().enumerate() {
        let is_applied = applied.as_ref().map(|marks| marks.get(place) == Some(&b'1'));
        let _ = swap.is_applied.send(is_applied.map_err(StoreError::clone));
    }
}

/// Gives the script's mark for each swap, or none if the server turned the whole call down.
async fn send(link: &Link, batch: &[Swap]) -> Result<Vec<u8>, StoreError> {
    let call = |by| command::swaps(by, batch.iter().map(|swap| (&swap.expected[..], &swap.write)));
    let mut reply = link.send(&call(Naming::Digest)).await?;
    if failure::has_code(&reply, "NOSCRIPT") {
        reply = link.send(&call(Naming::Source)).await?;
    }
    match reply {
        Value::BulkString(marks) if marks.len() == batch.len() => Ok(marks),
        other => match failure::of_reply(other) {
            error if error.kind() == StoreErrorKind::Uncertain => Err(error),
            _ => Ok(Vec::new()),
        },
    }
}
