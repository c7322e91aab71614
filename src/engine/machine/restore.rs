//! What a journal keeps of a record, and what it writes back after the store has lost data.
//!
//! The store may hold nothing, an older value from a snapshot or a replica, or a newer value that
//! was never lost. Where the rules cannot tell older from newer, they keep the submit from running.

use std::time::Duration;

use super::hold::Swap;
use super::settle::doubt;
use crate::RecordId;
use crate::format::{
    Notes, Owner, Preface, Record, Remembers, State, StepRecord, StepState, Unsettled,
};
use crate::store::{Entry, Write};

/// Every answer starts with its status.
const STATUS_LENGTH: usize = 2;
/// Starts the owner of a doubt that these rules have made up. Under the name of its run, that run
/// would take the doubt for its own last write, and would stop recording its steps.
const RESTORED: &[u8; 8] = b"restored";

/// What a record in a journal stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Journaled {
    Success,
    /// A claim whose lease has not lapsed, so nobody else can have changed the record.
    Running,
    /// Another instance or an operator may have settled it since.
    Doubt,
}

impl Journaled {
    /// `None` for a record that is free, or cannot be read.
    pub(crate) fn of(value: &[u8], time_left: Duration) -> Option<Self> {
        match Record::decode(value)?.0.state {
            State::Done { .. } => Some(Self::Success),
            State::Pending { submit, .. } if !submit.has_lapsed(time_left) => Some(Self::Running),
            State::Pending { .. } | State::InDoubt { .. } => Some(Self::Doubt),
            State::Free { .. } => None,
        }
    }
}

/// The part of a value that a journal keeps, which of a response is only its status.
pub(crate) fn without_response(value: &[u8]) -> &[u8] {
    match Record::decode(value) {
        Some((Record { state: State::Done { .. }, .. }, rest)) => {
            let response = Preface::split(rest).1.len().saturating_sub(STATUS_LENGTH);
            &value[..value.len() - response]
        }
        _ => value,
    }
}

/// Whether the value alone shows that there is nothing to restore.
pub(crate) fn is_intact(kept: &[u8], found: &[u8]) -> bool {
    let is_done = |(record, _): (Record, _)| matches!(record.state, State::Done { .. });
    // A value that cannot be read is in doubt, and may be newer.
    kept == found || Record::decode(found).is_none_or(is_done)
}

/// The write that puts the journal's entry `kept` back, if the store needs it.
pub(crate) fn restore(id: RecordId, kept: &Entry, found: Option<&Entry>) -> Option<Swap> {
    if found.is_some_and(|found| is_intact(&kept.value, &found.value)) {
        return None;
    }
    let as_it_was = || Write::new(id, kept.value.clone(), kept.ttl);
    let write = match Journaled::of(&kept.value, kept.ttl)? {
        Journaled::Success => as_it_was(),
        Journaled::Running => {
            let is_stale =
                |found: &Entry| is_older_than_run(&kept.value, &found.value) == Some(true);
            found.is_none_or(is_stale).then(as_it_was)?
        }
        Journaled::Doubt => {
            let ours = Unsettled::decode(&kept.value)?;
            let again = || if has_steps(&ours) { freeze(id, &ours, kept.ttl) } else { as_it_was() };
            // The store has every step that the run began, so it can be resumed as after a crash.
            let end_claim = |claim: &Unsettled| match has_steps(&ours) {
                true => restart_grace(id, claim, &ours, kept.ttl),
                false => as_it_was(),
            };
            match found.map(|found| (found, Unsettled::decode(&found.value))) {
                None => again(),
                Some((found, None)) if !is_older_free(&found.value, ours.owner) => return None,
                Some((found, None)) if may_have_freed(&found.value, &ours) => {
                    restart_grace(id, &ours, &ours, kept.ttl)
                }
                Some((_, None)) => again(),
                Some((_, Some(theirs))) if is_frozen(&theirs) => return None,
                Some((_, Some(theirs))) if has_lost_steps(&theirs, &ours) => again(),
                Some((found, Some(theirs))) => match theirs.is_pending {
                    _ if missing_steps(&theirs, &ours).next().is_some() => {
                        restart_grace(id, &theirs, &ours, found.ttl.max(kept.ttl))
                    }
                    // Our run's earlier claim does not say how the run ended.
                    true if theirs.owner == ours.owner && !ours.is_pending => end_claim(&theirs),
                    true if !theirs.submit.has_lapsed(found.ttl) => return None,
                    // Our run's earlier lease makes the grace look older than it is.
                    true if theirs.owner == ours.owner => end_claim(&theirs),
                    _ if theirs.last_run() == ours.last_run() => return None,
                    _ => restart_grace(id, &theirs, &ours, found.ttl.max(kept.ttl)),
                },
            }
        }
    };
    Some(Swap { expected: found.map(|found| found.value.clone()), write })
}

/// Whether the run that wrote the claim `kept` is entitled to replace `found`.
fn is_older_than_run(kept: &[u8], found: &[u8]) -> Option<bool> {
    let (Record { owner, state: State::Pending { submit, renewals } }, _) = Record::decode(kept)?
    else {
        return None;
    };
    let (theirs, _) = Record::decode(found)?;
    Some(match theirs.state {
        State::Pending { renewals: landed, .. } if theirs.owner == owner => landed < renewals,
        // The run has ended, and its last write has landed.
        _ if theirs.owner == owner => false,
        // It is from an earlier try, since nobody can have taken over from a live claim.
        State::Pending { submit: earlier, .. } | State::InDoubt { submit: earlier } => {
            earlier.series == submit.series
        }
        State::Free { .. } => is_older_free(found, owner),
        State::Done { .. } => false,
    })
}

/// Whether the value is free, and may date from before the run of `owner`. It is known to be newer
/// if that run wrote it, or began its series.
fn is_older_free(value: &[u8], owner: Owner) -> bool {
    Record::decode(value).is_some_and(|(record, _)| match record.state {
        State::Free { series } => record.owner != owner && series != owner,
        _ => false,
    })
}

fn has_steps(doubt: &Unsettled) -> bool {
    doubt.notes.as_ref().is_some_and(|notes| notes.has_begun)
}

fn steps_of(doubt: &Unsettled) -> impl Iterator<Item = &StepRecord> {
    doubt.notes.iter().flat_map(|notes| &notes.steps)
}

/// The steps of `ours` that a retry which trusted `theirs` could repeat.
fn missing_steps<'a>(
    theirs: &'a Unsettled,
    ours: &'a Unsettled,
) -> impl Iterator<Item = &'a StepRecord> {
    steps_of(ours).filter(|step| steps_of(theirs).all(|known| known.name != step.name))
}

/// Whether `theirs` lacks a step because it is older. It can also lack an open step because a later
/// run or a reconciler has found that the step had no effect.
fn has_lost_steps(theirs: &Unsettled, ours: &Unsettled) -> bool {
    let is_older = theirs.owner == ours.owner || theirs.owner == ours.submit.series;
    // A frozen doubt lists even its finished steps as open.
    let is_certain = is_older || is_frozen(ours);
    missing_steps(theirs, ours).any(|step| is_certain || step.state != StepState::Open)
}

/// Whether this free value may come from finding that the open steps of `ours` had no effect.
fn may_have_freed(value: &[u8], ours: &Unsettled) -> bool {
    let follows_doubt = |(_, rest)| Remembers::decode(rest) != Remembers::Nothing;
    has_steps(ours)
        && Record::decode(value).is_some_and(follows_doubt)
        && steps_of(ours).all(|step| step.state == StepState::Open)
}

/// A doubt that only an operator can settle, because later steps may have been lost. No retry
/// resumes it, no reconciler owns it, and `OnDoubt::Rerun` leaves begun steps alone. The steps keep
/// only their names, since their values may have been erased.
fn freeze(id: RecordId, ours: &Unsettled, time_left: Duration) -> Write {
    let mut notes = with_full_grace(ours);
    (notes.resumable, notes.reconciler, notes.supplement.unreadable_step) = (false, None, None);
    notes.steps.iter_mut().for_each(|step| step.state = StepState::Open);
    restored_doubt(id, ours, &notes, time_left)
}

fn is_frozen(doubt: &Unsettled) -> bool {
    let is_left_alone = |notes: &Notes<'_>| !notes.resumable && notes.reconciler.is_none();
    !doubt.is_pending && has_steps(doubt) && doubt.notes.as_ref().is_some_and(is_left_alone)
}

/// The store may have an older run of the submit, whose grace is over while the effect of ours can
/// still land. So that doubt waits for a whole grace again, and has our open steps too.
fn restart_grace(id: RecordId, theirs: &Unsettled, ours: &Unsettled, time_left: Duration) -> Write {
    let mut notes = with_full_grace(theirs);
    missing_steps(theirs, ours).for_each(|step| notes.set_step(&step.name, StepState::Open));
    restored_doubt(id, theirs, &notes, time_left)
}

fn restored_doubt(id: RecordId, of: &Unsettled, notes: &Notes<'_>, time_left: Duration) -> Write {
    let mut owner = of.owner;
    owner[..RESTORED.len()].copy_from_slice(RESTORED);
    doubt(id, owner, of.submit, notes, time_left)
}

/// Whether a restore made this doubt. A run that outlived its lease may replace it with a success.
pub(crate) fn is_restored_doubt(value: &[u8]) -> bool {
    Record::decode(value).is_some_and(|(record, _)| record.owner.starts_with(RESTORED))
}

fn with_full_grace(doubt: &Unsettled) -> Notes<'static> {
    let mut notes =
        Notes { served_ms: 0, lookups: None, ..doubt.notes.clone().unwrap_or_default() };
    notes.supplement.doubt_retention_ms = Some(doubt.doubt_retention_ms());
    notes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::Submit;

    const DAY: Duration = Duration::from_hours(24);
    const ID: RecordId = RecordId::from_bytes([0; 32]);
    /// Runs of one series, in order. The first gives the series its name.
    const FIRST: u8 = 1;
    const SECOND: u8 = 2;
    const THIRD: u8 = 3;

    fn entry(owner: u8, state: State, rest: &[u8], ttl: Duration) -> Entry {
        Entry::new(Record { owner: [owner; 16], state }.encode(rest), ttl)
    }

    fn submit() -> Submit {
        let (payload, series, retention_ms) = (Some([7; 32]), [FIRST; 16], 86_400_000);
        Submit { payload, series, retention_ms, transactional: false, doubtful: false }
    }

    /// Each letter is a step, which is finished if it is a capital.
    fn notes(steps: &str) -> Vec<u8> {
        let step = |name: char| StepRecord {
            name: name.to_lowercase().to_string(),
            state: match name.is_uppercase() {
                true => StepState::Finished(b"secret".to_vec()),
                false => StepState::Open,
            },
        };
        let (steps, mut bytes) = (Vec::from_iter(steps.chars().map(step)), Vec::new());
        let (has_begun, reconciler) = (!steps.is_empty(), Some("charges".into()));
        Notes { steps, has_begun, reconciler, resumable: true, served_ms: 9, ..Notes::default() }
            .append_to(&mut bytes);
        bytes
    }

    fn running(owner: u8, renewals: u32, steps: &str) -> Entry {
        let state = State::Pending { submit: submit(), renewals };
        entry(owner, state, &notes(steps), DAY + Duration::from_secs(1))
    }

    fn lapsed(owner: u8, steps: &str) -> Entry {
        Entry::new(running(owner, 0, steps).value, DAY / 2)
    }

    fn in_doubt(owner: u8, steps: &str) -> Entry {
        entry(owner, State::InDoubt { submit: submit() }, &notes(steps), DAY / 2)
    }

    fn done(owner: u8) -> Entry {
        entry(owner, State::Done { payload: Some([7; 32]) }, &[0, 201], DAY / 3)
    }

    fn free(owner: u8) -> Entry {
        entry(owner, State::Free { series: [FIRST; 16] }, &[], DAY)
    }

    fn freed_from_doubt(owner: u8) -> Entry {
        entry(owner, State::Free { series: [FIRST; 16] }, Remembers::Doubt.as_bytes(), DAY)
    }

    fn outcome(kept: &Entry, found: Option<&Entry>) -> &'static str {
        let Some(Swap { expected, write }) = restore(ID, kept, found) else { return "left" };
        assert_eq!((expected, write.ttl), (found.map(|found| found.value.clone()), kept.ttl));
        if write.value == kept.value {
            return "restored";
        }
        let doubt = Unsettled::decode(&write.value).unwrap();
        assert!(is_restored_doubt(&write.value) && doubt.submit.payload == submit().payload);
        assert_eq!(doubt.notes.as_ref().unwrap().served_ms, 0);
        if !is_frozen(&doubt) {
            let ours = Unsettled::decode(&kept.value).unwrap();
            assert_eq!(missing_steps(&doubt, &ours).count(), 0);
            return "grace restarted";
        }
        assert!(!write.value.windows(6).any(|bytes| bytes == b"secret"));
        "frozen"
    }

    #[test]
    fn a_frozen_doubt_is_frozen_again_after_another_loss() {
        let frozen = restore(ID, &in_doubt(THIRD, "AB"), None).unwrap().write;
        let kept = Entry::new(frozen.value, frozen.ttl);
        let again = restore(ID, &kept, Some(&in_doubt(SECOND, "A"))).unwrap().write;
        assert!(is_frozen(&Unsettled::decode(&again.value).unwrap()));
    }

    #[test]
    fn each_entry_replaces_only_what_may_be_older() {
        let unreadable = Entry::new("newer".into(), DAY);
        let cases = [
            (done(SECOND), None, "restored"),
            (done(SECOND), Some(free(FIRST)), "restored"),
            (done(SECOND), Some(running(THIRD, 0, "")), "restored"),
            (done(SECOND), Some(in_doubt(FIRST, "a")), "restored"),
            (done(SECOND), Some(done(FIRST)), "left"),
            (done(SECOND), Some(unreadable), "left"),
            (running(SECOND, 1, "Ab"), None, "restored"),
            (running(SECOND, 1, "Ab"), Some(running(SECOND, 0, "a")), "restored"),
            (running(SECOND, 1, "Ab"), Some(running(SECOND, 2, "AB")), "left"),
            (running(SECOND, 1, "Ab"), Some(in_doubt(FIRST, "a")), "restored"),
            (running(SECOND, 1, ""), Some(free(FIRST)), "restored"),
            (running(SECOND, 1, ""), Some(free(SECOND)), "left"),
            (in_doubt(SECOND, ""), None, "restored"),
            (in_doubt(SECOND, ""), Some(free(FIRST)), "restored"),
            (in_doubt(FIRST, ""), Some(free(THIRD)), "left"),
            (in_doubt(SECOND, ""), Some(done(THIRD)), "left"),
            (in_doubt(SECOND, ""), Some(running(THIRD, 0, "")), "left"),
            (in_doubt(SECOND, ""), Some(running(SECOND, 0, "")), "restored"),
            (in_doubt(SECOND, ""), Some(lapsed(FIRST, "")), "grace restarted"),
            (in_doubt(SECOND, "Ab"), None, "frozen"),
            (lapsed(SECOND, "Ab"), None, "frozen"),
            (in_doubt(SECOND, "Ab"), Some(in_doubt(FIRST, "a")), "frozen"),
            (in_doubt(SECOND, "Ab"), Some(running(FIRST, 0, "A")), "frozen"),
            (in_doubt(SECOND, "Ab"), Some(in_doubt(SECOND, "Ab")), "left"),
            (in_doubt(SECOND, "Ab"), Some(in_doubt(THIRD, "ABc")), "grace restarted"),
            (in_doubt(SECOND, "Ab"), Some(running(THIRD, 0, "AB")), "left"),
            (in_doubt(SECOND, "AB"), Some(running(SECOND, 0, "Ab")), "grace restarted"),
            (lapsed(SECOND, "AB"), Some(lapsed(SECOND, "Ab")), "grace restarted"),
            (in_doubt(SECOND, "Ab"), Some(running(SECOND, 0, "A")), "frozen"),
            (in_doubt(SECOND, "Ab"), Some(in_doubt(THIRD, "A")), "grace restarted"),
            (in_doubt(SECOND, "AB"), Some(in_doubt(THIRD, "A")), "frozen"),
            (in_doubt(SECOND, "a"), Some(freed_from_doubt(THIRD)), "grace restarted"),
            (in_doubt(SECOND, "Ab"), Some(freed_from_doubt(THIRD)), "frozen"),
            (in_doubt(SECOND, "a"), Some(free(THIRD)), "frozen"),
            (free(SECOND), None, "left"),
        ];
        for (case, (kept, found, expected)) in cases.iter().enumerate() {
            assert_eq!(outcome(kept, found.as_ref()), *expected, "case {case}");
        }
    }
}
