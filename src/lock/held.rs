//! The locks of one call to `run`, which are released however that call ends.

use std::mem;
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::engine::{Ending, Run};

/// Each lock has the ending that it would be released with now.
#[derive(Default)]
pub(super) struct Held(pub(super) Vec<(Run, Ending)>);

impl Held {
    pub(super) fn will_end(&mut self, ending: impl Fn() -> Ending) {
        self.0.iter_mut().for_each(|lock| lock.1 = ending());
    }

    pub(super) async fn release(mut self) {
        if let Some(released) = self.begin_release() {
            let _ = released.await;
        }
    }

    /// In a task, so that a caller who leaves meanwhile does not keep the user out for a lease.
    fn begin_release(&mut self) -> Option<oneshot::Receiver<()>> {
        let locks = mem::take(&mut self.0);
        let tasks = Arc::clone(&locks.first()?.0.engine().shared.tasks);
        let (done, released) = oneshot::channel();
        tasks.spawn(async move {
            for (run, ending) in locks.into_iter().rev() {
                run.settle(ending).await;
            }
            drop(done);
        });
        Some(released)
    }
}

/// A run that is merely dropped would not wait for the transaction around it.
impl Drop for Held {
    fn drop(&mut self) {
        self.begin_release();
    }
}
