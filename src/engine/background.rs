//! Counts the work that `drain` waits for, and the tasks among it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tracing::Instrument;

use crate::telemetry;

#[derive(Default)]
pub(super) struct Background {
    /// Open claims and tasks. One count, so that work passing between them is never missed.
    unfinished: AtomicUsize,
    tasks: AtomicUsize,
    idle: Notify,
}

impl Background {
    pub(super) fn tasks(&self) -> usize {
        self.tasks.load(Ordering::Relaxed)
    }

    pub(super) fn begin(&self) {
        self.unfinished.fetch_add(1, Ordering::AcqRel);
    }

    pub(super) fn finish(&self) {
        if self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.idle.notify_waiters();
        }
    }

    /// With no runtime the work is dropped, and its record is left as after a crash.
    pub(super) fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        self.begin();
        self.tasks.fetch_add(1, Ordering::Relaxed);
        telemetry::step(telemetry::DETACHED_TASKS, 1.0);
        let task = Task(Arc::clone(self));
        let work = async move {
            let _task = task;
            work.await;
        };
        runtime.spawn(work.in_current_span());
    }

    pub(super) async fn drain(&self) {
        loop {
            let idle = self.idle.notified();
            if self.unfinished.load(Ordering::Acquire) == 0 {
                return;
            }
            idle.await;
        }
    }
}

struct Task(Arc<Background>);

impl Drop for Task {
    fn drop(&mut self) {
        telemetry::step(telemetry::DETACHED_TASKS, -1.0);
        self.0.tasks.fetch_sub(1, Ordering::Relaxed);
        self.0.finish();
    }
}
