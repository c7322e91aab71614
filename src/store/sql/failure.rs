//! What a driver's error says about a write, and when to try again.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::dialect::Dialect;
use super::table::Table;
use crate::store::{StoreError, StoreErrorKind};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(64);
/// Callers usually have a shorter deadline of their own.
const PATIENCE: Duration = Duration::from_secs(5);

/// The meaning of an error. All but `Unknown` say that the statement changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// A deadlock, a lock timeout or a serialization failure, which a retry can get past.
    Conflict,
    /// The transaction was rolled back or aborted before this statement.
    TransactionGone,
    MissingTable,
    Full,
    Rejected,
    Unknown,
}

impl Fault {
    pub(super) fn of<D: Dialect>(error: &sqlx::Error) -> Self {
        error.as_database_error().map_or(Self::Unknown, D::fault)
    }
}

pub(super) const TRANSACTION_GONE: &str = "the transaction ended before its commit: the handler \
    went on after a deadlock or a failed statement, or ended the transaction itself";

/// The error of a statement that was sent.
pub(super) fn failed<D: Dialect>(table: &Table, error: sqlx::Error) -> StoreError {
    use StoreErrorKind::{Full, Refused, Uncertain};
    let name = D::NAME;
    let (kind, message) = match Fault::of::<D>(&error) {
        Fault::Conflict => (Refused, format!("{name} met a conflict with another transaction")),
        Fault::TransactionGone => (Refused, TRANSACTION_GONE.to_owned()),
        Fault::MissingTable => {
            let cure = "call the store's `migrate()` at start-up, or apply its `schema()`";
            (Refused, format!("{name} has no table `{table}`: {cure}"))
        }
        Fault::Full => (Full, format!("{name} has no room for the record")),
        Fault::Rejected => (Refused, format!("{name} turned the statement down")),
        Fault::Unknown => (Uncertain, format!("a call to {name} failed")),
    };
    StoreError::with_source(kind, message, error)
}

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
