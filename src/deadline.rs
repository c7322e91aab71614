//! A timeout that costs nothing for work that is ready at once.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::time::{Sleep, sleep};

/// Starts its timer when it is first polled.
pub(crate) struct Deadline {
    limit: Duration,
    /// Boxed, since this sits in every request's future, and copying those is a large cost.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Deadline {
    pub(crate) fn after(limit: Duration) -> Self {
        Self { limit, timer: None }
    }

    /// Passes the work's own `poll` on, unless that is pending and the time is up.
    pub(crate) fn check<T>(&mut self, poll: Poll<T>, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        if poll.is_ready() {
            return poll.map(Ok);
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(self.limit)));
        // Work that uses up the task's budget each time must not keep the timer from being seen.
        Pin::new(&mut unconstrained(timer)).poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}
