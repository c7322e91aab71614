//! Work that outlives its caller, and the count that `drain` and `max_detached` go by.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};
use tracing::Instrument;

use crate::telemetry::{self, Trace};

#[derive(Default)]
pub(crate) struct Tasks {
    /// Runs and tasks. One count, so that work passing between them is never missed.
    unfinished: AtomicUsize,
    detached: AtomicUsize,
    draining: AtomicUsize,
    idle: Notify,
}

impl Tasks {
    pub(crate) fn detached(&self) -> usize {
        self.detached.load(Relaxed)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.unfinished.load(SeqCst) == 0
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.draining.load(SeqCst) > 0
    }

    pub(super) fn begin(&self) {
        self.unfinished.fetch_add(1, SeqCst);
    }

    pub(super) fn finish(&self) {
        if self.unfinished.fetch_sub(1, SeqCst) == 1 && self.is_draining() {
            self.idle.notify_waiters();
        }
    }

    /// The caller bounds its time. With no runtime it is dropped, as in a crash.
    pub(crate) fn spawn(self: &Arc<Self>, work: impl Future<Output = ()> + Send + 'static) {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        self.begin();
        self.detached.fetch_add(1, Relaxed);
        telemetry::step(telemetry::DETACHED_TASKS, 1.0);
        let task = Task(Arc::clone(self));
        runtime.spawn(work.map(|()| drop(task)).in_current_span());
    }

    /// Starts `work` at once, and lets it end even if the caller does not wait for it.
    pub(crate) fn shield<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        self: &Arc<Self>,
        work: F,
    ) -> oneshot::Receiver<T> {
        let (done, result) = oneshot::channel();
        self.spawn(work.map(|output| drop(done.send(output))));
        result
    }

    pub(crate) async fn drain(&self) {
        self.draining.fetch_add(1, SeqCst);
        let _draining = Draining(self);
        loop {
            let idle = self.idle.notified();
            if self.is_idle() {
                return;
            }
            idle.await;
        }
    }
}

struct Draining<'a>(&'a Tasks);

impl Drop for Draining<'_> {
    fn drop(&mut self) {
        self.0.draining.fetch_sub(1, Relaxed);
    }
}

struct Task(Arc<Tasks>);

impl Drop for Task {
    fn drop(&mut self) {
        telemetry::step(telemetry::DETACHED_TASKS, -1.0);
        self.0.detached.fetch_sub(1, Relaxed);
        self.0.finish();
    }
}

/// What [`Detachable`] work and its caller know of each other. The two never run at the same time.
pub(crate) struct Caller {
    /// Its span is entered whenever the work is polled, before and after it is detached.
    pub(crate) trace: Trace,
    /// A claim is on its way or held, so the work must go on whatever the caller does.
    claiming: AtomicBool,
    has_left: AtomicBool,
}

impl Caller {
    pub(super) fn set_claiming(&self, claiming: bool) {
        self.claiming.store(claiming, Relaxed);
    }

    pub(super) fn has_left(&self) -> bool {
        self.has_left.load(Relaxed)
    }
}

/// A future that moves to a task of its own if its caller leaves once a claim is sent.
pub(crate) struct Detachable<T: 'static> {
    work: Option<BoxFuture<'static, T>>,
    caller: Arc<Caller>,
    tasks: Arc<Tasks>,
}

impl<T> Detachable<T> {
    pub(crate) fn new<F: Future<Output = T> + Send + 'static>(
        layer: &'static str,
        tasks: &Arc<Tasks>,
        work: impl FnOnce(Arc<Caller>) -> F,
    ) -> Self {
        let trace = Trace::new(layer);
        let caller = Arc::new(Caller { trace, claiming: false.into(), has_left: false.into() });
        Self { work: Some(Box::pin(work(Arc::clone(&caller)))), caller, tasks: Arc::clone(tasks) }
    }
}

impl<T> Future for Detachable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out, so that work which ends or panics is not spawned afterwards.
        let Some(mut work) = self.work.take() else {
            return Poll::Pending;
        };
        let poll = self.caller.trace.span.in_scope(|| work.as_mut().poll(cx));
        if poll.is_pending() {
            self.work = Some(work);
        }
        poll
    }
}

impl<T> Drop for Detachable<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && self.caller.claiming.load(Relaxed)
        {
            self.caller.has_left.store(true, Relaxed);
            self.tasks.spawn(work.map(drop).instrument(self.caller.trace.span.clone()));
        }
    }
}
