//! The writes that belong to no run: an operator's, a new token, and a turn to sweep.

use std::time::Duration;

use super::hold::Swap;
use super::meet::Found;
use super::settle::Answer;
use crate::RecordId;
use crate::engine::notes::Notes;
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State, Submit};
use crate::engine::terms::{FOREVER, Terms};
use crate::store::{Write, millis};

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
            _ if found.in_transaction? => RecordState::Pending,
            _ if submit.transactional && !submit.doubtful => RecordState::Free,
            _ => RecordState::InDoubt,
        },
    })
}

/// How much longer the effect of a doubt's run can land.
pub(crate) fn grace_left(terms: &Terms, found: &Found) -> Duration {
    match unfinished(&found.value) {
        Some((_, _, Some(notes))) => notes.grace_left(found.idle()),
        Some((_, _, None)) => terms.grace.saturating_sub(found.idle()),
        None => Duration::ZERO,
    }
}

/// Whether the value's grace and steps can be read, or it is of a release that had none.
pub(crate) fn is_readable_doubt(value: &[u8]) -> bool {
    Record::decode(value).is_some_and(|(record, notes)| {
        record.submit().is_some() && (notes.is_empty() || Notes::decode(notes).is_some())
    })
}

/// Whether a finding about the doubt `seen` still speaks of the value `now`.
pub(crate) fn is_same_run(seen: &[u8], now: &[u8]) -> bool {
    let run = |value| {
        let (owner, _, notes) = unfinished(value)?;
        let Notes { lookups, steps, .. } = notes.unwrap_or_default();
        Some((lookups.map_or(owner, |lookups| lookups.run), steps))
    };
    seen == now || run(seen).is_some_and(|seen| Some(seen) == run(now))
}

/// Settles a record in doubt as done with `answer`. With none, its open step or its whole run had
/// no effect.
pub(crate) fn resolve(
    terms: &Terms,
    id: RecordId,
    found: &Found,
    owner: Owner,
    answer: Option<&Answer>,
) -> Swap {
    let (submit, notes) = unfinished(&found.value).map_or((None, None), |(_, s, n)| (Some(s), n));
    let payload = submit.and_then(|submit| submit.payload);
    let retention_ms = match (&notes, submit) {
        (Some(notes), _) => notes.retention_ms,
        (None, Some(submit)) if !submit.transactional => submit.retention_ms,
        (None, _) => 0,
    };
    let retention = match retention_ms {
        0 => terms.retention,
        recorded => Duration::from_millis(recorded).min(FOREVER),
    };
    let mut notes = notes.unwrap_or_default();
    notes.drop_open_step();
    let free = State::Free { series: submit.map_or(owner, |submit| submit.series) };
    let write = |state, rest: &[u8], ttl| Write::new(id, Record { owner, state }.encode(rest), ttl);

    let write = match (answer, submit, payload) {
        (Some(answer), ..) => {
            let mut write = write(State::Done { payload }, &answer.bytes, retention);
            write.brief -= answer.bytes.len() - answer.brief;
            write
        }
        // Finished steps stay, for a retry or the reconciler to carry on from.
        (None, Some(submit), _) if !notes.steps.is_empty() => {
            let left = found.time_left.unwrap_or(terms.doubt_retention);
            let left = left.clamp(Duration::from_millis(1), FOREVER);
            let mut rest = Vec::new();
            Notes { lookups: None, ..notes }.append_to(&mut rest);
            write(
                State::InDoubt { submit: Submit { retention_ms: millis(left), ..submit } },
                &rest,
                left,
            )
        }
        (None, _, Some(fixed)) if notes.has_begun => {
            write(free, &fixed, retention.max(FREE_LIFETIME))
        }
        (None, ..) => write(free, &[], FREE_LIFETIME),
    };
    Swap { expected: Some(found.value.clone()), write }
}

fn unfinished(value: &[u8]) -> Option<(Owner, Submit, Option<Notes<'_>>)> {
    let (record, rest) = Record::decode(value)?;
    Some((record.owner, record.submit()?, Notes::decode(rest)))
}

/// A record that only marks some work as taken for `length`. It is done, so that no scan lists it.
pub(crate) fn take_turn(id: RecordId, owner: Owner, length: Duration) -> Swap {
    let value = Record { owner, state: State::Done { payload: None } }.encode(&[]);
    Swap { expected: None, write: Write::new(id, value, length) }
}

/// Makes a token's record claimable for `lifetime`.
pub(crate) fn issue(id: RecordId, owner: Owner, lifetime: Duration) -> Swap {
    let value = Record { owner, state: State::Free { series: owner } }.encode(&[]);
    Swap { expected: None, write: Write::claim(id, value, lifetime) }
}
