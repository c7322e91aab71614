//! A background task of which one copy runs on each runtime that asks for it.

use std::sync::Arc;

use tokio::runtime::{Handle, Id};

use crate::sync::RwLock;

/// Started on first use, since stores and layers can be built before a runtime exists. Each runtime
/// has its own copy, because another one may be dropped, or left idle with nothing to show it.
#[derive(Debug, Default)]
pub(crate) struct Upkeep {
    runtimes: Arc<RwLock<Vec<Id>>>,
}

impl Upkeep {
    pub(crate) fn ensure_running<F>(&self, start: impl FnOnce() -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        let id = runtime.id();
        if self.runtimes.read().contains(&id) {
            return;
        }
        let mut runtimes = self.runtimes.write();
        if runtimes.contains(&id) {
            return;
        }
        runtimes.push(id);
        drop(runtimes);
        let running = Running { runtimes: Arc::clone(&self.runtimes), id };
        let work = start();
        runtime.spawn(async move {
            let _running = running;
            work.await;
        });
    }
}

struct Running {
    runtimes: Arc<RwLock<Vec<Id>>>,
    id: Id,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.runtimes.write().retain(|id| *id != self.id);
    }
}
