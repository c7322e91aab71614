//! What a submit, or a sweep, does about the record that it finds.

use std::time::Duration;

use bytes::Bytes;

use crate::digest::Digest;
use crate::engine::notes::Notes;
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State, Submit};
use crate::engine::terms::{FOREVER, Kind, OnDoubt, Terms};
use crate::store::{Entry, StoreError};

/// What is known of a live record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Found {
    pub(crate) value: Bytes,
    /// A write that loses learns the value alone.
    pub(crate) time_left: Option<Duration>,
    /// Whether a transaction holds its row, once that has been probed.
    pub(crate) in_transaction: Option<bool>,
}

impl Found {
    pub(crate) fn by_write(value: Bytes) -> Self {
        Self { value, time_left: None, in_transaction: None }
    }

    pub(crate) fn by_read(entry: Entry) -> Self {
        Self { value: entry.value, time_left: Some(entry.ttl), in_transaction: None }
    }

    /// For a doubt, the time since its last lease ended, by the store's clock.
    pub(crate) fn idle(&self) -> Duration {
        let submit = Record::decode(&self.value).and_then(|(record, _)| record.submit());
        let idle = |(submit, left): (Submit, _)| submit.retention().saturating_sub(left);
        submit.zip(self.time_left).map(idle).unwrap_or_default()
    }
}

/// Who is asking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wish {
    /// Compared with the record's, where both have one.
    pub(crate) payload: Option<Digest>,
    /// A sweep has no request, so it can only reconcile.
    pub(crate) is_sweep: bool,
    /// A handler of this layer has succeeded without its steps, so having none proves nothing.
    pub(crate) covers_other_routes: bool,
}

pub(crate) enum Next {
    Read,
    /// Find out whether a transaction holds the row.
    Probe,
    Claim(Option<Box<Prior>>),
    Refuse(Verdict),
}

/// What a claim replaces.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Prior {
    pub(super) value: Bytes,
    pub(super) series: Owner,
    pub(super) reason: Reason,
}

/// Why a record may be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reason {
    /// Nothing has happened. It stays claimable this long if the run fails.
    Free { lifetime: Duration, payload_is_fixed: bool },
    /// [`OnDoubt::Rerun`].
    Rerun,
    /// Its effects are all in its steps. `idle` is the time since its last lease ended.
    Resume { idle: Duration },
    /// The reconciler is to be called.
    Lookup { idle: Duration, time_left: Duration, may_run_steps: bool },
}

impl Prior {
    pub(crate) fn is_for_lookup(&self) -> bool {
        matches!(self.reason, Reason::Lookup { .. })
    }
}

/// Why a submit does not run.
#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    Running,
    /// An earlier run's effect can land for this much longer.
    InGrace(Duration),
    /// With the stored answer.
    Done(Bytes),
    Reused,
    /// With the pause after which a retry can help, if it can.
    InDoubt(Option<Duration>),
    NotIssued,
    /// With the time left.
    CoolingDown(Duration),
    /// The store failed, and nothing is known of the record.
    Unavailable(StoreError),
    /// As `Unavailable`, but this may well be a duplicate, so it must not bypass the store.
    Withheld(StoreError),
}

/// `found` is `None` for a record that is absent.
pub(crate) fn meet(terms: &Terms, wish: Wish, found: Option<&Found>) -> Next {
    use Next::{Claim, Probe, Read, Refuse};

    let Some(found @ Found { value, time_left, in_transaction }) = found else {
        return if terms.kind == Kind::Token { Refuse(Verdict::NotIssued) } else { Claim(None) };
    };
    let Some((record, rest)) = Record::decode(value) else {
        return Refuse(Verdict::InDoubt(None));
    };
    let recorded = match record.state {
        State::Pending { submit, .. } | State::InDoubt { submit } => submit.payload,
        State::Done { payload } => payload,
        State::Free { .. } => rest.try_into().ok(),
    };
    let free = |series, lifetime| {
        take_over(found, series, Reason::Free { lifetime, payload_is_fixed: recorded.is_some() })
    };

    match (record.state, terms.kind, *time_left) {
        (State::Pending { .. }, Kind::Lock, _) => Refuse(Verdict::Running),
        (State::Done { .. }, Kind::Lock, Some(left)) => {
            Refuse(Verdict::CoolingDown(left.min(FOREVER)))
        }
        _ if wish.payload.zip(recorded).is_some_and(|(sent, recorded)| sent != recorded) => {
            Refuse(Verdict::Reused)
        }
        (State::Done { .. }, Kind::Lock, None)
        | (State::Free { .. }, Kind::Token, None)
        | (State::Pending { .. }, _, None) => Read,

        (State::Done { .. }, ..) => Refuse(Verdict::Done(value.slice_ref(rest))),
        (State::Free { series }, Kind::Token, Some(left)) => free(series, left),
        (State::Free { series }, ..) => free(series, FREE_LIFETIME),

        (State::Pending { submit, .. }, _, Some(left)) => match in_transaction {
            _ if !submit.has_lapsed(left) => Refuse(Verdict::Running),
            None => Probe,
            Some(true) => Refuse(Verdict::Running),
            // Its commit checks the owner, so it has had no effect and never will.
            Some(false) if submit.transactional && !submit.doubtful => {
                free(submit.series, FREE_LIFETIME)
            }
            Some(false) => meet_doubt(terms, wish, found, submit, rest),
        },
        (State::InDoubt { submit }, ..) => meet_doubt(terms, wish, found, submit, rest),
    }
}

fn meet_doubt(terms: &Terms, wish: Wish, found: &Found, submit: Submit, notes: &[u8]) -> Next {
    let notes = match Notes::decode(notes) {
        None if !notes.is_empty() => return Next::Refuse(Verdict::InDoubt(None)),
        notes => notes.unwrap_or_default(),
    };
    let resumes =
        terms.resumable && notes.resumable && (notes.has_begun || !wish.covers_other_routes);
    // One that looks up charges would find no trace of a refund, and say "no effect".
    let reconciles = notes.reconciler.is_some()
        && notes.reconciler == terms.reconciler.as_deref()
        && notes.namespace == terms.namespace;
    if !reconciles && (wish.is_sweep || !resumes) {
        return match terms.on_doubt {
            OnDoubt::Rerun if !notes.has_begun => take_over(found, submit.series, Reason::Rerun),
            _ => Next::Refuse(Verdict::InDoubt(None)),
        };
    }

    let Some(time_left) = found.time_left else { return Next::Read };
    let idle = found.idle();
    if resumes && !wish.is_sweep {
        return take_over(found, submit.series, Reason::Resume { idle });
    }
    let pause = match notes.lookups {
        // Its client gets the first chance to finish it.
        None if resumes && !is_stuck(&notes) => Duration::from_millis(notes.grace_ms),
        _ => pause_between_lookups(&notes),
    };
    if idle < pause {
        return Next::Refuse(until_next_lookup(&notes, idle));
    }
    take_over(found, submit.series, Reason::Lookup { idle, time_left, may_run_steps: resumes })
}

fn take_over(found: &Found, series: Owner, reason: Reason) -> Next {
    Next::Claim(Some(Box::new(Prior { value: found.value.clone(), series, reason })))
}

/// Whether retries have gone on for two graces and begun no step. Their client is never away for
/// long, and must not keep the submit from the sweep that could finish it.
pub(super) fn is_stuck(notes: &Notes<'_>) -> bool {
    notes.served_ms >= notes.grace_ms.saturating_mul(2)
}

/// Doubles from an eighth of the grace, or a second if that is less, to 64 times as much.
fn pause_between_lookups(notes: &Notes<'_>) -> Duration {
    let Some(lookups) = notes.lookups else { return Duration::ZERO };
    let first = Duration::from_millis((notes.grace_ms / 8).clamp(20, 1000));
    let pause = first * (1 << lookups.count.saturating_sub(1).min(6));
    let grace_left = notes.grace_left(Duration::ZERO);
    if lookups.found_no_effect && notes.steps.is_empty() { pause.min(grace_left) } else { pause }
}

/// What a retry hears between two calls of the reconciler.
pub(super) fn until_next_lookup(notes: &Notes<'_>, idle: Duration) -> Verdict {
    let found_no_effect = notes.lookups.is_some_and(|lookups| lookups.found_no_effect);
    let grace_left = notes.grace_left(idle);
    if found_no_effect && (!grace_left.is_zero() || notes.steps.is_empty()) {
        return Verdict::InGrace(grace_left);
    }
    Verdict::InDoubt(Some(pause_between_lookups(notes).saturating_sub(idle)))
}
