//! What a submit, or a sweep, does about the record that it finds.

use std::time::Duration;

use bytes::Bytes;

use crate::RecordId;
use crate::digest::{self, Digest};
use crate::engine::terms::{FOREVER, FREE_LIFETIME, Kind, Mode, OnDoubt, Terms};
use crate::format::{
    Notes, Origin, Owner, Preface, Record, Remembers, State, Submit, Tag, Unsettled,
};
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

/// Who is asking. Its payload and origin are compared with the record's, where both have them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Wish {
    pub(crate) payload: Option<Digest>,
    pub(crate) origin: Origin,
    /// A sweep has no request, so it can only reconcile.
    pub(crate) is_sweep: bool,
}

impl Wish {
    fn has_other_order(&self, recorded: Origin) -> bool {
        differ::<Tag>(self.origin.order, recorded.order)
    }

    fn has_other_host(&self, recorded: Origin) -> bool {
        differ::<Tag>(self.origin.host, recorded.host)
    }
}

fn differ<T: PartialEq>(sent: Option<T>, recorded: Option<T>) -> bool {
    sent.zip(recorded).is_some_and(|(sent, recorded)| sent != recorded)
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
    /// `None` for a record that is free.
    pub(super) doubt: Option<Unsettled>,
}

/// Why a record may be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Reason {
    /// Nothing has happened. It stays claimable for `lifetime` if the run fails.
    Free { lifetime: Duration, was_in_doubt: bool, pins_payload: bool },
    /// [`OnDoubt::Rerun`].
    Rerun,
    /// Its effects are all in its steps. `idle` is the time since its last lease ended.
    Resume { idle: Duration },
    /// The reconciler is to be called.
    Lookup { idle: Duration, time_left: Duration, may_run_steps: bool },
}

impl Reason {
    pub(super) fn free(lifetime: Duration, remembers: Remembers) -> Self {
        let (was_in_doubt, pins_payload) =
            (remembers != Remembers::Nothing, remembers.payload().is_some());
        Self::Free { lifetime, was_in_doubt, pins_payload }
    }
}

impl Prior {
    pub(crate) fn is_for_lookup(&self) -> bool {
        matches!(self.reason, Reason::Lookup { .. })
    }
}

/// What the caller of a submit hears in place of its own work's result.
#[derive(Clone, Debug)]
pub(crate) enum Verdict {
    Running,
    /// An earlier run's effect can land for this much longer.
    InGrace(Duration),
    Done(Replay),
    Reused,
    /// The submit was begun under another host name. With its answer, if it is done.
    OtherHost(Option<Bytes>),
    /// With the pause after which a retry can help, if it can.
    InDoubt(Option<Duration>),
    NotIssued,
    /// With the time left.
    CoolingDown(Duration),
    /// The store failed, and nothing is known of the record.
    Unavailable(StoreError),
    /// As `Unavailable`, but this may well be a duplicate, so it must not bypass the store.
    Withheld(StoreError),
    /// The database turned the run's writes down, and nothing was changed.
    CommitRefused(StoreError),
    /// The run had no effect, and its code has a mistake that the log names.
    Misconfigured,
}

/// A finished run, as its repeat finds it.
#[derive(Clone, Debug)]
pub(crate) struct Replay {
    pub(crate) answer: Bytes,
    /// The time since the run ended, by the store's clock. It is known only for a run with no key.
    pub(crate) age: Option<Duration>,
    /// The repeat is known to have arrived before the run ended.
    pub(crate) overlapped: bool,
    /// The run, if it has put cookies aside.
    cookies_of: Option<Owner>,
}

impl Replay {
    /// For the request whose own run has stored `answer`.
    pub(super) fn of_own(answer: Bytes) -> Self {
        Self { answer, age: None, overlapped: true, cookies_of: None }
    }

    /// The record that holds the run's cookies for a few seconds.
    pub(crate) fn cookies(&self) -> Option<RecordId> {
        self.cookies_of.map(cookies_id)
    }
}

pub(super) fn cookies_id(run: Owner) -> RecordId {
    RecordId::from_bytes(digest::of_fields([&b"cookies"[..], &run]))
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
        State::Free { .. } => Remembers::decode(rest).payload(),
    };
    let free = |series, lifetime, remembers| {
        let reason = Reason::free(lifetime, remembers);
        Claim(Some(Box::new(Prior { value: value.clone(), series, reason, doubt: None })))
    };

    match (record.state, terms.kind, *time_left) {
        (State::Pending { .. }, Kind::Lock, _) => Refuse(Verdict::Running),
        (State::Done { .. }, Kind::Lock, Some(left)) => {
            Refuse(Verdict::CoolingDown(left.min(FOREVER)))
        }
        _ if differ(wish.payload, recorded) => Refuse(Verdict::Reused),
        (State::Done { .. }, Kind::Lock, None)
        | (State::Free { .. }, Kind::Token, None)
        | (State::Pending { .. }, _, None) => Read,

        (State::Done { .. }, ..) => meet_done(wish, found, record.owner, rest),
        (State::Free { series }, Kind::Token, Some(left)) => {
            free(series, left, Remembers::decode(rest))
        }
        (State::Free { series }, ..) => free(series, FREE_LIFETIME, Remembers::decode(rest)),

        (State::Pending { submit, .. }, _, Some(left)) => match in_transaction {
            _ if !submit.has_lapsed(left) => Refuse(Verdict::Running),
            None => Probe,
            Some(true) => Refuse(Verdict::Running),
            // Its commit checks the owner, so it has had no effect and never will.
            Some(false) if submit.transactional && !submit.doubtful => {
                let remembers = recorded.map_or(Remembers::Nothing, Remembers::Payload);
                free(submit.series, FREE_LIFETIME, remembers)
            }
            Some(false) => meet_doubt(terms, wish, found),
        },
        (State::InDoubt { .. }, ..) => meet_doubt(terms, wish, found),
    }
}

fn meet_done(wish: Wish, found: &Found, run: Owner, rest: &[u8]) -> Next {
    let (preface, answer) = Preface::split(rest);
    let answer = found.value.slice_ref(answer);
    let age = match (preface.retention_ms, found.time_left) {
        _ if wish.has_other_order(preface.origin) => return Next::Refuse(Verdict::Reused),
        _ if wish.has_other_host(preface.origin) => {
            return Next::Refuse(Verdict::OtherHost(Some(answer)));
        }
        (Some(_), None) if preface.depends_on_age => return Next::Read,
        (Some(retention), Some(left)) => {
            Some(Duration::from_millis(retention).saturating_sub(left))
        }
        _ => None,
    };
    let cookies_of = preface.has_cookies.then_some(run);
    Next::Refuse(Verdict::Done(Replay { answer, age, overlapped: false, cookies_of }))
}

/// Whether this doubt is for the reconciler of these terms. One that looks up charges would find no
/// trace of a refund, and say "no effect".
fn is_reconcilers(terms: &Terms, notes: &Notes<'_>) -> bool {
    notes.reconciler.is_some()
        && notes.reconciler.as_deref() == terms.reconciler.as_deref()
        && notes.namespace == terms.namespace
        && notes.description.is_job() == (terms.kind == Kind::Job)
}

fn meet_doubt(terms: &Terms, wish: Wish, found: &Found) -> Next {
    let Some(doubt) = Unsettled::decode(&found.value) else {
        return Next::Refuse(Verdict::InDoubt(None));
    };
    let none = Notes::default();
    let notes = doubt.notes.as_ref().unwrap_or(&none);
    let resumes = terms.mode == Mode::Steps && notes.resumable;
    let (is_retry, idle) = (resumes && !wish.is_sweep, found.idle());

    let reason = match found.time_left {
        _ if wish.has_other_order(notes.supplement.origin) => Err(Verdict::Reused),
        _ if wish.has_other_host(notes.supplement.origin) => Err(Verdict::OtherHost(None)),
        _ if !is_retry && !is_reconcilers(terms, notes) => match terms.on_doubt {
            OnDoubt::Rerun if !notes.has_begun => Ok(Reason::Rerun),
            _ => Err(Verdict::InDoubt(None)),
        },
        None => return Next::Read,
        Some(_) if is_retry => match pause_between_checks(notes).saturating_sub(idle) {
            Duration::ZERO => Ok(Reason::Resume { idle }),
            pause => Err(Verdict::InDoubt(Some(pause))),
        },
        Some(time_left) => {
            let pause = match notes.lookups {
                // Its client gets the first chance to finish it.
                None if resumes && !is_stuck(notes) => Duration::from_millis(notes.grace_ms),
                _ => pause_between_lookups(notes),
            };
            let lookup = Reason::Lookup { idle, time_left, may_run_steps: resumes };
            if idle < pause { Err(until_next_lookup(notes, idle)) } else { Ok(lookup) }
        }
    };
    match reason {
        Ok(reason) => {
            let (value, series) = (found.value.clone(), doubt.submit.series);
            Next::Claim(Some(Box::new(Prior { value, series, reason, doubt: Some(doubt) })))
        }
        Err(verdict) => Next::Refuse(verdict),
    }
}

/// Whether retries have gone on for two graces and begun no step. Their client is never away for
/// long, and must not keep the submit from the sweep that could finish it.
pub(super) fn is_stuck(notes: &Notes<'_>) -> bool {
    notes.served_ms >= notes.grace_ms.saturating_mul(2)
}

/// Doubles from an eighth of the grace, or a second if that is less, to 64 times as much.
fn back_off(notes: &Notes<'_>, failures: u32) -> Duration {
    let first = Duration::from_millis((notes.grace_ms / 8).clamp(20, 1000));
    first * (1 << failures.saturating_sub(1).min(6))
}

pub(super) fn pause_between_checks(notes: &Notes<'_>) -> Duration {
    match notes.supplement.failed_checks {
        0 => Duration::ZERO,
        failures => back_off(notes, failures),
    }
}

fn pause_between_lookups(notes: &Notes<'_>) -> Duration {
    let Some(lookups) = notes.lookups else { return Duration::ZERO };
    let (pause, grace_left) = (back_off(notes, lookups.count), notes.grace_left(Duration::ZERO));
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
