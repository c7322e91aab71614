//! What is done to records from outside a run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use super::doubt::Doubt;
use super::listing::Doubts;
use super::resolution::{IntoAnswer, Resolution, finding};
use super::sweep::Sweeper;
use crate::engine::machine::{self, Finding, Found};
use crate::engine::{Engine, Reconciler, RecordState, ResolveError};
use crate::format::{Preface, Record};
use crate::response::stored::{Keep, STATUS_LENGTH, Stored};
use crate::store::{StoreError, StoreErrorKind};
use crate::{RecordId, telemetry};

/// A done record hardly ever changes, but it can expire and be run anew.
const MAX_ERASE_TRIES: usize = 4;

/// A record as [`OnceLayer::inspect`](crate::OnceLayer::inspect) found it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Inspection {
    /// The record's state.
    pub state: RecordState,
    /// How much longer the store keeps it.
    pub time_left: Duration,
    /// The status of the response, if it is done.
    pub status: Option<StatusCode>,
    /// The doubt to give to [`resolve_doubt`](crate::OnceLayer::resolve_doubt), if it is in doubt.
    pub doubt: Option<Doubt>,
    pub(crate) answer: Bytes,
}

impl Inspection {
    /// The stored response, without its trailers. A job's value is the body, as JSON.
    ///
    /// There is none unless the record is done, nor if the response was erased or never stored.
    /// It is one user's data, so take care where you show it.
    pub fn response(&self) -> Option<Response<Bytes>> {
        let Stored { status, content } = Stored::decode(&self.answer)?;
        let content = content?;
        let mut response = Response::new(content.body);
        (*response.status_mut(), *response.headers_mut()) = (status, content.headers);
        Some(response)
    }
}

/// Leaves the response out, since this may be logged.
impl fmt::Debug for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspection")
            .field("state", &self.state)
            .field("time_left", &self.time_left)
            .field("status", &self.status)
            .field("doubt", &self.doubt)
            .finish_non_exhaustive()
    }
}

/// A record's response could not be erased.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EraseError {
    /// The record is pending or in doubt, and is unchanged. It can still get a response, and its
    /// steps and description are needed to finish it. Erase it once it has ended or is resolved.
    #[error("the record cannot be erased while it is {0:?}")]
    Unsettled(RecordState),
    /// The store failed. The response may still have been erased.
    #[error("the store failed")]
    Store(#[from] StoreError),
}

#[derive(Clone)]
pub(crate) struct Records {
    pub(crate) engine: Arc<Engine>,
    pub(crate) reconciler: Option<Arc<Reconciler>>,
    pub(crate) keep: Keep,
    pub(super) max_answer: usize,
}

/// A live record, as an operator's call reads it.
struct Reading {
    found: Found,
    state: RecordState,
    /// Empty unless the record is done. A lock's cooldown can have none either.
    answer: Bytes,
}

impl Records {
    async fn read(&self, id: RecordId) -> Result<Option<Reading>, StoreError> {
        let Some(mut found) = self.engine.read(id).await? else { return Ok(None) };
        if machine::state_of(&found).is_none() {
            found.in_transaction = Some(self.engine.probe(id).await?);
        }
        let state = machine::state_of(&found).unwrap_or(RecordState::InDoubt);
        let rest = Record::decode(&found.value).filter(|_| state == RecordState::Done);
        let answer = rest.map(|(_, rest)| found.value.slice_ref(Preface::split(rest).1));
        let answer = answer.unwrap_or_default();
        let is_readable = answer.is_empty() || Stored::decode(&answer).is_some();
        let state = if is_readable { state } else { RecordState::InDoubt };
        Ok(Some(Reading { found, state, answer }))
    }

    pub(crate) async fn inspect(&self, id: RecordId) -> Result<Inspection, StoreError> {
        let Some(Reading { found, state, answer }) = self.read(id).await? else {
            let (state, time_left, answer) = (RecordState::Absent, Duration::ZERO, Bytes::new());
            return Ok(Inspection { state, time_left, status: None, doubt: None, answer });
        };
        Ok(Inspection {
            state,
            time_left: found.time_left.unwrap_or_default(),
            status: Stored::decode(&answer).map(|stored| stored.status),
            doubt: (state == RecordState::InDoubt).then(|| Doubt::new(id, &found, None)),
            answer,
        })
    }

    /// `seen` is the doubt that the resolution is about, where the caller has one.
    pub(crate) async fn resolve<T: IntoAnswer>(
        &self,
        id: RecordId,
        seen: Option<&Doubt>,
        resolution: Resolution<T>,
    ) -> Result<(), ResolveError> {
        let finding = finding(resolution, self.keep, self.max_answer)?;
        let found = match self.read(id).await? {
            Some(Reading { found, state: RecordState::InDoubt, .. }) => found,
            other => {
                let state = other.map_or(RecordState::Absent, |reading| reading.state);
                return Err(ResolveError::NotInDoubt(state));
            }
        };
        let result = match finding {
            Finding::Done(_) => "done",
            Finding::NoEffect => "no-effect",
            Finding::StepDone(..) => "unsettled",
        };
        let took_effect = !matches!(finding, Finding::NoEffect);
        let seen = seen.map_or(&found.value, Doubt::seen);
        let swap = machine::resolve(&self.engine.terms, id, &found, seen, rand::random(), finding)?;
        if !self.engine.try_write(swap).await? {
            return Err(ResolveError::Changed);
        }
        tracing::info!(record_id = %id, took_effect, "the record was resolved");
        telemetry::resolved("operator", result);
        Ok(())
    }

    pub(crate) async fn erase(&self, id: RecordId) -> Result<bool, EraseError> {
        for _ in 0..MAX_ERASE_TRIES {
            let Some(Reading { found, state, answer }) = self.read(id).await? else {
                return Ok(false);
            };
            if matches!(state, RecordState::Pending | RecordState::InDoubt) {
                return Err(EraseError::Unsettled(state));
            }
            let Some(dropped @ 1..) = answer.len().checked_sub(STATUS_LENGTH) else {
                return Ok(false);
            };
            if self.engine.try_write(machine::erase(id, &found, dropped)).await? {
                tracing::info!(record_id = %id, "the response was erased");
                return Ok(true);
            }
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing").into())
    }

    pub(crate) fn doubts(&self) -> Doubts {
        Doubts::new(Arc::clone(&self.engine))
    }

    pub(crate) fn sweeper(&self) -> Sweeper {
        Sweeper { engine: Arc::clone(&self.engine), reconciler: self.reconciler.clone() }
    }
}
