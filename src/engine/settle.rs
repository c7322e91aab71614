//! An owner's last write: how its run ended, or that its claim never ran.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout_at};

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
    purpose: Purpose,
}

#[derive(Clone, PartialEq)]
enum Purpose {
    /// Records an effect that no rollback can undo, whatever was thought of the run meanwhile.
    Effect,
    /// The run's doubt is in the log already.
    Doubt,
    /// With what the claim was to replace, and still may.
    Withdrawal(Option<Bytes>),
    Other,
}

/// What a settlement found in the end.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Settled {
    /// The record holds it.
    AsAsked,
    /// The record holds this owner's done value, whose reply was lost.
    DoneEarlier,
    /// The record is another's, or gone.
    Displaced,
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
        let brief = value.len().saturating_sub(dispensable);
        Settlement {
            lease: Arc::clone(self),
            brief,
            insert_if_absent: state != free && !ttl.is_zero(),
            write: Write { brief, ..Write::new(self.id, value, ttl) },
            purpose: match ending {
                Ending::Done(_) if kind != Kind::Lock && !submit.transactional => Purpose::Effect,
                Ending::Unknown => Purpose::Doubt,
                _ => Purpose::Other,
            },
        }
    }

    /// What the record holds if the handler commits by itself.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(super) fn marker(&self) -> Write {
        let retention = self.engine.terms.retention;
        let submit = Submit { retention_ms: millis(retention), ..self.bid.submit };
        let record = Record { owner: self.bid.owner, state: State::InDoubt { submit } };
        Write::new(self.id, record.encode(&[]), retention)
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
        settlement.purpose = Purpose::Withdrawal(replaced);
        settlement.in_background();
    }
}

impl Settlement {
    /// Tries once, and goes on in the background if the store fails.
    pub(super) async fn write_or_retry(&mut self) {
        match self.try_write().await {
            Ok(Settled::Displaced) => self.lease.lose(),
            Ok(_) => {}
            Err(error) => {
                tracing::warn!(record_id = %self.lease.id, error = &error as &dyn Error, "settling failed; retrying");
                self.clone().in_background();
            }
        }
    }

    pub(super) fn in_background(self) {
        let engine = Arc::clone(&self.lease.engine);
        engine.spawn(self.retry().map(drop));
    }

    /// `None` if it gave up.
    pub(super) async fn retry(mut self) -> Option<Settled> {
        let give_up = Instant::now() + RETRY_FOR;
        let mut pause = FIRST_RETRY;
        let shared = Arc::clone(&self.lease.engine.shared);
        let error = loop {
            // Withdrawals come in crowds from a store that is too slow, and must not keep it so.
            let turn = match self.purpose {
                Purpose::Withdrawal(_) => {
                    timeout_at(give_up, shared.withdrawals.acquire()).await.ok()
                }
                _ => None,
            };
            match self.try_write().await {
                Ok(settled) => return Some(settled),
                Err(_) if Instant::now() < give_up => drop(turn),
                // It may be the size of the answer that the store cannot take in time.
                Err(_) if self.drop_answer() => {}
                Err(error) => break error,
            }
            sleep(pause).await;
            pause = SLOWEST_RETRY.min(pause * 2);
        };
        tracing::error!(record_id = %self.lease.id, error = &error as &dyn Error, "gave up settling the record");
        if self.purpose != Purpose::Doubt {
            self.lease.report_doubt();
        }
        None
    }

    pub(super) async fn try_write(&mut self) -> Result<Settled, StoreError> {
        let mut expected = Some(self.lease.value());
        for _ in 0..MAX_STEPS {
            let engine = &self.lease.engine;
            let sent = match expected.clone() {
                Some(expected) => {
                    engine.call("swap", engine.shared.store.swap(expected, self.write.clone()))
                }
                None => engine.call("insert", engine.shared.store.insert(self.write.clone())),
            };
            let settled = match sent.await {
                Ok(Written::Applied) => Settled::AsAsked,
                Ok(Written::Absent) if self.insert_if_absent => {
                    expected = None;
                    continue;
                }
                Ok(Written::Absent) if self.write.ttl.is_zero() => Settled::AsAsked,
                Ok(Written::Absent) => Settled::Displaced,
                Ok(Written::Found(found)) if self.may_replace(&found) => {
                    expected = Some(found);
                    continue;
                }
                Ok(Written::Found(found)) => match self.lease.bid.own_state(&found) {
                    Some(State::Done { .. }) => Settled::DoneEarlier,
                    Some(_) => Settled::AsAsked,
                    None => Settled::Displaced,
                },
                Err(error) if error.kind() == StoreErrorKind::Full && self.drop_answer() => {
                    continue;
                }
                Err(error) => return Err(error),
            };
            let lease = &self.lease;
            if settled == Settled::Displaced && self.purpose == Purpose::Effect {
                tracing::error!(record_id = %lease.id, "the run is done, but its record is another's by now");
            }
            lease.engine.shared.rooms.wake((lease.id, lease.bid.submit.payload));
            return Ok(settled);
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }

    fn may_replace(&self, found: &Bytes) -> bool {
        self.lease.adopt(found)
            || match &self.purpose {
                Purpose::Withdrawal(replaced) => replaced.as_ref() == Some(found),
                // An operator freed the record too early, and no retry has come yet.
                Purpose::Effect => Record::decode(found).is_some_and(|(record, _)| {
                    record.state == State::Free { series: self.lease.bid.submit.series }
                }),
                Purpose::Doubt | Purpose::Other => false,
            }
    }

    /// Falls back on the brief answer. Returns whether that is any shorter.
    fn drop_answer(&mut self) -> bool {
        let is_shorter = self.brief < self.write.value.len();
        if is_shorter {
            tracing::warn!(record_id = %self.lease.id, "the store has no room for the response");
            self.write.value = Bytes::copy_from_slice(&self.write.value[..self.brief]);
        }
        is_shorter
    }
}
