//! What an owner knows and writes while it runs: its claim and its renewals.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::time::Duration;

use bytes::Bytes;

use super::meet::{Found, Prior, Reason, Wish, is_stuck};
use crate::RecordId;
use crate::engine::terms::{FOREVER, FREE_LIFETIME, Kind, Mode, Terms};
use crate::format::{
    Description, Lookups, Notes, Origin, Owner, Record, Remembers, State, StepState, Submit,
    Supplement, Unsettled,
};
use crate::store::{Role, Write, Written, millis};

/// Taking over a transactional run is always safe, so after a crash a retry need not wait long.
const TRANSACTIONAL_LEASE: Duration = Duration::from_secs(2);
/// Enough for the notes of a usual request.
pub(super) const NOTES_ROOM: usize = 160;

/// A write that lands only if the record holds `expected`, or is absent where that is `None`.
#[derive(Clone)]
pub(crate) struct Swap {
    pub(crate) expected: Option<Bytes>,
    pub(crate) write: Write,
}

/// One owner's view of its record. Only the machine changes it.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub(super) id: RecordId,
    pub(super) owner: Owner,
    pub(super) submit: Submit,
    pub(super) origin: Origin,
    pub(super) lease: Duration,
    pub(super) reason: Reason,
    /// Counts this owner's pending values, so that no two are alike.
    pub(super) renewals: u32,
    /// The last value known to have landed, or else the claim as it was sent.
    pub(super) value: Bytes,
    /// What the next write will hold. It is decoded from the claim when it is first needed, which
    /// for the usual request is never.
    notes: OnceCell<Box<Notes<'static>>>,
    pub(super) conduct: Conduct,
    /// The grace is an earlier run's, and goes on passing.
    pub(super) inherits_grace: bool,
    pub(super) progress: Option<Box<Progress>>,
}

/// Something that the work did, which bears on what its ending means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// It took its transaction or its steps, which account for its effects.
    TookCover,
    /// As `TookCover`, for a transaction that the work commits itself.
    TookCompletion,
    /// It may have an effect that no rollback undoes.
    EffectBegins,
    TookDownstreamId,
    /// Another service is at work under its downstream id.
    WorkIsUnderWay,
    RanUnderLock,
    WasRefusedLock(RecordId),
    WasGivenLock(RecordId),
}

/// What the [`Event`]s of a run add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Conduct {
    pub(super) is_covered: bool,
    pub(super) completes_itself: bool,
    pub(super) effect_began: bool,
    /// Another service may know the downstream id, which another payload would not share.
    pub(super) pins_payload: bool,
    pub(super) took_downstream_id: bool,
    /// It has done something that can come with an effect.
    pub(super) has_acted: bool,
    /// It has asked for a lock in vain, so its answer may be that refusal.
    pub(super) was_refused_lock: bool,
    /// That lock, if there was only one. Getting it after all takes the refusal back.
    refused_lock: Option<RecordId>,
}

/// How far this run has come through its steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Progress {
    pub(super) asked_for: Vec<String>,
    pub(super) read: Vec<String>,
    pub(super) retired: Vec<String>,
    pub(super) current: Option<CurrentStep>,
    /// Once set, no step starts and the submit does not finish in this run.
    pub(super) obstacle: Option<Obstacle>,
}

/// The step that was asked for, and whose value has not been handed over.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct CurrentStep {
    pub(super) name: String,
    pub(super) recovery: Recovery,
    /// An earlier run left it open.
    pub(super) was_open: bool,
    pub(super) stage: StepStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum StepStage {
    Planned,
    /// It is being recorded as open, and its effect has not started.
    Opening,
    Running,
    Finished,
}

/// What a later run may do about a step that is still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Recovery {
    Stop,
    Check,
    Repeat,
    /// It is left open only by a commit behind the layer's back, and then stops too.
    #[cfg_attr(
        not(any(test, feature = "mysql", feature = "postgres", feature = "sqlite")),
        expect(dead_code)
    )]
    Transaction,
}

/// What a retry will find in its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    /// Nothing, after this pause. Or nothing for another version of the handler.
    Passing(Duration),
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
        description: &Description<'_>,
        owner: Owner,
        prior: Option<&Prior>,
    ) -> (Self, Swap) {
        let limits = &terms.limits;
        let (lease, retention, role) = match terms.mode {
            Mode::Lock => (limits.lease, Duration::ZERO, Role::Claim),
            // The row must outlive the transaction, and after a crash it keeps the payload pinned.
            Mode::Transactional => (
                limits.lease.min(TRANSACTIONAL_LEASE),
                terms.retention.max(limits.max_run + FREE_LIFETIME),
                Role::ProvisionalClaim,
            ),
            Mode::Plain | Mode::Steps => (limits.lease, terms.doubt_retention, Role::Claim),
        };
        let mut submit = Submit {
            payload: wish.payload,
            series: prior.map_or(owner, |prior| prior.series),
            retention_ms: millis(retention),
            transactional: terms.mode == Mode::Transactional,
            doubtful: false,
        };
        let mut notes = Notes {
            namespace: Cow::Borrowed(&terms.namespace),
            description: description.clone(),
            by_content: terms.kind == Kind::Content,
            reconciler: terms.reconciler.as_deref().map(Cow::Borrowed),
            retention_ms: millis(terms.retention),
            grace_ms: millis(terms.grace),
            resumable: terms.mode == Mode::Steps,
            supplement: Supplement { origin: wish.origin, ..Supplement::default() },
            ..Notes::default()
        };
        if let Some(Prior { reason, doubt: Some(doubt), .. }) = prior {
            notes = inherit(*reason, doubt, &mut submit, notes);
        }

        let record = Record { owner, state: State::Pending { submit, renewals: 0 } };
        let value = pending_value(terms, record, &notes);
        let write = Write::new(id, value.clone(), lease + submit.retention()).with_role(role);
        let reason =
            prior.map_or(Reason::free(FREE_LIFETIME, Remembers::Nothing), |prior| prior.reason);
        let resumes_steps = matches!(reason, Reason::Resume { .. }) && submit.doubtful;
        let pins_payload = matches!(reason, Reason::Free { pins_payload: true, .. });
        let hold = Self {
            id,
            owner,
            submit,
            origin: notes.supplement.origin,
            lease,
            reason,
            renewals: 0,
            value,
            notes: OnceCell::new(),
            conduct: Conduct { is_covered: resumes_steps, pins_payload, ..Conduct::default() },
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

    pub(crate) fn note(&mut self, event: Event) {
        let conduct = &mut self.conduct;
        match event {
            Event::TookCover => return conduct.is_covered = true,
            Event::TookCompletion => {
                return (conduct.is_covered, conduct.completes_itself) = (true, true);
            }
            Event::WorkIsUnderWay => return conduct.pins_payload = true,
            Event::WasRefusedLock(id) => {
                let is_only_one = !conduct.was_refused_lock || conduct.refused_lock == Some(id);
                conduct.refused_lock = is_only_one.then_some(id);
                return conduct.was_refused_lock = true;
            }
            Event::WasGivenLock(id) => {
                return conduct.was_refused_lock &= conduct.refused_lock != Some(id);
            }
            Event::EffectBegins => conduct.effect_began = true,
            Event::TookDownstreamId => {
                conduct.took_downstream_id = true;
                // A rollback frees the key whatever the other service has done.
                conduct.pins_payload |= self.submit.transactional;
            }
            Event::RanUnderLock => {}
        }
        conduct.has_acted = true;
    }

    /// Writes all that this owner knows, and starts its lease again.
    pub(crate) fn renew(&mut self, terms: &Terms) -> Swap {
        // Nobody takes a lock over by its value, and a quorum's servers must agree on it.
        if terms.mode != Mode::Lock {
            self.renewals = self.renewals.wrapping_add(1);
        }
        let state = State::Pending { submit: self.submit, renewals: self.renewals };
        let value = pending_value(terms, Record { owner: self.owner, state }, self.notes());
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
        let own = Unsettled::decode(found).filter(|own| own.is_pending && own.owner == self.owner);
        let Some(own) = own else { return false };
        // A transaction step whose commit lost its reply must not be dropped by the next write.
        let steps = own.notes.into_iter().flat_map(|notes| notes.steps);
        for step in steps.filter(|step| step.state != StepState::Open) {
            self.notes_mut().set_step(&step.name, step.state);
            self.submit.doubtful = true;
        }
        self.value = found.clone();
        true
    }

    /// Whether a read before the last write would let more of the grace count.
    pub(crate) fn is_serving_grace(&self) -> bool {
        self.inherits_grace && !is_stuck(self.notes())
    }

    /// Counts the time since the last write, or a client that retries without a pause would keep
    /// the grace from passing. It is for the end of a run.
    pub(crate) fn serve_grace(&mut self, found: &Found) {
        if let Some(left) = found.time_left.filter(|_| found.value == self.value) {
            let passed = (self.lease + self.submit.retention()).saturating_sub(left);
            self.notes_mut().serve_grace(passed);
            self.inherits_grace = false;
        }
    }

    pub(crate) fn id(&self) -> RecordId {
        self.id
    }

    pub(crate) fn submit(&self) -> Submit {
        self.submit
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    pub(crate) fn lease(&self) -> Duration {
        self.lease
    }

    /// The value that the record holds, as far as this owner knows.
    pub(crate) fn value(&self) -> &Bytes {
        &self.value
    }

    pub(crate) fn is_lookup(&self) -> bool {
        matches!(self.reason, Reason::Lookup { .. })
    }

    pub(crate) fn notes(&self) -> &Notes<'static> {
        self.notes.get_or_init(|| decode_notes(&self.value))
    }

    pub(super) fn notes_mut(&mut self) -> &mut Notes<'static> {
        self.notes();
        self.notes.get_mut().expect("the line above has set the notes")
    }

    /// The state in `value`, if this owner wrote it.
    pub(super) fn own_state(&self, value: &[u8]) -> Option<State> {
        let (record, _) = Record::decode(value)?;
        (record.owner == self.owner).then_some(record.state)
    }
}

fn decode_notes(value: &[u8]) -> Box<Notes<'static>> {
    Box::new(Unsettled::decode(value).and_then(|own| own.notes).unwrap_or_default())
}

fn pending_value(terms: &Terms, record: Record, notes: &Notes<'_>) -> Bytes {
    match terms.mode {
        Mode::Lock => record.encode(&[]),
        _ => record.encode_with(NOTES_ROOM, |value| notes.append_to(value)),
    }
}

/// Carries forward what a claim must not lose of the doubt that it replaces.
fn inherit<'a>(
    reason: Reason,
    doubt: &Unsettled,
    submit: &mut Submit,
    mut own: Notes<'a>,
) -> Notes<'a> {
    let (mut notes, payload) = (doubt.notes.clone().unwrap_or_default(), doubt.submit.payload);
    match reason {
        Reason::Free { .. } | Reason::Rerun => {
            submit.doubtful = true;
            // A rerun that is sent to an IP address must not open the submit to every name.
            let origin = &mut own.supplement.origin;
            origin.host = origin.host.or(notes.supplement.origin.host);
            own
        }
        Reason::Resume { idle } => {
            *submit = Submit { payload, doubtful: notes.has_begun, ..*submit };
            notes.serve_grace(idle);
            // This run may never take its steps, and then no later write would reset the grace.
            if !notes.has_begun {
                notes.served_ms = 0;
            }
            notes.supplement.doubt_retention_ms = None;
            let started_at_ms = notes.description.started_at_ms;
            let description = Description { started_at_ms, ..own.description };
            Notes { description, reconciler: own.reconciler, lookups: None, ..notes }
        }
        Reason::Lookup { idle, time_left, .. } => {
            let retention_ms = millis(time_left.min(FOREVER)).max(1);
            *submit = Submit { payload, retention_ms, doubtful: true, ..*submit };
            notes.serve_grace(idle);
            notes.supplement.doubt_retention_ms = Some(doubt.doubt_retention_ms());
            // Calls that only waited out the grace must not lengthen the pause after an error.
            let has_waited = notes.steps.is_empty() && notes.grace_left(Duration::ZERO).is_zero();
            let earlier = notes.lookups.filter(|last| !(last.found_no_effect && has_waited));
            notes.lookups = Some(Lookups {
                run: doubt.last_run(),
                run_lapsed: doubt.has_last_run_lapsed(),
                count: earlier.map_or(1, |last| last.count.saturating_add(1)),
                found_no_effect: false,
            });
            notes
        }
    }
}
