//! What an owner knows and writes while it runs: its claim and its renewals.

use std::time::Duration;

use bytes::Bytes;

use super::meet::{Found, Prior, Reason, Wish, is_stuck};
use crate::RecordId;
use crate::engine::notes::{Description, Lookups, Notes, StepState};
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State, Submit};
use crate::engine::terms::{FOREVER, Kind, Terms};
use crate::store::{Write, Written, millis};

/// Taking over a transactional run is always safe, so after a crash a retry need not wait long.
const TRANSACTIONAL_LEASE: Duration = Duration::from_secs(2);

/// A write that lands only if the record holds `expected`, or is absent where that is `None`.
#[derive(Clone)]
pub(crate) struct Swap {
    pub(crate) expected: Option<Bytes>,
    pub(crate) write: Write,
}

/// One owner's view of its record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Hold {
    pub(crate) id: RecordId,
    pub(super) owner: Owner,
    pub(crate) submit: Submit,
    pub(crate) lease: Duration,
    pub(super) reason: Reason,
    /// Counts this owner's pending values, so that no two are alike.
    pub(super) renewals: u32,
    /// The last value known to have landed, or else the claim as it was sent.
    pub(crate) value: Bytes,
    /// What the next write will hold, encoded. A lock has none.
    notes: Bytes,
    /// The handler took its transaction or its steps, which account for its effects.
    pub(crate) is_covered: bool,
    /// There may be an effect that no rollback undoes.
    pub(crate) effect_began: bool,
    /// Another service may know the downstream id, which another payload would not share.
    pub(crate) payload_is_fixed: bool,
    /// The grace is an earlier run's, and goes on passing.
    pub(super) inherits_grace: bool,
    pub(super) progress: Option<Box<Progress>>,
}

/// How far this run has come through its steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Progress {
    pub(super) asked_for: Vec<String>,
    pub(super) read: Vec<String>,
    pub(super) current: Option<CurrentStep>,
    /// Once set, no step starts and the submit does not finish in this run.
    pub(super) obstacle: Option<Obstacle>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct CurrentStep {
    pub(super) name: String,
    /// An earlier run left it open.
    pub(super) was_open: bool,
    /// What its failure leaves.
    pub(super) obstacle: Obstacle,
}

/// What a retry will find in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Obstacle {
    /// Nothing that lasts.
    Passing,
    /// This much of the grace.
    Grace(Duration),
    /// Something that only a reconciler, an operator or a deploy can clear.
    Lasting,
}

pub(crate) enum Claimed {
    Won,
    /// With what the record holds instead.
    Lost(Option<Bytes>),
    /// It must be withdrawn, since by now the record may have been run by another.
    TooLate,
}

pub(crate) enum Renewed {
    Landed,
    /// An earlier write of this owner's has landed, at an unknown time, so write again.
    Again,
    Displaced,
}

impl Hold {
    pub(crate) fn claim(
        terms: &Terms,
        id: RecordId,
        wish: Wish,
        description: Description<'_>,
        owner: Owner,
        prior: Option<&Prior>,
    ) -> (Self, Swap) {
        let limits = &terms.limits;
        let (lease, retention) = match terms.kind {
            Kind::Lock => (limits.lease, Duration::ZERO),
            // The row must outlive the transaction, and after a crash it keeps the payload fixed.
            _ if terms.transactional => (
                limits.lease.min(TRANSACTIONAL_LEASE),
                terms.retention.max(limits.max_run + FREE_LIFETIME),
            ),
            _ => (limits.lease, terms.doubt_retention),
        };
        let mut submit = Submit {
            payload: wish.payload,
            series: prior.map_or(owner, |prior| prior.series),
            retention_ms: millis(retention),
            transactional: terms.transactional,
            doubtful: false,
        };
        let mut notes = Notes {
            namespace: &terms.namespace,
            description,
            by_content: terms.kind == Kind::Content,
            reconciler: terms.reconciler.as_deref(),
            retention_ms: millis(terms.retention),
            grace_ms: millis(terms.grace),
            resumable: terms.resumable && !wish.covers_other_routes,
            ..Notes::default()
        };
        if let Some(prior) = prior {
            inherit(prior, &mut submit, &mut notes);
        }

        let record = Record { owner, state: State::Pending { submit, renewals: 0 } };
        let (value, notes) = match terms.kind {
            Kind::Lock => (record.encode(&[]), Bytes::new()),
            _ => record.encode_with(|value| notes.append_to(value)),
        };
        let mut write = Write::claim(id, value.clone(), lease + submit.retention());
        write.is_provisional = terms.transactional;
        let fresh = Reason::Free { lifetime: FREE_LIFETIME, payload_is_fixed: false };
        let reason = prior.map_or(fresh, |prior| prior.reason);
        let resumes_steps = matches!(reason, Reason::Resume { .. }) && submit.doubtful;
        let hold = Self {
            id,
            owner,
            submit,
            lease,
            reason,
            renewals: 0,
            value,
            notes,
            is_covered: resumes_steps,
            effect_began: false,
            payload_is_fixed: matches!(reason, Reason::Free { payload_is_fixed: true, .. }),
            inherits_grace: resumes_steps || matches!(reason, Reason::Lookup { .. }),
            progress: None,
        };
        (hold, Swap { expected: prior.map(|prior| prior.value.clone()), write })
    }

    /// `has_lapsed` says whether the reply took a whole lease to come.
    pub(crate) fn after_claim(
        &self,
        written: Written,
        has_lapsed: impl FnOnce() -> bool,
    ) -> Claimed {
        match written {
            // A store that resends can find this very claim.
            Written::Found(found) if found != self.value => Claimed::Lost(Some(found)),
            Written::Absent => Claimed::Lost(None),
            _ if !self.submit.transactional && has_lapsed() => Claimed::TooLate,
            _ => Claimed::Won,
        }
    }

    /// Writes all that this owner knows, and starts its lease again.
    pub(crate) fn renew(&mut self, terms: &Terms) -> Swap {
        // Nobody takes a lock over by its value, and a quorum's servers must agree on it.
        if terms.kind != Kind::Lock {
            self.renewals = self.renewals.wrapping_add(1);
        }
        let state = State::Pending { submit: self.submit, renewals: self.renewals };
        let value = Record { owner: self.owner, state }.encode(&self.notes);
        let write = Write::new(self.id, value, self.lease + self.submit.retention());
        Swap { expected: Some(self.value.clone()), write }
    }

    pub(crate) fn after_renewal(&mut self, sent: Swap, written: Written) -> Renewed {
        match written {
            Written::Applied => {
                // A later write may have been answered first.
                if sent.expected.as_ref() == Some(&self.value) {
                    self.value = sent.write.value;
                }
                Renewed::Landed
            }
            Written::Found(found) if self.adopt(&found) => Renewed::Again,
            _ => Renewed::Displaced,
        }
    }

    /// Carries on from `found` if it is this owner's pending value, whose reply was lost.
    pub(crate) fn adopt(&mut self, found: &Bytes) -> bool {
        let Some((Record { state: State::Pending { .. }, .. }, notes)) = self.own(found) else {
            return false;
        };
        self.value = found.clone();
        // A transaction step whose commit lost its reply must not be dropped by the next write.
        let steps = Notes::decode(notes).map(|notes| notes.steps).unwrap_or_default();
        for step in steps.into_iter().filter(|step| step.state != StepState::Open) {
            self.edit(|notes| notes.set_step(&step.name, step.state));
            self.submit.doubtful = true;
        }
        true
    }

    /// Whether a read before the last write would let more of the grace count.
    pub(crate) fn is_serving_grace(&self) -> bool {
        self.inherits_grace && !is_stuck(&self.notes())
    }

    /// Counts the time since the last write, or a client that retries without a pause would keep
    /// the grace from passing. It is for the end of a run.
    pub(crate) fn serve_grace(&mut self, found: &Found) {
        if let Some(left) = found.time_left.filter(|_| found.value == self.value) {
            let passed = (self.lease + self.submit.retention()).saturating_sub(left);
            self.edit(|notes| notes.served_ms = served_after(notes, passed));
            self.inherits_grace = false;
        }
    }

    pub(crate) fn notes(&self) -> Notes<'_> {
        Notes::decode(&self.notes).unwrap_or_default()
    }

    pub(super) fn edit(&mut self, edit: impl FnOnce(&mut Notes<'_>)) {
        let (mut notes, mut bytes) = (self.notes(), Vec::new());
        edit(&mut notes);
        notes.append_to(&mut bytes);
        self.notes = bytes.into();
    }

    /// The record in `value` and what follows it, if this owner wrote it.
    pub(super) fn own<'a>(&self, value: &'a [u8]) -> Option<(Record, &'a [u8])> {
        Record::decode(value).filter(|(record, _)| record.owner == self.owner)
    }
}

/// Rounds down, or many quick retries would add up to more time than has passed.
fn served_after(notes: &Notes<'_>, time: Duration) -> u64 {
    notes.served_ms.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX))
}

/// Carries forward what a claim must not lose of the value that it replaces.
fn inherit<'a>(prior: &'a Prior, submit: &mut Submit, notes: &mut Notes<'a>) {
    let Some((record, rest)) = Record::decode(&prior.value) else { return };
    let earlier = |idle| {
        let notes = Notes::decode(rest).unwrap_or_default();
        Notes { served_ms: served_after(&notes, idle), ..notes }
    };
    let payload = record.submit().and_then(|submit| submit.payload);
    match prior.reason {
        Reason::Free { .. } => {}
        Reason::Rerun => submit.doubtful = true,
        Reason::Resume { idle } => {
            let earlier = earlier(idle);
            *submit = Submit { payload, doubtful: earlier.has_begun, ..*submit };
            let started_at_ms = earlier.description.started_at_ms;
            let description = Description { started_at_ms, ..notes.description };
            *notes = Notes { description, reconciler: notes.reconciler, lookups: None, ..earlier };
            // This run may never take its steps, and then no later write would reset the grace.
            if !notes.has_begun {
                notes.served_ms = 0;
            }
        }
        Reason::Lookup { idle, time_left, .. } => {
            *notes = earlier(idle);
            let retention_ms = millis(time_left.min(FOREVER)).max(1);
            *submit = Submit { payload, retention_ms, doubtful: true, ..*submit };
            let run_lapsed = matches!(record.state, State::Pending { .. });
            let first = Lookups { run: record.owner, run_lapsed, count: 0, found_no_effect: false };
            let last = notes.lookups.unwrap_or(first);
            // Calls that only waited out the grace must not lengthen the pause after an error.
            let has_waited = last.found_no_effect
                && notes.steps.is_empty()
                && notes.grace_left(Duration::ZERO).is_zero();
            let count = if has_waited { 1 } else { last.count.saturating_add(1) };
            notes.lookups = Some(Lookups { count, found_no_effect: false, ..last });
        }
    }
}
