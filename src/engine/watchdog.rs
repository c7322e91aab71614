//! One timer for all runs, so that a run which ends before its first renewal costs no task.
//!
//! It lives in a task of its own, and so goes on when nobody polls the handler.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tracing::{Instrument, Span};

use super::lease::Lease;
use crate::upkeep::Upkeep;

#[derive(Default)]
pub(super) struct Watchdog {
    clock: Arc<Clock>,
    upkeep: Upkeep,
}

#[derive(Default)]
struct Clock {
    schedule: Mutex<Schedule>,
    changed: Notify,
}

#[derive(Default)]
struct Schedule {
    /// By when they are due, and then in order of arrival.
    leases: BTreeMap<(Instant, u64), (Arc<Lease>, Span)>,
    last_ticket: u64,
    /// When the task next wakes by itself.
    alarm: Option<Instant>,
    closed: bool,
}

impl Watchdog {
    pub(super) fn watch(&self, lease: &Arc<Lease>) {
        let due = lease.first_due();
        let watched = (Arc::clone(lease), Span::current());
        let mut schedule = self.clock.schedule.lock();
        schedule.last_ticket += 1;
        let ticket = schedule.last_ticket;
        lease.ticket.store(ticket, Relaxed);
        schedule.leases.insert((due, ticket), watched);
        if schedule.alarm.is_none_or(|alarm| due < alarm) {
            schedule.alarm = Some(due);
            self.clock.changed.notify_one();
        }
        drop(schedule);
        self.upkeep.ensure_running(|| start_keepers(Arc::clone(&self.clock)));
    }

    pub(super) fn forget(&self, lease: &Lease) {
        let key = (lease.first_due(), lease.ticket.load(Relaxed));
        let watched = self.clock.schedule.lock().leases.remove(&key);
        drop(watched);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.clock.schedule.lock().closed = true;
        self.clock.changed.notify_one();
    }
}

async fn start_keepers(clock: Arc<Clock>) {
    loop {
        let (due, alarm) = {
            let mut schedule = clock.schedule.lock();
            if schedule.closed {
                return;
            }
            let now = Instant::now();
            let due: Vec<_> = schedule.leases.extract_if(..=(now, u64::MAX), |_, _| true).collect();
            // An alarm outlives the run that set it, or every short run would wake this task.
            let first = schedule.leases.first_key_value().map(|((first, _), _)| *first);
            schedule.alarm = schedule.alarm.filter(|alarm| *alarm > now).or(first);
            (due, schedule.alarm)
        };
        for (_, (lease, span)) in due {
            tokio::spawn(lease.keep().instrument(span));
        }
        match alarm {
            Some(alarm) => drop(timeout_at(alarm, clock.changed.notified()).await),
            None => clock.changed.notified().await,
        }
    }
}
