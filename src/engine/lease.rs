//! One owner's hold on a record: its renewals, and the signals that end it.

use std::error::Error;
use std::future::pending;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use super::bid::Bid;
use super::record::State;
use super::{Engine, Kind, Subject};
use crate::store::{Write, Written};
use crate::{RecordId, telemetry};

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Signal {
    /// The run is over, or is being settled.
    Ended = 1,
    /// Someone else may be running.
    Lost = 2,
    /// `max_run` has passed.
    Overrun = 4,
    /// An open transaction is the sign of life from here on.
    InTransaction = 8,
}

pub(super) struct Lease {
    pub(super) engine: Arc<Engine>,
    pub(super) id: RecordId,
    pub(super) bid: Bid,
    /// Its number with the watchdog, or zero until it is watched.
    pub(super) ticket: AtomicU64,
    /// The lease of a layer around this one.
    outer: Option<Arc<Lease>>,
    held: Mutex<Held>,
    signals: AtomicU8,
    signalled: Notify,
}

struct Held {
    /// The last value known to have landed.
    value: Bytes,
    /// When the last write that landed was sent.
    since: Instant,
}

impl Lease {
    /// `value` is the claim as it was sent.
    pub(super) fn new(
        engine: &Arc<Engine>,
        subject: &Subject,
        bid: Bid,
        value: Bytes,
    ) -> Arc<Self> {
        Arc::new(Self {
            engine: Arc::clone(engine),
            id: subject.id,
            ticket: AtomicU64::new(0),
            outer: subject.outer.as_ref().and_then(|attempt| attempt.lease.clone()),
            held: Mutex::new(Held { value, since: bid.started }),
            bid,
            signals: AtomicU8::new(0),
            signalled: Notify::new(),
        })
    }

    pub(super) fn value(&self) -> Bytes {
        self.held.lock().value.clone()
    }

    /// Carries on from `found` if it is this owner's pending value, whose reply was lost.
    pub(super) fn adopt(&self, found: &Bytes) -> bool {
        let pending = matches!(self.bid.own_state(found), Some(State::Pending { .. }));
        if pending {
            self.held.lock().value = found.clone();
        }
        pending
    }

    /// Counted from before the write was sent, less an allowance for the clocks' drift.
    pub(super) fn valid_until(&self) -> Instant {
        let drift = self.bid.lease / 100 + Duration::from_millis(2);
        self.held.lock().since + self.bid.lease.saturating_sub(drift)
    }

    pub(super) fn first_due(&self) -> Instant {
        self.bid.started + (self.bid.lease / 3).min(self.engine.terms.limits.max_run)
    }

    /// This lease and those around it, from the inside out.
    pub(super) fn with_outer(&self) -> impl Iterator<Item = &Self> {
        iter::successors(Some(self), |lease| lease.outer.as_deref())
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

    async fn wait_for(&self, signal: Signal) {
        loop {
            let signalled = self.signalled.notified();
            if self.has(signal) {
                return;
            }
            signalled.await;
        }
    }

    /// Waits until this lease, or one around it, has the signal.
    pub(super) async fn wait_for_any(&self, signal: Signal) {
        if self.outer.is_none() {
            return self.wait_for(signal).await;
        }
        select_all(self.with_outer().map(|lease| Box::pin(lease.wait_for(signal)))).await;
    }

    pub(super) fn lose(&self) {
        if self.raise(Signal::Lost) {
            tracing::warn!(record_id = %self.id, "the lease was lost before the run ended");
            telemetry::count(telemetry::LEASES_LOST);
        }
    }

    /// Asks the clock too, since a process that was paused hears from no timer at first.
    pub(super) fn is_lost(&self) -> bool {
        let can_lapse = !self.bid.submit.transactional && !self.has(Signal::Ended);
        if can_lapse && Instant::now() >= self.valid_until() {
            self.lose();
        }
        self.has(Signal::Lost)
    }

    /// Renews the lease and watches the time, until the run ends or overruns.
    pub(super) async fn keep(self: Arc<Self>) {
        let upkeep = async {
            tokio::join!(self.notice_lapse(), self.renew());
            pending::<()>().await;
        };
        tokio::select! {
            biased;
            () = self.wait_for(Signal::Ended) => {}
            () = sleep_until(self.bid.started + self.engine.terms.limits.max_run) => {
                self.raise(Signal::Overrun);
            }
            () = upkeep => {}
        }
    }

    async fn notice_lapse(&self) {
        while !self.bid.submit.transactional && !self.has(Signal::Ended) && !self.is_lost() {
            sleep_until(self.valid_until()).await;
        }
    }

    /// Goes on past a lapse: the record is this owner's until someone displaces it.
    async fn renew(&self) {
        let mut renewals = 0_u32;
        while !self.has(Signal::InTransaction) {
            // Nobody takes a lock over by its value, and a quorum's servers must agree on it.
            if self.engine.kind() != Kind::Lock {
                renewals = renewals.wrapping_add(1);
            }
            let value = self.bid.pending_value(renewals);
            let write = Write::new(self.id, value.clone(), self.bid.pending_lifetime());
            let sent = Instant::now();
            match self.engine.swap(self.value(), write).await {
                Ok(Written::Applied) => {
                    *self.held.lock() = Held { value, since: sent };
                    sleep_until(sent + self.bid.lease / 3).await;
                }
                // The write that landed is of unknown age, so renew again.
                Ok(Written::Found(found)) if self.adopt(&found) => {
                    sleep(self.bid.lease / 100).await
                }
                Ok(_) if self.has(Signal::Ended) || self.has(Signal::InTransaction) => return,
                Ok(_) => return self.lose(),
                Err(error) => {
                    tracing::warn!(record_id = %self.id, error = &error as &dyn Error, "a renewal failed");
                    sleep(self.bid.lease / 12).await;
                }
            }
        }
    }
}
