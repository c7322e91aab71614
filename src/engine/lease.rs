//! One owner's time on a record: its renewals, and the signals that end it.

use std::error::Error;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};
use std::time::Duration;
use std::{iter, mem};

use futures_util::future::{BoxFuture, select_all};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::machine::{Hold, Renewed, Swap};
use super::record::Submit;
use super::shared::Engine;
use super::terms::Kind;
use super::watchdog::Watched;
use crate::store::StoreError;
use crate::sync::Mutex;
use crate::{RecordId, telemetry};

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Signal {
    /// The run is over, or is being settled.
    Ended = 1,
    /// Someone else may be running.
    Lost = 2,
    /// The run must be dropped.
    Stop = 4,
    /// An open transaction is the sign of life.
    InTransaction = 8,
    /// A commit may yet land, so this lock, or one in this submit, must not let the next holder in.
    CommitUnanswered = 16,
}

pub(crate) struct Lease {
    pub(crate) engine: Arc<Engine>,
    pub(crate) id: RecordId,
    /// As it was claimed.
    pub(super) submit: Submit,
    pub(super) length: Duration,
    pub(super) started: Instant,
    /// The lease of a layer around this one.
    outer: Option<Arc<Lease>>,
    pub(crate) hold: Mutex<Hold>,
    /// When the last write that landed was sent.
    renewed: Mutex<Instant>,
    signals: AtomicU8,
    /// For a lock, the jobs and handlers that began under it and have not ended.
    keepers: AtomicU32,
    signalled: Notify,
}

/// Keeps a lock from being released until it is dropped.
pub(crate) struct KeptLock(Arc<Lease>);

impl KeptLock {
    pub(crate) fn new(lock: &Arc<Lease>) -> Self {
        lock.keepers.fetch_add(1, Ordering::AcqRel);
        Self(Arc::clone(lock))
    }
}

impl Drop for KeptLock {
    fn drop(&mut self) {
        self.0.keepers.fetch_sub(1, Ordering::AcqRel);
        self.0.signalled.notify_waiters();
    }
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
        outer: Option<Arc<Self>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            id: hold.id,
            submit: hold.submit,
            length: hold.lease,
            started,
            outer,
            hold: Mutex::new(hold),
            renewed: Mutex::new(started),
            signals: AtomicU8::new(0),
            keepers: AtomicU32::new(0),
            signalled: Notify::new(),
        })
    }

    /// This lease and those around it, from the inside out. Of submits it gives only the first,
    /// since a job has its own effects and its own end, and shares only the locks of its caller.
    pub(super) fn with_outer(&self) -> impl Iterator<Item = &Self> {
        let mut has_met_submit = false;
        iter::successors(Some(self), |lease| lease.outer.as_deref())
            .filter(move |lease| lease.is_lock() || !mem::replace(&mut has_met_submit, true))
    }

    pub(super) fn is_lock(&self) -> bool {
        self.engine.terms.kind == Kind::Lock
    }

    /// The lease of the submit that this one is, or is inside of.
    pub(super) fn of_submit(self: &Arc<Self>) -> Option<&Arc<Self>> {
        iter::successors(Some(self), |lease| lease.outer.as_ref()).find(|lease| !lease.is_lock())
    }

    /// The leases of the locks that this one is, or is inside of, from the inside out.
    pub(crate) fn locks(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        iter::successors(Some(self), |lease| lease.outer.as_ref()).filter(|lease| lease.is_lock())
    }

    pub(crate) fn holds(&self, id: RecordId) -> bool {
        self.id == id && !self.has(Signal::Ended)
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.keepers.load(Ordering::Acquire) > 0
    }

    pub(super) fn has(&self, signal: Signal) -> bool {
        self.signals.load(Ordering::Acquire) & signal as u8 != 0
    }

    /// Returns whether the signal is new.
    pub(super) fn raise(&self, signal: Signal) -> bool {
        let before = self.signals.fetch_or(signal as u8, Ordering::AcqRel);
        self.signalled.notify_waiters();
        before & signal as u8 == 0
    }

    pub(super) fn lower(&self, signal: Signal) {
        self.signals.fetch_and(!(signal as u8), Ordering::AcqRel);
    }

    pub(super) async fn wait_until(&self, is_due: impl Fn(&Self) -> bool) {
        loop {
            let signalled = self.signalled.notified();
            if is_due(self) {
                return;
            }
            signalled.await;
        }
    }

    fn wait_for(&self, signal: Signal) -> impl Future<Output = ()> {
        self.wait_until(move |lease| lease.has(signal))
    }

    /// Waits until this lease, or one around it, has the signal.
    pub(super) async fn wait_for_any(&self, signal: Signal) {
        if self.outer.is_none() {
            return self.wait_for(signal).await;
        }
        select_all(self.with_outer().map(|lease| Box::pin(lease.wait_for(signal)))).await;
    }

    /// Keeps the locks around this lease from being released before its commit has landed.
    pub(super) fn warn_outer_of_commit(&self) {
        for outer in self.with_outer().skip(1) {
            outer.raise(Signal::CommitUnanswered);
        }
    }

    /// Whether this is a lock whose release could come before a commit that it guards.
    pub(super) fn guards_unanswered_commit(self: &Arc<Self>) -> bool {
        let mut leases = iter::once(self).chain(self.of_submit());
        self.is_lock() && leases.any(|lease| lease.has(Signal::CommitUnanswered))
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
        let can_lapse = !self.submit.transactional
            && !self.has(Signal::Ended)
            && !self.has(Signal::InTransaction);
        can_lapse.then(|| valid_until(*self.renewed.lock(), self.length))
    }

    /// Asks the clock too, since a process that was paused hears from no timer at first.
    pub(super) fn is_lost(&self) -> bool {
        if self.lapse().is_some_and(|lapse| Instant::now() >= lapse) {
            self.lose();
        }
        self.has(Signal::Lost)
    }

    /// Whether this lease, or one around it, is lost and its run may not go on.
    pub(super) fn must_stop(&self) -> bool {
        self.with_outer().any(|lease| lease.engine.terms.recovers() && lease.is_lost())
    }

    /// Sends a pending value, which starts the lease again if it lands durably.
    pub(super) async fn send(&self, swap: Swap) -> Result<Renewed, StoreError> {
        let (sent, is_durable) = (Instant::now(), swap.write.upholds_run);
        let written = self.engine.write(swap.clone()).await?;
        let renewed = self.hold.lock().after_renewal(swap, written);
        if is_durable && matches!(renewed, Renewed::Landed) {
            self.renewed_at(sent);
        }
        Ok(renewed)
    }

    pub(super) fn renewed_at(&self, sent: Instant) {
        let mut renewed = self.renewed.lock();
        *renewed = sent.max(*renewed);
    }

    async fn notice_lapse(&self) {
        while !self.submit.transactional && !self.is_lost() {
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
            let (mut swap, sent) = (self.hold.lock().renew(&self.engine.terms), Instant::now());
            // A primary that is cut off would go on renewing a lease that lapses on its successor.
            swap.write.upholds_run = true;
            match self.send(swap).await {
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
