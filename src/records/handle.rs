//! What is done to records from outside a run.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, StatusCode};

use super::doubt::Doubt;
use super::listing::Doubts;
use super::resolution::{IntoAnswer, Resolution, finding};
use crate::engine::machine::{self, Finding, Found};
use crate::engine::{Engine, Reconciler, RecordState, ResolveError};
use crate::format::{Preface, Record, State};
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
    fn of(id: RecordId, found: &Found) -> Self {
        let answer = match Record::decode(&found.value) {
            Some((Record { state: State::Done { .. }, .. }, rest)) => Preface::split(rest).1,
            _ => &[],
        };
        let answer = found.value.slice_ref(answer);
        let status = Stored::decode(&answer).map(|stored| stored.status);
        // A lock's cooldown can have no answer.
        let is_readable = answer.is_empty() || status.is_some();
        let state =
            machine::state_of(found).filter(|_| is_readable).unwrap_or(RecordState::InDoubt);
        let doubt = (state == RecordState::InDoubt).then(|| Doubt::new(id, found, None));
        Self { state, time_left: found.time_left.unwrap_or_default(), status, doubt, answer }
    }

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

impl Records {
    /// Reads a record, and finds out whether a run whose lease has lapsed is still alive.
    pub(crate) async fn read(&self, id: RecordId) -> Result<Option<Found>, StoreError> {
        let first = match self.engine.read(id).await? {
            Some(found) if machine::state_of(&found).is_none() => found,
            clear => return Ok(clear),
        };
        let is_held = self.engine.probe(id).await?;
        // A transaction that committed just before the probe has changed the record.
        Ok(self.engine.read(id).await?.map(|found| {
            let in_transaction = Some(is_held || found.value != first.value);
            Found { in_transaction, ..found }
        }))
    }

    pub(crate) async fn inspect(&self, id: RecordId) -> Result<Inspection, StoreError> {
        let Some(found) = self.read(id).await? else {
            let (state, time_left, answer) = (RecordState::Absent, Duration::ZERO, Bytes::new());
            return Ok(Inspection { state, time_left, status: None, doubt: None, answer });
        };
        Ok(Inspection::of(id, &found))
    }

    /// `seen` is the doubt that the resolution is about, where the caller has one.
    pub(crate) async fn resolve<T: IntoAnswer>(
        &self,
        id: RecordId,
        seen: Option<&Doubt>,
        resolution: Resolution<T>,
    ) -> Result<(), ResolveError> {
        let finding = finding(resolution, self.keep, self.max_answer)?;
        let Inspection { state, doubt, .. } = self.inspect(id).await?;
        let found = doubt.ok_or(ResolveError::NotInDoubt(state))?.found;
        let result = match finding {
            Finding::Done(_) => "done",
            Finding::NoEffect => "no-effect",
            Finding::StepDone(..) => "unsettled",
        };
        let took_effect = !matches!(finding, Finding::NoEffect);
        let seen = seen.map_or(&found.value, |seen| &seen.found.value);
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
            let Some(found) = self.read(id).await? else { return Ok(false) };
            let Inspection { state, answer, .. } = Inspection::of(id, &found);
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
}
