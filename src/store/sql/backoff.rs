//! When to try a statement again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::store::{StoreError, StoreErrorKind};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
/// Callers usually have a shorter deadline of their own.
const PATIENCE: Duration = Duration::from_secs(5);

/// Growing pauses between tries, during which no connection is held.
#[derive(Default)]
pub(super) struct Backoff {
    /// The next pause, and when to give up. Unset until a try has failed.
    state: Option<(Duration, Instant)>,
}

impl Backoff {
    pub(super) async fn pause(&mut self) -> Result<(), StoreError> {
        let Some((pause, deadline)) = &mut self.state else {
            // Whoever won the race has usually finished, so the first retry is at once.
            self.state = Some((FIRST_PAUSE, Instant::now() + PATIENCE));
            return Ok(());
        };
        if Instant::now() >= *deadline {
            let message = "another transaction keeps the record locked";
            return Err(StoreError::new(StoreErrorKind::Refused, message));
        }
        let jittered = pause.mul_f32(rand::random_range(0.5..1.0));
        *pause = LONGEST_PAUSE.min(*pause * 2);
        sleep(jittered).await;
        Ok(())
    }
}
