//! Duplicates that wait. They queue for their record, and only the first asks the store.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, Notify, OwnedMutexGuard};
use tokio::time::{Instant, timeout_at};

use super::machine::Verdict;
use super::terms::Terms;
use crate::digest::Digest;
use crate::format::Origin;
use crate::{RecordId, telemetry};

const SHARDS: usize = 32;
const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// A store counts whole milliseconds, so an age that it gives can be this much too low.
const AGE_ROUNDING: Duration = Duration::from_millis(2);

/// With all that is compared, so that what is true for one in a queue is true for all.
type QueueKey = (RecordId, Option<Digest>, Origin);

/// Lets a caller give back what it should not hold while it waits.
pub(crate) type BeforeWaiting<'a> = &'a mut (dyn FnMut() + Send);

#[derive(Default)]
pub(super) struct Queues {
    shards: [crate::sync::Mutex<HashMap<QueueKey, Arc<Queue>>>; SHARDS],
    places: AtomicUsize,
    waiters: AtomicUsize,
}

#[derive(Default)]
struct Queue {
    /// Held by the one who asks the store.
    turn: Arc<Mutex<()>>,
    /// The last verdict, which is also that of everybody who was here when it came.
    verdict: crate::sync::Mutex<Option<(Inquiry, Verdict)>>,
    judged: Notify,
    /// Changed only under its shard's lock.
    places: AtomicUsize,
    /// How many have ever joined, and how many of the first of them came before a run had ended.
    arrivals: AtomicU64,
    overlapping: AtomicU64,
    settled: Notify,
}

/// One time that the store is asked.
#[derive(Clone, Copy)]
pub(super) struct Inquiry {
    sent: Instant,
    arrivals: u64,
}

/// One submit's place in a queue.
pub(super) struct Place<'a> {
    queues: &'a Queues,
    key: QueueKey,
    queue: Arc<Queue>,
    arrival: u64,
    arrived: Instant,
    pub(super) deadline: Instant,
    max_waiters: usize,
    pause: Duration,
    pub(super) has_waited: bool,
}

impl Queues {
    fn shard(&self, (id, ..): &QueueKey) -> &crate::sync::Mutex<HashMap<QueueKey, Arc<Queue>>> {
        &self.shards[usize::from(id.as_bytes()[31]) % SHARDS]
    }

    pub(super) fn join(&self, key: QueueKey, terms: &Terms) -> Place<'_> {
        self.places.fetch_add(1, Ordering::SeqCst);
        let mut shard = self.shard(&key).lock();
        let queue = shard.entry(key).or_default();
        queue.places.fetch_add(1, Ordering::Relaxed);
        let arrived = Instant::now();
        Place {
            queues: self,
            key,
            queue: Arc::clone(queue),
            arrival: queue.arrivals.fetch_add(1, Ordering::SeqCst) + 1,
            arrived,
            deadline: arrived + terms.wait,
            max_waiters: terms.limits.max_waiters,
            pause: FIRST_POLL,
            has_waited: false,
        }
    }

    pub(super) fn wake(&self, key: impl FnOnce() -> QueueKey) {
        let Some(key) = (self.places.load(Ordering::SeqCst) > 0).then(key) else { return };
        if let Some(queue) = self.shard(&key).lock().get(&key) {
            queue.overlapping.fetch_max(queue.arrivals.load(Ordering::SeqCst), Ordering::SeqCst);
            queue.settled.notify_one();
        }
    }
}

impl Place<'_> {
    /// Waits to be the one who asks the store, unless that one's verdict comes first.
    pub(super) async fn turn(
        &mut self,
        before_waiting: BeforeWaiting<'_>,
    ) -> Result<OwnedMutexGuard<()>, Verdict> {
        let queue = Arc::clone(&self.queue);
        let judged = queue.judged.notified();
        if let Ok(turn) = Arc::clone(&queue.turn).try_lock_owned() {
            return Ok(turn);
        }
        self.start_waiting(before_waiting)?;
        tokio::select! {
            biased;
            () = judged => Err(match queue.verdict.lock().clone() {
                // The one who asked has the same record, and may be running without it.
                Some((_, Verdict::Unavailable(error))) => Verdict::Withheld(error),
                Some((inquiry, verdict)) => self.own(inquiry, verdict),
                None => Verdict::Running,
            }),
            turn = timeout_at(self.deadline, Arc::clone(&queue.turn).lock_owned()) => {
                turn.map_err(|_| Verdict::Running)
            }
        }
    }

    pub(super) fn ask(&self) -> Inquiry {
        Inquiry { sent: Instant::now(), arrivals: self.queue.arrivals.load(Ordering::SeqCst) }
    }

    /// Follows an inquiry that found the run under way. It ends at a settle in this process, or by
    /// the timer for one elsewhere.
    pub(super) async fn pause(
        &mut self,
        inquiry: Inquiry,
        before_waiting: BeforeWaiting<'_>,
    ) -> Result<(), Verdict> {
        self.queue.overlapping.fetch_max(inquiry.arrivals, Ordering::SeqCst);
        self.start_waiting(before_waiting)?;
        let until = self.deadline.min(Instant::now() + self.pause);
        let _ = timeout_at(until, self.queue.settled.notified()).await;
        self.pause = SLOWEST_POLL.min(self.pause * 3 / 2);
        Ok(())
    }

    pub(super) fn share(&self, inquiry: Inquiry, verdict: Verdict) -> Verdict {
        *self.queue.verdict.lock() = Some((inquiry, verdict.clone()));
        self.queue.judged.notify_waiters();
        self.own(inquiry, verdict)
    }

    /// Adds whether this submit came before the run ended. The run was seen under way after that,
    /// or it is younger than this submit's wait.
    fn own(&self, inquiry: Inquiry, mut verdict: Verdict) -> Verdict {
        if let Verdict::Done(replay) = &mut verdict {
            let waited = inquiry.sent.saturating_duration_since(self.arrived);
            replay.overlapped = self.arrival <= self.queue.overlapping.load(Ordering::SeqCst)
                || replay.age.is_some_and(|age| age + AGE_ROUNDING < waited);
        }
        verdict
    }

    fn start_waiting(&mut self, before_waiting: BeforeWaiting<'_>) -> Result<(), Verdict> {
        if !self.has_waited {
            let admit = |waiters| (waiters < self.max_waiters).then(|| waiters + 1);
            let waiters = &self.queues.waiters;
            waiters
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
                .map_err(|_| Verdict::Running)?;
            telemetry::step(telemetry::WAITERS, 1.0);
            self.has_waited = true;
            before_waiting();
        }
        Ok(())
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if self.has_waited {
            self.queues.waiters.fetch_sub(1, Ordering::Relaxed);
            telemetry::step(telemetry::WAITERS, -1.0);
        }
        let mut shard = self.queues.shard(&self.key).lock();
        if self.queue.places.fetch_sub(1, Ordering::Relaxed) == 1 {
            shard.remove(&self.key);
        }
        self.queues.places.fetch_sub(1, Ordering::SeqCst);
    }
}
