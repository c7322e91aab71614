//! Duplicates that wait. They queue in a room for their record, and only the first asks the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, timeout_at};

use super::{Claim, Engine, Subject, Tether, Verdict};
use crate::digest::Digest;
use crate::{RecordId, telemetry};

const FIRST_POLL: Duration = Duration::from_millis(10);
const SLOWEST_POLL: Duration = Duration::from_millis(100);

/// With the payload, so that what is true for one in a room is true for all.
type RoomKey = (RecordId, Option<Digest>);

#[derive(Default)]
pub(super) struct Rooms {
    rooms: DashMap<RoomKey, Arc<Room>>,
    seats: AtomicUsize,
    waiters: AtomicUsize,
}

#[derive(Default)]
struct Room {
    /// Held by the one who asks the store.
    turn: Mutex<()>,
    /// The last verdict, which is also that of everybody who was here when it came.
    verdict: parking_lot::Mutex<Option<Verdict>>,
    judged: Notify,
    /// Changed only under the map's lock.
    seats: AtomicUsize,
    settled: Notify,
}

struct Seat<'a> {
    rooms: &'a Rooms,
    key: RoomKey,
    room: Arc<Room>,
    waiting: bool,
}

impl Rooms {
    fn enter(&self, key: RoomKey) -> Seat<'_> {
        self.seats.fetch_add(1, Ordering::SeqCst);
        let room = self.rooms.entry(key).or_default();
        room.seats.fetch_add(1, Ordering::Relaxed);
        Seat { rooms: self, key, room: Arc::clone(&room), waiting: false }
    }

    pub(super) fn wake(&self, key: RoomKey) {
        if self.seats.load(Ordering::SeqCst) > 0
            && let Some(room) = self.rooms.get(&key)
        {
            room.settled.notify_one();
        }
    }
}

impl Room {
    fn shared_verdict(&self) -> Verdict {
        match self.verdict.lock().clone() {
            // The one who asked has the same record, and may be running without it.
            Some(Verdict::Unavailable(error)) => Verdict::Withheld(error),
            verdict => verdict.unwrap_or(Verdict::Running),
        }
    }
}

impl Seat<'_> {
    fn start_waiting(&mut self, max_waiters: usize) -> Result<(), Verdict> {
        if !self.waiting {
            let admit = |waiters| (waiters < max_waiters).then(|| waiters + 1);
            let waiters = &self.rooms.waiters;
            waiters
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit)
                .map_err(|_| Verdict::Running)?;
            telemetry::step(telemetry::WAITERS, 1.0);
            self.waiting = true;
        }
        Ok(())
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        if self.waiting {
            self.rooms.waiters.fetch_sub(1, Ordering::Relaxed);
            telemetry::step(telemetry::WAITERS, -1.0);
        }
        let is_last =
            |_: &RoomKey, room: &Arc<Room>| room.seats.fetch_sub(1, Ordering::Relaxed) == 1;
        self.rooms.rooms.remove_if(&self.key, is_last);
        self.rooms.seats.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Engine {
    /// Claims the record, waiting as long as the terms allow for a run that holds it.
    ///
    /// `before_waiting` lets the caller give back what it should not hold meanwhile.
    pub(crate) async fn claim(
        self: &Arc<Self>,
        subject: &Subject,
        tether: &Tether,
        before_waiting: &mut (dyn FnMut() + Send),
    ) -> Result<Claim, Verdict> {
        if self.terms.wait.is_zero() {
            return self.look(subject, tether, false).await;
        }
        // Boxed, so that a request which cannot wait does not carry room for it.
        Box::pin(self.queue(subject, tether, before_waiting)).await
    }

    async fn queue(
        self: &Arc<Self>,
        subject: &Subject,
        tether: &Tether,
        before_waiting: &mut (dyn FnMut() + Send),
    ) -> Result<Claim, Verdict> {
        let deadline = Instant::now() + self.terms.wait;
        let max_waiters = self.terms.limits.max_waiters;
        let mut seat = self.shared.rooms.enter((subject.id, subject.payload));
        let room = Arc::clone(&seat.room);
        let judged = room.judged.notified();

        let _turn = match room.turn.try_lock() {
            Ok(turn) => turn,
            Err(_) => {
                seat.start_waiting(max_waiters)?;
                before_waiting();
                tokio::select! {
                    biased;
                    () = judged => return Err(room.shared_verdict()),
                    turn = timeout_at(deadline, room.turn.lock()) => turn.map_err(|_| Verdict::Running)?,
                }
            }
        };

        let mut pause = FIRST_POLL;
        loop {
            match self.look(subject, tether, seat.waiting).await {
                Ok(claim) => return Ok(claim),
                Err(Verdict::Running) if Instant::now() < deadline && !tether.is_abandoned() => {}
                Err(Verdict::Running) => return Err(Verdict::Running),
                Err(verdict) => {
                    *room.verdict.lock() = Some(verdict.clone());
                    room.judged.notify_waiters();
                    return Err(verdict);
                }
            }
            seat.start_waiting(max_waiters)?;
            before_waiting();
            // Woken by a settle in this process, or by the timer for one elsewhere.
            let _ = timeout_at(deadline.min(Instant::now() + pause), room.settled.notified()).await;
            pause = SLOWEST_POLL.min(pause * 3 / 2);
        }
    }
}
