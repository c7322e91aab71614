//! The writes that belong to no run: an operator's, and a new token.

use std::time::Duration;

use super::hold::Swap;
use super::meet::Found;
use crate::RecordId;
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State};
use crate::engine::terms::{FOREVER, Terms};
use crate::store::Write;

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

/// The state of a record that was read, or `None` if its row must be probed first.
pub(crate) fn state_of(found: &Found) -> Option<RecordState> {
    Some(match Record::decode(&found.value).map(|(record, _)| record.state) {
        Some(State::Free { .. }) => RecordState::Free,
        Some(State::Done { .. }) => RecordState::Done,
        None | Some(State::InDoubt { .. }) => RecordState::InDoubt,
        Some(State::Pending { submit, .. }) => match found.time_left {
            Some(left) if !submit.has_lapsed(left) => RecordState::Pending,
            _ if submit.transactional && found.in_transaction? => RecordState::Pending,
            _ if submit.transactional && !submit.doubtful => RecordState::Free,
            _ => RecordState::InDoubt,
        },
    })
}

/// Settles a record in doubt as done with `answer`, or as free if there is none.
pub(crate) fn resolve(
    terms: &Terms,
    id: RecordId,
    found: &Found,
    owner: Owner,
    answer: Option<&[u8]>,
) -> Swap {
    let submit = Record::decode(&found.value).and_then(|(record, _)| record.submit());
    let (state, ttl) = match answer {
        Some(_) => (
            State::Done { payload: submit.and_then(|submit| submit.payload) },
            submit
                .filter(|submit| !submit.transactional && submit.retention_ms > 0)
                .map_or(terms.retention, |submit| submit.retention().min(FOREVER)),
        ),
        None => {
            (State::Free { series: submit.map_or(owner, |submit| submit.series) }, FREE_LIFETIME)
        }
    };
    let value = Record { owner, state }.encode(answer.unwrap_or_default());
    Swap { expected: Some(found.value.clone()), write: Write::new(id, value, ttl) }
}

/// Makes a token's record claimable for `lifetime`.
pub(crate) fn issue(id: RecordId, owner: Owner, lifetime: Duration) -> Swap {
    let value = Record { owner, state: State::Free { series: owner } }.encode(&[]);
    Swap { expected: None, write: Write::claim(id, value, lifetime) }
}
