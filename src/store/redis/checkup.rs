//! The questions that one connection keeps asking its server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::TryFutureExt;
use redis::{Cmd, Value};

use super::failure::{self, refused_by};
use super::info::{Question, ServerInfo};
use super::watch::{Occasion, ServerWatch};
use crate::store::{StoreError, millis};

/// The time between two checkups.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(400);
/// `INFO` costs the server more than the canary does, so it is asked less often.
const INFO_PAUSE: Duration = Duration::from_secs(1);
/// How long the server's answers are trusted.
const ANSWERS_LAST: Duration = Duration::from_secs(3);

pub(super) struct Checkup {
    pub(super) watch: Arc<ServerWatch>,
    questions: Vec<Question>,
    /// False for a cluster's node, which redirects writes when it is a replica.
    needs_primary: bool,
    start: Instant,
    /// When the questions were last answered, in milliseconds after `start`. Zero until they are.
    answered: AtomicU64,
}

impl Checkup {
    pub(super) fn new(
        watch: Arc<ServerWatch>,
        questions: Vec<Question>,
        needs_primary: bool,
    ) -> Self {
        Self { watch, questions, needs_primary, start: Instant::now(), answered: 0.into() }
    }

    /// The heartbeat keeps this false, unless the runtime has been idle or the process paused.
    pub(super) fn is_overdue(&self) -> bool {
        self.is_older_than(ANSWERS_LAST)
    }

    fn is_older_than(&self, age: Duration) -> bool {
        self.start.elapsed() > Duration::from_millis(self.answered.load(Ordering::Relaxed)) + age
    }

    /// Asks what is due by way of `send`, and tells the watch. An error refuses the call that waits
    /// for the checkup, and is [unfit](failure::is_unfit) if the server has become a replica.
    pub(super) async fn run<F>(
        &self,
        occasion: Occasion,
        send: impl Fn(Cmd) -> F,
    ) -> Result<(), StoreError>
    where
        F: Future<Output = Result<Value, StoreError>>,
    {
        let send = |command| send(command).map_err(|error| refused_by(error.to_string(), error));
        let asked = millis(self.start.elapsed()).max(1);
        // The server may have been a replica since the store last asked it.
        let is_first = occasion == Occasion::Routine && self.answered.load(Ordering::Relaxed) == 0;
        let occasion = if is_first { Occasion::FirstConnection } else { occasion };
        let asks_questions = occasion != Occasion::Routine || self.is_older_than(INFO_PAUSE);
        if asks_questions {
            let mut info = ServerInfo::default();
            for &question in &self.questions {
                let reply = send(question.command()).await?;
                if ["LOADING", "BUSY"].iter().any(|code| failure::has_code(&reply, code)) {
                    return Err(failure::of_reply(reply));
                }
                info.read(question, &reply);
            }
            match info.is_replica {
                Some(true) if self.needs_primary => return Err(failure::replica()),
                None if self.needs_primary => self.watch.warn_of_hidden_role(),
                _ => {}
            }
            self.watch.note_info(&info, occasion);
        }
        if self.watch.settings.has_canary {
            self.watch.raise_canary(&send).await?;
        }
        if asks_questions {
            self.answered.fetch_max(asked, Ordering::Relaxed);
        }
        Ok(())
    }
}
