//! The writes that belong to no run: an operator's, a new token's, and a marker's.

use std::time::Duration;

use super::hold::Swap;
use super::meet::Found;
use super::settle::{Answer, done, doubt};
use super::steps::has_room;
use crate::RecordId;
use crate::engine::terms::{FOREVER, FREE_LIFETIME, Kind, Terms};
use crate::format::{Notes, Owner, Preface, Record, Remembers, State, StepState, Unsettled};
use crate::store::{Role, StoreError, Write};

/// The state of a record.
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
    /// The record changed while it was being resolved, or has had another run since its doubt was
    /// read. Look at it again.
    #[error("the record has changed since it was read: look at it again")]
    Changed,
    /// The response or value is larger than the limit for stored ones.
    #[error("the response or value is too large to store")]
    TooLarge,
    /// The store failed. The record may still have been resolved.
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
    /// with its encryption key, or with the release that wrote it.
    #[error(
        "the record cannot be read here: resolve it with the encryption key or the release that wrote it"
    )]
    Unreadable,
    /// `NoEffect` would change nothing, because every step that began has finished.
    #[error(
        "no step is open, and finished steps stay finished: let a retry or the reconciler finish \
         the submit, or resolve it as done"
    )]
    NoOpenStep,
    /// [`step_done`](crate::Resolution::step_done) named a step that the record does not have.
    #[error("the record has no step {name:?}: name a step that is open")]
    #[non_exhaustive]
    NoSuchStep {
        /// The name that was given.
        name: String,
    },
    /// [`step_done`](crate::Resolution::step_done) named a step that has its value already.
    #[error("the step {name:?} is finished already, and no run has failed to read its value")]
    #[non_exhaustive]
    StepFinished {
        /// The step's name.
        name: String,
    },
    /// The value given to [`step_done`](crate::Resolution::step_done) cannot be written as JSON.
    #[error("the step's value cannot be written as JSON")]
    ValueInvalid(#[source] serde_json::Error),
    /// [`Done`](crate::Resolution::Done) gave a response for a job's record, or a value for a
    /// request's. [`Doubt::is_job`](crate::Doubt::is_job) tells the two apart.
    #[error(
        "the answer is of the wrong kind: give a job's value through `Jobs`, and a request's \
         response through a layer"
    )]
    WrongKind,
}

/// What an operator or a reconciler found out about a doubt.
pub(crate) enum Finding {
    Done(Answer),
    /// The open step or, if there are no steps, the whole run had no effect.
    NoEffect,
    /// This step took effect, with this value as JSON.
    StepDone(String, Vec<u8>),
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
pub(super) fn grace_left(terms: &Terms, found: &Found) -> Duration {
    match Unsettled::decode(&found.value).map(|doubt| doubt.notes) {
        Some(Some(notes)) => notes.grace_left(found.idle()),
        Some(None) => terms.grace.saturating_sub(found.idle()),
        None => Duration::ZERO,
    }
}

/// Whether a finding about the doubt `seen` still speaks of the value `now`.
fn is_same_run(seen: &[u8], now: &[u8]) -> bool {
    let run = |value| {
        let doubt = Unsettled::decode(value)?;
        Some((doubt.last_run(), doubt.notes.unwrap_or_default().steps))
    };
    seen == now || run(seen).is_some_and(|seen| Some(seen) == run(now))
}

/// Settles a record that is in doubt. `seen` is the value that the finding is about.
pub(crate) fn resolve(
    terms: &Terms,
    id: RecordId,
    found: &Found,
    seen: &[u8],
    owner: Owner,
    finding: Finding,
) -> Result<Swap, ResolveError> {
    if !is_same_run(seen, &found.value) {
        return Err(ResolveError::Changed);
    }
    let unsettled = Unsettled::decode(&found.value);
    let retention = done_retention(terms, found, unsettled.as_ref());
    let described = unsettled.as_ref().and_then(|doubt| doubt.notes.as_ref());
    let is_other_kind =
        described.is_some_and(|notes| notes.description.is_job() != (terms.kind == Kind::Job));
    let swap = |write| Ok(Swap { expected: Some(found.value.clone()), write });
    let whole_retention_ms = unsettled.as_ref().map(Unsettled::doubt_retention_ms);
    let submit = unsettled.as_ref().map(|doubt| doubt.submit);
    let mut notes = unsettled.and_then(|doubt| doubt.notes).unwrap_or_default();

    let submit = match (finding, submit) {
        (Finding::Done(_), _) if is_other_kind => return Err(ResolveError::WrongKind),
        (Finding::Done(answer), _) => {
            let preface = Preface { origin: notes.supplement.origin, ..Preface::default() };
            let payload = submit.and_then(|submit| submit.payload);
            let write = done(id, owner, payload, preface, &answer, retention);
            // If a failover lost it, a sweep could undo a payment that its client has heard of.
            return swap(if notes.has_begun { write.with_role(Role::Checkpoint) } else { write });
        }
        (_, None) => return Err(ResolveError::Unreadable),
        (Finding::StepDone(name, value), Some(submit)) => {
            finish_step_by_finding(terms, &mut notes, &name, value)?;
            submit
        }
        (Finding::NoEffect, Some(submit)) => {
            if notes.drop_last_open_step().is_none() && !notes.steps.is_empty() {
                return Err(ResolveError::NoOpenStep);
            }
            let time_left = grace_left(terms, found);
            if !time_left.is_zero() {
                return Err(ResolveError::WithinGrace { time_left });
            }
            submit
        }
    };

    if notes.steps.is_empty() {
        let (remembers, lifetime) = match submit.payload {
            Some(payload) if notes.has_begun => (Remembers::Payload(payload), retention),
            _ if notes.has_begun || notes.resumable => (Remembers::Doubt, retention),
            _ => (Remembers::Nothing, FREE_LIFETIME),
        };
        let free = Record { owner, state: State::Free { series: submit.series } };
        return swap(Write::new(
            id,
            free.encode(remembers.as_bytes()),
            lifetime.max(FREE_LIFETIME),
        ));
    }
    // Finished steps stay, for a retry or the reconciler to carry on from.
    notes.serve_grace(found.idle());
    notes.lookups = None;
    notes.supplement.failed_checks = 0;
    notes.supplement.doubt_retention_ms = whole_retention_ms;
    let time_left = found.time_left.unwrap_or(terms.doubt_retention);
    swap(doubt(id, owner, submit, &notes, time_left.clamp(Duration::from_millis(1), FOREVER)))
}

/// How long the record's own layer would keep it once it is done, as far as that can be told.
fn done_retention(terms: &Terms, found: &Found, unsettled: Option<&Unsettled>) -> Duration {
    let recorded = match unsettled {
        Some(Unsettled { notes: Some(notes), .. }) => Duration::from_millis(notes.retention_ms),
        Some(Unsettled { submit, .. }) if !submit.transactional => submit.retention(),
        Some(_) => Duration::ZERO,
        // Its layer may keep records for much longer than this one does.
        None => found.time_left.unwrap_or_default().max(terms.retention),
    };
    if recorded.is_zero() { terms.retention } else { recorded.min(FOREVER) }
}

/// Finishes an open step, or replaces a value that no run can use. A value that later steps may
/// have relied on is never replaced.
pub(super) fn finish_step_by_finding(
    terms: &Terms,
    notes: &mut Notes<'_>,
    name: &str,
    value: Vec<u8>,
) -> Result<(), ResolveError> {
    let is_unreadable = notes.supplement.unreadable_step.as_deref() == Some(name);
    match notes.step(name) {
        None => return Err(ResolveError::NoSuchStep { name: name.to_owned() }),
        Some(StepState::Finished(stored)) if !is_unreadable || *stored == value => {
            return Err(ResolveError::StepFinished { name: name.to_owned() });
        }
        Some(_) if !has_room(terms, notes, name, &value) => return Err(ResolveError::TooLarge),
        Some(_) => notes.set_step(name, StepState::Finished(value)),
    }
    notes.supplement.unreadable_step.take_if(|_| is_unreadable);
    Ok(())
}

/// The write that cuts `dropped` bytes off a done record. The head stays as it is, so an owner
/// whose last reply was lost still meets its own name.
pub(crate) fn erase(id: RecordId, found: &Found, dropped: usize) -> Swap {
    let kept = found.value[..found.value.len().saturating_sub(dropped)].to_vec();
    // No time at all would delete the record.
    let ttl = found.time_left.unwrap_or(FOREVER).clamp(Duration::from_millis(1), FOREVER);
    Swap { expected: Some(found.value.clone()), write: Write::new(id, kept.into(), ttl) }
}

/// A record that only marks its id as taken. It is done, so that no scan lists it.
pub(crate) fn marker(id: RecordId, owner: Owner, padding: &[u8], lifetime: Duration) -> Write {
    let record = Record { owner, state: State::Done { payload: None } };
    Write::new(id, record.encode(padding), lifetime)
}

/// Makes a token's record claimable for `lifetime`.
pub(crate) fn issue(id: RecordId, owner: Owner, lifetime: Duration) -> Swap {
    let value = Record { owner, state: State::Free { series: owner } }.encode(&[]);
    Swap { expected: None, write: Write::claim(id, value, lifetime) }
}
