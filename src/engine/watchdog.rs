//! One timer for a thread's runs, so that a run which ends before its first renewal costs no task.
//!
//! The timer is a task of the run's own runtime, so it goes on when nobody polls the handler, and
//! no other runtime's state matters.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::runtime::{self, Handle};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tracing::{Instrument, Span};

use crate::sync::Mutex;

thread_local! {
    static CURRENT: RefCell<Option<(runtime::Id, Arc<Watchdog>)>> = const { RefCell::new(None) };
}

/// What needs a task of its own once it has lasted long enough.
pub(super) trait Watched: Send + Sync {
    fn keep(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

#[derive(Default)]
struct Watchdog {
    schedule: Mutex<Schedule>,
    changed: Notify,
}

#[derive(Default)]
struct Schedule {
    /// By when they are due, and then in order of arrival.
    watched: BTreeMap<(Instant, u64), (Arc<dyn Watched>, Span)>,
    arrivals: u64,
    /// When the task next wakes by itself. `None` while there is no task.
    alarm: Option<Instant>,
}

/// Stops the watch when it is dropped.
pub(super) struct Watch(Arc<Watchdog>, (Instant, u64));

/// With no runtime there is nothing to run a timer.
pub(super) fn watch(watched: Arc<dyn Watched>, due: Instant) -> Option<Watch> {
    let runtime = Handle::try_current().ok()?;
    let of_this_thread = CURRENT.try_with(|current| {
        let mut current = current.borrow_mut();
        current.take_if(|(id, _)| *id != runtime.id());
        Arc::clone(&current.get_or_insert_with(|| (runtime.id(), Arc::default())).1)
    });
    let watchdog = of_this_thread.unwrap_or_default();

    let watched = (watched, Span::current());
    let mut schedule = watchdog.schedule.lock();
    schedule.arrivals += 1;
    let key = (due, schedule.arrivals);
    schedule.watched.insert(key, watched);
    let alarm = schedule.alarm;
    schedule.alarm = Some(alarm.map_or(due, |alarm| alarm.min(due)));
    drop(schedule);
    match alarm {
        None => drop(runtime.spawn(start_keepers(Arc::clone(&watchdog)))),
        Some(alarm) if due < alarm => watchdog.changed.notify_one(),
        Some(_) => {}
    }
    Some(Watch(watchdog, key))
}

impl Drop for Watch {
    fn drop(&mut self) {
        let watched = self.0.schedule.lock().watched.remove(&self.1);
        drop(watched);
    }
}

async fn start_keepers(watchdog: Arc<Watchdog>) {
    loop {
        let (due, alarm) = {
            let mut schedule = watchdog.schedule.lock();
            let now = Instant::now();
            let due: Vec<_> =
                schedule.watched.extract_if(..=(now, u64::MAX), |_, _| true).collect();
            // An alarm outlives the run that set it, or every short run would start this task.
            let first = schedule.watched.first_key_value().map(|((first, _), _)| *first);
            schedule.alarm = schedule.alarm.filter(|alarm| *alarm > now).or(first);
            (due, schedule.alarm)
        };
        for (_, (watched, span)) in due {
            tokio::spawn(watched.keep().instrument(span));
        }
        let Some(alarm) = alarm else { return };
        let _ = timeout_at(alarm, watchdog.changed.notified()).await;
    }
}
