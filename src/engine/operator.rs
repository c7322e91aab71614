//! What is done to a record from outside a run: inspecting it, resolving it, issuing a token.

use std::time::Duration;

use bytes::Bytes;

use super::machine::{self, Answer, Found, RecordState};
use super::record::Record;
use super::shared::Engine;
use crate::store::{StoreError, Written};
use crate::{RecordId, telemetry};

/// A record could not be resolved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ResolveError {
    /// Only a record in doubt can be resolved. This is its state.
    #[error("the record is not in doubt, but {0:?}")]
    NotInDoubt(RecordState),
    /// The record changed while it was being resolved, or has had another run since its doubt was
    /// read. Look at it again.
    #[error("the record changed meanwhile")]
    Changed,
    /// The answer is larger than the limit for stored ones.
    #[error("the answer is too large to store")]
    TooLarge,
    /// The store failed. The record may have been resolved all the same.
    #[error("the store failed")]
    Store(#[from] StoreError),
    /// The run's effect can still land. Look it up again once the grace has passed.
    #[error("the effect can still land for {time_left:?}: look it up again after that")]
    #[non_exhaustive]
    WithinGrace {
        /// What is left of the grace.
        time_left: Duration,
    },
    /// This process cannot read the record, which may be done or have finished steps. Resolve it
    /// with the key that sealed it, or the release that wrote it.
    #[error("the record cannot be read here: resolve it with the key or release that wrote it")]
    Unreadable,
}

pub(crate) struct Inspected {
    pub(crate) state: RecordState,
    pub(crate) time_left: Duration,
    /// Empty unless the record is done.
    pub(crate) answer: Bytes,
    found: Option<Found>,
}

impl Engine {
    /// `readable` says whether the caller understands a stored answer.
    pub(crate) async fn inspect(
        &self,
        id: RecordId,
        readable: fn(&Bytes) -> bool,
    ) -> Result<Inspected, StoreError> {
        let (mut state, mut answer) = (RecordState::Absent, Bytes::new());
        let mut found = self.read(id).await?;
        if let Some(found) = &mut found {
            state = self.state_of(id, found).await?;
            if let (RecordState::Done, Some((_, rest))) = (state, Record::decode(&found.value)) {
                answer = found.value.slice_ref(rest);
            }
        }
        // A lock's cooldown can have no answer.
        if !answer.is_empty() && !readable(&answer) {
            state = RecordState::InDoubt;
        }
        let time_left = found.as_ref().and_then(|found| found.time_left).unwrap_or_default();
        Ok(Inspected { state, time_left, answer, found })
    }

    pub(super) async fn state_of(
        &self,
        id: RecordId,
        found: &mut Found,
    ) -> Result<RecordState, StoreError> {
        if machine::state_of(found).is_none() {
            found.in_transaction = Some(self.probe(id).await?);
        }
        Ok(machine::state_of(found).unwrap_or(RecordState::InDoubt))
    }

    /// Settles a record in doubt as done with `answer`, or as having had no effect. `seen` is the
    /// value that the finding is about, where that is known.
    pub(crate) async fn resolve(
        &self,
        id: RecordId,
        seen: Option<&[u8]>,
        answer: Option<Answer>,
        readable: fn(&Bytes) -> bool,
    ) -> Result<(), ResolveError> {
        let Inspected { state, found, .. } = self.inspect(id, readable).await?;
        let found = found.filter(|_| state == RecordState::InDoubt);
        let found = found.ok_or(ResolveError::NotInDoubt(state))?;
        if let Some(seen) = seen {
            if !machine::is_same_run(seen, &found.value) {
                return Err(ResolveError::Changed);
            }
            if answer.is_none() && !machine::is_readable_doubt(&found.value) {
                return Err(ResolveError::Unreadable);
            }
            let time_left = machine::grace_left(&self.terms, &found);
            if answer.is_none() && !time_left.is_zero() {
                return Err(ResolveError::WithinGrace { time_left });
            }
        }
        let swap = machine::resolve(&self.terms, id, &found, rand::random(), answer.as_ref());
        let sent = swap.write.value.clone();
        match self.write(swap).await? {
            Written::Applied => {}
            Written::Found(found) if found == sent => {}
            _ => return Err(ResolveError::Changed),
        }
        tracing::info!(record_id = %id, took_effect = answer.is_some(), "the record was resolved");
        telemetry::resolved("operator", if answer.is_some() { "done" } else { "no-effect" });
        Ok(())
    }

    /// Makes a token's record claimable for `lifetime`.
    pub(crate) async fn issue(&self, id: RecordId, lifetime: Duration) -> Result<(), StoreError> {
        // The id is new and random, so whatever is found is a copy of this very write.
        self.write(machine::issue(id, rand::random(), lifetime)).await.map(drop)
    }
}
