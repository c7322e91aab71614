//! A future that moves to a task of its own if its caller leaves once a claim is sent.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::Shared;
use crate::telemetry::Trace;

/// Ties work to its caller. The two never run at the same time.
pub(crate) struct Tether {
    /// Its span is entered whenever the work is polled, before and after it is detached.
    pub(crate) trace: Trace,
    /// A claim is on its way or held, so the work must go on whatever the caller does.
    claiming: AtomicBool,
    abandoned: AtomicBool,
}

impl Tether {
    pub(super) fn set_claiming(&self, claiming: bool) {
        self.claiming.store(claiming, Relaxed);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.abandoned.load(Relaxed)
    }
}

pub(crate) struct Detachable<T: 'static> {
    work: Option<BoxFuture<'static, T>>,
    tether: Arc<Tether>,
    shared: Arc<Shared>,
}

impl<T> Detachable<T> {
    pub(crate) fn new<F>(
        layer: &'static str,
        shared: &Arc<Shared>,
        work: impl FnOnce(Arc<Tether>) -> F,
    ) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let tether = Arc::new(Tether {
            trace: Trace::new(layer),
            claiming: false.into(),
            abandoned: false.into(),
        });
        let work = Box::pin(work(Arc::clone(&tether)));
        Self { work: Some(work), tether, shared: Arc::clone(shared) }
    }
}

impl<T> Future for Detachable<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        // Taken out, so that work which ends or panics is not spawned afterwards.
        let Some(mut work) = self.work.take() else {
            return Poll::Pending;
        };
        let poll = self.tether.trace.span.in_scope(|| work.as_mut().poll(cx));
        if poll.is_pending() {
            self.work = Some(work);
        }
        poll
    }
}

impl<T> Drop for Detachable<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take()
            && self.tether.claiming.load(Relaxed)
        {
            self.tether.abandoned.store(true, Relaxed);
            self.shared.background.spawn(work.map(drop).instrument(self.tether.trace.span.clone()));
        }
    }
}
