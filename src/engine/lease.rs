//! One owner's time on a record, from its claim to its last write.
//!
//! A lock's lease is shared by everything that relies on the lock: its holder, work that outlives
//! the holder, and a transaction that has yet to end. The last [`LockShare`] to end releases it.

use std::error::Error;
use std::future::pending;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::calls::{Engine, RETRIED_BYTES};
use super::downstream::Downstream;
use super::machine::{Ending, Hold, Purpose, Renewed, Settled, Settlement, Swap, heartbeat};
use super::terms::{Mode, Terms};
use super::watchdog::{self, Watch, Watched};
use crate::store::{Role, StoreError, StoreErrorKind, Written};
use crate::sync::Mutex;
use crate::{RecordId, telemetry};

/// How long a last write is retried in the background. Then the record is left as after a crash.
const RETRY_FOR: Duration = Duration::from_mins(5);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Allows for a few late writes of this owner's to land between the tries.
pub(super) const MAX_TRIES: usize = 8;
/// A value up to this long is retried whole, and bounded by `max_detached` alone.
const SMALL: usize = 16 << 10;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Signal {
    /// The work is over, so renewals stop and no step begins.
    Ended = 1,
    /// Someone else may be running.
    Lost = 2,
    /// The work must be dropped.
    Stop = 4,
    /// An open transaction is the sign of life.
    InTransaction = 8,
    /// A commit may land until the last write is answered.
    CommitUnanswered = 16,
    /// The last write has been decided.
    Settling = 32,
    /// Somebody has waited for a signal. Until then there is nobody to wake.
    Awaited = 64,
}

pub(crate) struct Lease {
    pub(crate) engine: Arc<Engine>,
    pub(crate) id: RecordId,
    pub(crate) downstream: Downstream,
    pub(super) key: Option<Box<str>>,
    /// An earlier run may have taken effect.
    pub(super) follows_doubt: bool,
    length: Duration,
    started: Instant,
    hold: Mutex<Hold>,
    tenure: Mutex<Tenure>,
    signals: AtomicU8,
    signalled: Notify,
}

struct Tenure {
    /// When the last write that landed was sent.
    renewed: Instant,
    /// When the run began, or its last step began or ended.
    progressed: Instant,
    watch: Option<Watch>,
    /// The locks that this run relies on until its last write. `None` from then on.
    kept: Option<Vec<LockShare>>,
    /// Present for a lock, until it is released.
    sharing: Option<Box<Sharing>>,
}

/// Counted from before the write was sent, less an allowance for the clocks' drift.
pub(super) fn valid_until(sent: Instant, length: Duration) -> Instant {
    sent + length.saturating_sub(length / 100 + Duration::from_millis(2))
}

impl Lease {
    pub(super) fn new(
        engine: &Arc<Engine>,
        hold: Hold,
        started: Instant,
        downstream: Downstream,
        key: Option<&str>,
    ) -> Arc<Self> {
        let sharing = (engine.terms.mode == Mode::Lock).then(Box::default);
        Arc::new(Self {
            engine: Arc::clone(engine),
            id: hold.id(),
            downstream,
            key: key.map(Box::from),
            follows_doubt: hold.submit().doubtful,
            length: hold.lease(),
            started,
            hold: Mutex::new(hold),
            tenure: Mutex::new(Tenure {
                renewed: started,
                progressed: started,
                watch: None,
                kept: Some(Vec::new()),
                sharing,
            }),
            signals: AtomicU8::new(0),
            signalled: Notify::new(),
        })
    }

    pub(crate) fn mode(&self) -> Mode {
        self.engine.terms.mode
    }

    /// Calls the machine, which alone can change the hold.
    pub(crate) fn ask<T>(&self, question: impl FnOnce(&mut Hold, &Terms) -> T) -> T {
        question(&mut self.hold.lock(), &self.engine.terms)
    }

    pub(super) fn has(&self, signal: Signal) -> bool {
        self.signals.load(Ordering::Acquire) & signal as u8 != 0
    }

    /// Returns whether the signal is new.
    pub(super) fn raise(&self, signal: Signal) -> bool {
        let before = self.signals.fetch_or(signal as u8, Ordering::AcqRel);
        let is_new = before & signal as u8 == 0;
        if is_new && before & Signal::Awaited as u8 != 0 {
            self.signalled.notify_waiters();
        }
        is_new
    }

    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(super) fn lower(&self, signal: Signal) {
        self.signals.fetch_and(!(signal as u8), Ordering::AcqRel);
    }

    pub(super) async fn wait_for(&self, signal: Signal) {
        self.raise(Signal::Awaited);
        loop {
            let signalled = self.signalled.notified();
            if self.has(signal) {
                return;
            }
            signalled.await;
        }
    }

    /// Has the lease renewed, and `max_run` watched, from the first time that either is due.
    pub(super) fn keep_alive(self: &Arc<Self>) {
        let due = self.started + (self.length / 3).min(self.engine.terms.limits.max_run);
        let watch = watchdog::watch(Arc::clone(self) as _, due);
        self.tenure.lock().watch = watch;
    }

    pub(super) fn lose(&self) {
        if self.raise(Signal::Lost) {
            tracing::warn!(record_id = %self.id, "the lease was lost before the run ended");
            telemetry::count(telemetry::LEASES_LOST);
            // A handler that went on could take effect after the grace.
            if self.engine.terms.recovers() {
                self.raise(Signal::Stop);
            }
        }
    }

    /// When the lease lapses, unless it cannot for now.
    fn lapse(&self) -> Option<Instant> {
        let can_lapse = self.mode() != Mode::Transactional
            && !self.has(Signal::Ended)
            && !self.has(Signal::InTransaction);
        can_lapse.then(|| valid_until(self.tenure.lock().renewed, self.length))
    }

    /// Asks the clock too, since a process that was paused hears from no timer at first.
    pub(crate) fn is_lost(&self) -> bool {
        if self.lapse().is_some_and(|lapse| Instant::now() >= lapse) {
            self.lose();
        }
        self.has(Signal::Lost)
    }

    /// Sends a pending value, which starts the lease again if it lands durably.
    pub(super) async fn send(&self, swap: Swap) -> Result<Renewed, StoreError> {
        let (sent, is_durable) = (Instant::now(), swap.write.is_durable());
        let written = self.engine.write(swap.clone()).await?;
        let renewed = self.ask(|hold, _| hold.after_renewal(swap, written));
        if is_durable && matches!(renewed, Renewed::Landed) {
            self.renewed_at(sent);
        }
        Ok(renewed)
    }

    pub(super) fn renewed_at(&self, sent: Instant) {
        let renewed = &mut self.tenure.lock().renewed;
        *renewed = sent.max(*renewed);
    }

    pub(super) fn note_progress(&self) {
        self.tenure.lock().progressed = Instant::now();
    }

    pub(super) fn progressed(&self) -> Instant {
        self.tenure.lock().progressed
    }

    async fn notice_lapse(&self) {
        while self.mode() != Mode::Transactional && !self.is_lost() {
            sleep_until(self.lapse().unwrap_or_else(|| Instant::now() + self.length / 12)).await;
        }
    }

    /// Goes on past a lapse: the record is this owner's until someone displaces it.
    async fn renew(&self) {
        loop {
            if self.has(Signal::InTransaction) {
                sleep(self.length / 12).await;
                continue;
            }
            let sent = Instant::now();
            let renewed = if self.ask(|hold, _| hold.needs_heartbeat()) {
                self.beat().await
            } else {
                let Swap { expected, write } = self.ask(Hold::renew);
                self.send(Swap { expected, write: write.with_role(Role::Renewal) }).await
            };
            match renewed {
                Ok(Renewed::Landed) => sleep_until(sent + self.length / 3).await,
                Ok(Renewed::Again) => sleep(self.length / 100).await,
                Ok(_) if self.has(Signal::Ended) || self.has(Signal::InTransaction) => return,
                Ok(Renewed::Displaced) => return self.lose(),
                Err(_) if self.has(Signal::InTransaction) => {}
                Err(error) => {
                    tracing::warn!(record_id = %self.id, error = &error as &dyn Error, "a renewal failed");
                    sleep(self.length / 12).await;
                }
            }
        }
    }

    /// Shows that the run is alive without writing to its record.
    async fn beat(&self) -> Result<Renewed, StoreError> {
        let swap = heartbeat(self.id, self.length);
        if self.engine.write(swap.clone()).await? == Written::Absent {
            self.engine.write(Swap { expected: None, ..swap }).await?;
        }
        let found = self.engine.read(self.id).await?;
        let is_own = found.is_some_and(|found| self.ask(|hold, _| hold.is_owner_of(&found.value)));
        Ok(if is_own { Renewed::Landed } else { Renewed::Displaced })
    }

    /// Writes how the run ended, and goes on in the background if the store fails. Gives what the
    /// write found, if it was answered.
    pub(super) async fn write_ending(self: &Arc<Self>, ending: Ending) -> Option<Settled> {
        if self.engine.terms.recovers() && !matches!(ending, Ending::Done(_)) {
            Box::pin(self.serve_grace()).await;
        }
        let mut settlement = self.end(&ending);
        drop(ending);
        match self.settle(&mut settlement).await {
            Ok(settled) => {
                if settled == Settled::Displaced {
                    self.lose();
                }
                Some(settled)
            }
            Err(error) => {
                tracing::warn!(record_id = %self.id, error = &error as &dyn Error, "settling failed; retrying");
                self.settle_in_background(settlement);
                None
            }
        }
    }

    /// If the read fails, less of the grace counts, which is the safe side.
    async fn serve_grace(&self) {
        if self.ask(|hold, _| hold.is_serving_grace())
            && let Ok(Some(found)) = self.engine.read(self.id).await
        {
            self.ask(|hold, _| hold.serve_grace(&found));
        }
    }

    /// The time since the claim was sent.
    pub(super) fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// For a run whose last write has been decided.
    pub(super) fn stop_renewing(&self) {
        self.raise(Signal::Ended);
        self.raise(Signal::Settling);
        let watch = self.tenure.lock().watch.take();
        drop(watch);
    }

    /// Stops the renewals, and gives the last write.
    pub(super) fn end(&self, ending: &Ending) -> Settlement {
        self.stop_renewing();
        // A lock further in may have detached the handler, which must not outlive the grace.
        if self.engine.terms.recovers() && !matches!(ending, Ending::Done(_)) {
            self.raise(Signal::Stop);
        }
        // Only a record that is freed needs the time, and the clock is slow.
        let elapsed =
            if matches!(ending, Ending::Done(_)) { Duration::ZERO } else { self.started.elapsed() };
        let settlement = self.ask(|hold, terms| hold.settle(terms, ending, elapsed));
        if settlement.purpose == Purpose::Doubt {
            self.report_doubt();
        }
        settlement
    }

    fn report_doubt(&self) {
        if self.engine.terms.reconciler.is_some() {
            tracing::warn!(record_id = %self.id, "the run ended in doubt, and the reconciler will look it up");
        } else {
            tracing::error!(record_id = %self.id, "the run ended in doubt: it may have taken effect");
        }
        telemetry::count(telemetry::RUNS_IN_DOUBT);
    }

    /// Writes until the machine is content, or the store fails.
    pub(super) async fn settle(&self, settlement: &mut Settlement) -> Result<Settled, StoreError> {
        for _ in 0..MAX_TRIES {
            let settled = match self.engine.write(settlement.swap.clone()).await {
                Ok(written) => self.ask(|hold, terms| settlement.after(terms, hold, written)),
                Err(error) if error.kind() == StoreErrorKind::Full && self.shorten(settlement) => {
                    None
                }
                Err(error) => return Err(error),
            };
            let Some(settled) = settled else { continue };
            if settled == Settled::Displaced && settlement.purpose == Purpose::Effect {
                tracing::error!(record_id = %self.id, "the run is done, but another run has taken its record over");
            }
            self.wake_waiters();
            return Ok(settled);
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }

    pub(super) fn wake_waiters(&self) {
        let asked_for = || self.ask(|hold, _| (self.id, hold.submit().payload, hold.origin()));
        self.engine.shared.queues.wake(asked_for);
    }

    pub(super) fn settle_in_background(self: &Arc<Self>, settlement: Settlement) {
        // The write gets its answer only once the transaction has ended.
        let locks = if self.has(Signal::CommitUnanswered) { self.take_locks() } else { Vec::new() };
        let lease = Arc::clone(self);
        self.engine.shared.tasks.spawn(async move {
            let settled = lease.keep_settling(settlement).await;
            release(locks, lease.may_have_committed(settled)).await;
        });
    }

    /// `None` if it gave up.
    async fn keep_settling(&self, mut settlement: Settlement) -> Option<Settled> {
        let length = settlement.swap.write.value.len();
        let share = u32::try_from(length).unwrap_or(u32::MAX).min(RETRIED_BYTES);
        let room = (length > SMALL).then(|| self.engine.shared.retried.try_acquire_many(share));
        if let Some(Err(_)) = room {
            self.shorten(&mut settlement);
        }
        let give_up = Instant::now() + RETRY_FOR;
        let mut pause = FIRST_RETRY;
        let error = loop {
            // Withdrawals come in crowds from a store that is too slow, and must not keep it so.
            let turn = match settlement.purpose {
                Purpose::Withdrawal(_) => {
                    timeout_at(give_up, self.engine.shared.withdrawals.acquire()).await.ok()
                }
                _ => None,
            };
            match self.settle(&mut settlement).await {
                Ok(settled) => return Some(settled),
                Err(_) if Instant::now() < give_up => drop(turn),
                // It may be the size of the answer that the store cannot take in time.
                Err(_) if self.shorten(&mut settlement) => {}
                Err(error) => break error,
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        };
        tracing::error!(record_id = %self.id, error = &error as &dyn Error, "gave up settling the record");
        if matches!(self.mode(), Mode::Plain | Mode::Steps) && settlement.purpose != Purpose::Doubt
        {
            self.report_doubt();
        }
        None
    }

    fn shorten(&self, settlement: &mut Settlement) -> bool {
        let is_shorter = settlement.drop_answer();
        if is_shorter {
            tracing::warn!(record_id = %self.id, "the store has no room for the response");
        }
        is_shorter
    }

    /// Whether a run that did not succeed may have had an effect, given what its last write found.
    pub(super) fn may_have_committed(&self, settled: Option<Settled>) -> bool {
        matches!(settled, Some(Settled::DoneEarlier | Settled::Marked))
            || (self.has(Signal::CommitUnanswered) && settled != Some(Settled::AsAsked))
            || self.ask(|hold, _| hold.has_effect_begun() || !hold.is_covered())
    }

    /// Keeps these locks until this run's last write.
    pub(super) fn keep_locks(&self, mut shares: Vec<LockShare>) {
        if !shares.is_empty() {
            // Shares that come too late are dropped, after the mutex has been let go.
            self.tenure.lock().kept.iter_mut().for_each(|kept| kept.append(&mut shares));
        }
    }

    pub(super) fn kept_locks(&self) -> Vec<Arc<Self>> {
        self.tenure.lock().kept.iter().flatten().map(|share| Arc::clone(&share.lock)).collect()
    }

    pub(super) fn take_locks(&self) -> Vec<LockShare> {
        self.tenure.lock().kept.take().unwrap_or_default()
    }
}

impl Watched for Lease {
    /// Renews the lease and watches the time, until the run ends or passes `max_run`.
    fn keep(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            let upkeep = async {
                tokio::join!(self.notice_lapse(), self.renew());
                pending::<()>().await;
            };
            tokio::select! {
                biased;
                () = self.wait_for(Signal::Ended) => {}
                () = sleep_until(self.started + self.engine.terms.limits.max_run) => {
                    self.raise(Signal::Stop);
                }
                () = upkeep => {}
            }
        })
    }
}

#[derive(Default)]
struct Sharing {
    shares: usize,
    has_holder: bool,
    /// What the lock will be released with, as far as the shares that have ended say.
    ending: Option<Ending>,
}

/// Keeps a lock from being released until it ends or is dropped.
pub(super) struct LockShare {
    pub(super) lock: Arc<Lease>,
    sharer: Option<Sharer>,
}

pub(super) enum Sharer {
    /// The work that took the lock, with the ending that it would have now.
    Holder(Ending),
    /// Work that began under the lock, and can outlive its holder.
    Work,
    /// The transaction that the lock was taken in.
    Transaction { may_have_committed: bool },
}

impl LockShare {
    /// `None` if the lock has been released. A second holder can follow the first only while a
    /// single other share, its transaction's, keeps the lock.
    pub(super) fn new(lock: &Arc<Lease>, sharer: Sharer) -> Option<Self> {
        let mut tenure = lock.tenure.lock();
        let sharing = tenure.sharing.as_mut()?;
        if matches!(sharer, Sharer::Holder(_))
            && (sharing.shares > 1 || mem::replace(&mut sharing.has_holder, true))
        {
            return None;
        }
        sharing.shares += 1;
        lock.engine.shared.tasks.begin();
        Some(Self { lock: Arc::clone(lock), sharer: Some(sharer) })
    }

    pub(super) fn will_end_as(&mut self, ending: Ending) {
        self.sharer = Some(Sharer::Holder(ending));
    }

    /// Releases the lock, if this is its last share.
    pub(super) async fn end(mut self) {
        if let Some(ending) = self.leave() {
            self.lock.write_ending(ending).await;
        }
    }

    /// Gives the lock's ending, if this was its last share.
    fn leave(&mut self) -> Option<Ending> {
        let (sharer, mut tenure) = (self.sharer.take()?, self.lock.tenure.lock());
        let sharing = tenure.sharing.as_mut()?;
        sharing.has_holder &= !matches!(sharer, Sharer::Holder(_));
        sharing.ending = match (sharer, sharing.ending.take()) {
            (_, Some(Ending::Unknown)) => Some(Ending::Unknown),
            (Sharer::Holder(Ending::Failed), Some(earlier)) => Some(earlier),
            (Sharer::Holder(ending), _) => Some(ending),
            // The holder could not say whether this took effect, so the cooldown follows.
            (Sharer::Work, _) if !sharing.has_holder => Some(Ending::Unknown),
            // A success that was rolled back starts no cooldown, which would refuse its retry.
            (Sharer::Transaction { may_have_committed: false }, Some(_)) => Some(Ending::Failed),
            (_, ending) => ending,
        };
        sharing.shares -= 1;
        tenure.sharing.take_if(|sharing| sharing.shares == 0)?.ending
    }
}

impl Drop for LockShare {
    fn drop(&mut self) {
        if let Some(ending) = self.leave() {
            self.lock.settle_in_background(self.lock.end(&ending));
        }
        self.lock.engine.shared.tasks.finish();
    }
}

/// Ends a run's shares, the newest first.
pub(super) async fn release(shares: Vec<LockShare>, may_have_committed: bool) {
    for mut share in shares.into_iter().rev() {
        if let Some(sharer @ Sharer::Transaction { .. }) = &mut share.sharer {
            *sharer = Sharer::Transaction { may_have_committed };
        }
        share.end().await;
    }
}
