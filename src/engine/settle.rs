//! An owner's last write: how its run ended, or that its claim never ran.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::Kind;
use super::lease::{Lease, Signal};
use super::record::{Record, State, Submit};
use crate::store::{StoreError, StoreErrorKind, Write, Written, millis};
use crate::telemetry;

/// How long a write is retried in the background. Then the record is left as after a crash.
const RETRY_FOR: Duration = Duration::from_mins(5);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
/// Room for a few late writes of this owner's to land between the steps.
const MAX_STEPS: usize = 8;

/// How a run ended.
pub(crate) enum Ending {
    Done(Answer),
    Failed,
    Unknown,
}

/// What duplicates of a finished run get.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) bytes: Vec<u8>,
    /// The start of `bytes` that is stored if there is no room for the whole.
    pub(crate) brief: usize,
}

#[derive(Clone)]
pub(super) struct Settlement {
    lease: Arc<Lease>,
    pub(super) write: Write,
    /// The length of the value with a brief answer.
    brief: usize,
    /// The write is worth making even if the store has lost the claim, or has yet to see it.
    insert_if_absent: bool,
    /// What a withdrawn claim was to replace, and still may.
    replaced: Option<Bytes>,
    /// The run's doubt is in the log already.
    reported: bool,
}

impl Lease {
    /// Stops the renewals.
    pub(super) fn end(&self) {
        self.raise(Signal::Ended);
        self.engine.shared.watchdog.forget(self);
    }

    pub(super) fn settlement(self: &Arc<Self>, ending: &Ending) -> Settlement {
        let (kind, retention) = (self.engine.kind(), self.engine.terms.retention);
        let free = State::Free { series: self.bid.submit.series };
        let submit = Submit { retention_ms: millis(retention), ..self.bid.submit };
        let (state, ttl) = match (ending, kind) {
            (Ending::Failed, Kind::Lock) => (free, Duration::ZERO),
            (Ending::Done(_), _) | (Ending::Unknown, Kind::Lock) => {
                (State::Done { payload: submit.payload }, retention)
            }
            (Ending::Unknown, _) if !submit.transactional => (State::InDoubt { submit }, retention),
            _ if submit.doubtful => (State::InDoubt { submit }, retention),
            (_, Kind::Token) => {
                (free, self.bid.free_for.saturating_sub(self.bid.started.elapsed()))
            }
            _ => (free, self.bid.free_for),
        };
        let (answer, dispensable) = match ending {
            Ending::Done(answer) => (&answer.bytes[..], answer.bytes.len() - answer.brief),
            _ => (&[][..], 0),
        };
        let value = Record { owner: self.bid.owner, state }.encode(answer);
        Settlement {
            lease: Arc::clone(self),
            brief: value.len().saturating_sub(dispensable),
            insert_if_absent: state != free && !ttl.is_zero(),
            write: Write::new(self.id, value, ttl),
            replaced: None,
            reported: matches!(ending, Ending::Unknown),
        }
    }

    /// Says in the log that the record is left for an operator.
    pub(super) fn report_doubt(&self) {
        if !self.bid.submit.transactional && self.engine.kind() != Kind::Lock {
            tracing::error!(record_id = %self.id, "the run ended in doubt: it may have taken effect");
            telemetry::count(telemetry::RUNS_IN_DOUBT);
        }
    }

    /// Undoes a claim whose reply was lost, whether it has landed or is still on its way.
    pub(super) fn withdraw(self: &Arc<Self>, replaced: Option<Bytes>) {
        self.raise(Signal::Ended);
        let mut settlement = self.settlement(&Ending::Failed);
        settlement.insert_if_absent = replaced.is_none() && !settlement.write.ttl.is_zero();
        settlement.replaced = replaced;
        settlement.in_background();
    }
}

impl Settlement {
    /// Tries once, and goes on in the background if the store fails.
    pub(super) async fn write_or_retry(&mut self) {
        match self.try_write().await {
            Ok(true) => {}
            Ok(false) => self.lease.lose(),
            Err(error) => {
                tracing::warn!(record_id = %self.lease.id, error = &error as &dyn Error, "settling failed; retrying");
                self.clone().in_background();
            }
        }
    }

    pub(super) fn in_background(self) {
        let engine = Arc::clone(&self.lease.engine);
        engine.spawn(self.retry());
    }

    async fn retry(mut self) {
        let give_up = Instant::now() + RETRY_FOR;
        let mut pause = FIRST_RETRY;
        while let Err(error) = self.try_write().await {
            if Instant::now() >= give_up {
                tracing::error!(record_id = %self.lease.id, error = &error as &dyn Error, "gave up settling the record");
                if !self.reported {
                    self.lease.report_doubt();
                }
                return;
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        }
    }

    /// Returns whether the record now holds this settlement.
    pub(super) async fn try_write(&mut self) -> Result<bool, StoreError> {
        let lease = &*self.lease;
        let engine = &lease.engine;
        let mut expected = Some(lease.value());
        for _ in 0..MAX_STEPS {
            let store = &engine.shared.store;
            let sent = match expected.clone() {
                Some(expected) => engine.call("swap", store.swap(expected, self.write.clone())),
                None => engine.call("insert", store.insert(self.write.clone())),
            };
            let landed = match sent.await {
                Ok(Written::Applied) => true,
                Ok(Written::Absent) if self.insert_if_absent => {
                    expected = None;
                    continue;
                }
                Ok(Written::Absent) => self.write.ttl.is_zero(),
                Ok(Written::Found(found)) => {
                    if lease.adopt(&found) || self.replaced.as_ref() == Some(&found) {
                        expected = Some(found);
                        continue;
                    }
                    lease.bid.own_state(&found).is_some()
                }
                Err(error)
                    if error.kind() == StoreErrorKind::Full
                        && self.brief < self.write.value.len() =>
                {
                    tracing::warn!(record_id = %lease.id, "the store has no room for the response");
                    self.write.value = Bytes::copy_from_slice(&self.write.value[..self.brief]);
                    continue;
                }
                Err(error) => return Err(error),
            };
            engine.shared.rooms.wake((lease.id, lease.bid.submit.payload));
            return Ok(landed);
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }
}
