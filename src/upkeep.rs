//! A background task of which at most one copy runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::runtime::Handle;

/// Started on first use, since stores and layers can be built before a runtime exists, and
/// started again if the runtime that it ran on has gone.
#[derive(Debug, Default)]
pub(crate) struct Upkeep {
    running: Arc<AtomicBool>,
}

impl Upkeep {
    pub(crate) fn ensure_running<F>(&self, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if self.running.load(Ordering::Relaxed) {
            return;
        }
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        if self.running.swap(true, Ordering::AcqRel) {
            return;
        }
        let running = Running(Arc::clone(&self.running));
        let work = start();
        runtime.spawn(async move {
            let _running = running;
            work.await;
        });
    }
}

struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Release);
    }
}
