//! Looking at a record, and settling one that is in doubt.

use std::time::Duration;

use bytes::Bytes;

use super::record::{FREE_LIFETIME, Record, State, Submit};
use super::{Answer, Engine, FOREVER};
use crate::RecordId;
use crate::store::{Entry, StoreError, Write, Written};

/// Where a record is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RecordState {
    /// It never existed, or has expired.
    Absent,
    /// The next submit runs: an earlier one had no effect, or it is an unspent token.
    Free,
    /// A run holds it.
    Pending,
    /// A run has finished.
    Done,
    /// A run may have taken effect, or this release cannot read the value.
    InDoubt,
}

/// A record could not be resolved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ResolveError {
    /// Only a record in doubt can be resolved. This is its state.
    #[error("the record is not in doubt, but {0:?}")]
    NotInDoubt(RecordState),
    /// The record changed while it was being resolved. Inspect it again.
    #[error("the record changed meanwhile")]
    Changed,
    /// The answer is larger than the limit for stored ones.
    #[error("the answer is too large to store")]
    TooLarge,
    /// The store failed. The record may have been resolved all the same.
    #[error("the store failed")]
    Store(#[from] StoreError),
}

pub(crate) struct Sighting {
    pub(crate) state: RecordState,
    pub(crate) time_left: Duration,
    /// Empty unless the record is done.
    pub(crate) answer: Bytes,
    value: Bytes,
    submit: Option<Submit>,
}

impl Engine {
    /// `readable` says whether the caller understands a stored answer.
    pub(crate) async fn inspect(
        &self,
        id: RecordId,
        readable: fn(&Bytes) -> bool,
    ) -> Result<Sighting, StoreError> {
        let entry = self.read(id).await?;
        let absent = entry.is_none();
        let Entry { value, ttl } = entry.unwrap_or(Entry::new(Bytes::new(), Duration::ZERO));
        let record = Record::decode(&value);
        let answer = record.map(|(_, answer)| value.slice_ref(answer)).unwrap_or_default();
        let (state, submit) = match record.map(|(record, _)| record.state) {
            None if absent => (RecordState::Absent, None),
            Some(State::Free { .. }) => (RecordState::Free, None),
            // A lock's cooldown can have no answer.
            Some(State::Done { .. }) if answer.is_empty() || readable(&answer) => {
                (RecordState::Done, None)
            }
            None | Some(State::Done { .. }) => (RecordState::InDoubt, None),
            Some(State::InDoubt { submit }) => (RecordState::InDoubt, Some(submit)),
            Some(State::Pending { submit, .. }) => {
                let alive = !submit.has_lapsed(ttl)
                    || (submit.transactional && self.in_transaction(id).await?);
                let state = match (alive, submit.transactional && !submit.doubtful) {
                    (true, _) => RecordState::Pending,
                    (false, true) => RecordState::Free,
                    (false, false) => RecordState::InDoubt,
                };
                (state, Some(submit))
            }
        };
        Ok(Sighting { state, time_left: ttl, answer, value, submit })
    }

    /// Settles a record in doubt as done with `answer`, or as free if there is none.
    pub(crate) async fn resolve(
        &self,
        id: RecordId,
        answer: Option<Answer>,
        readable: fn(&Bytes) -> bool,
    ) -> Result<(), ResolveError> {
        let Sighting { state, value: seen, submit, .. } = self.inspect(id, readable).await?;
        if state != RecordState::InDoubt {
            return Err(ResolveError::NotInDoubt(state));
        }
        let owner = rand::random();
        let (state, ttl) = match answer {
            Some(_) => (
                State::Done { payload: submit.and_then(|submit| submit.payload) },
                submit
                    .filter(|submit| !submit.transactional && submit.retention_ms > 0)
                    .map_or(self.terms.retention, |submit| submit.retention().min(FOREVER)),
            ),
            None => (
                State::Free { series: submit.map_or(owner, |submit| submit.series) },
                FREE_LIFETIME,
            ),
        };
        let took_effect = answer.is_some();
        let value = Record { owner, state }.encode(&answer.unwrap_or_default().bytes);
        match self.swap(seen, Write::new(id, value.clone(), ttl)).await? {
            Written::Applied => {}
            Written::Found(found) if found == value => {}
            _ => return Err(ResolveError::Changed),
        }
        tracing::info!(record_id = %id, took_effect, "the record was resolved");
        Ok(())
    }
}
