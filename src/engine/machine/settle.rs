//! An owner's last write: how its run or its lookup ended, or that its claim never ran.

use std::time::Duration;

use bytes::Bytes;

use super::hold::{Hold, NOTES_ROOM, Swap};
use super::meet::{Prior, Reason, cookies_id};
use crate::RecordId;
use crate::digest::Digest;
use crate::engine::terms::{FOREVER, FREE_LIFETIME, Kind, Mode, Terms};
use crate::format::{Notes, Owner, Preface, Record, Remembers, State, StepState, Submit};
use crate::store::{Role, Write, Written, millis};

const PREFACE_ROOM: usize = 32;
/// Outlasts the second in which a repeat gets the cookies, and the polls of one that waits.
const COOKIES_LIFETIME: Duration = Duration::from_secs(5);

/// What a run's last write says.
pub(crate) enum Ending {
    Done(Answer),
    Failed,
    Unknown,
}

/// What repeats of a finished run get.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) bytes: Vec<u8>,
    /// The start of `bytes` that is stored if there is no room for the whole.
    pub(crate) brief: usize,
    /// What only a double click gets. It is kept apart from the record, for a few seconds.
    pub(crate) cookies: Vec<u8>,
    /// A repeat that comes at once gets more of it than a later one.
    pub(crate) depends_on_age: bool,
}

/// What is kept of a response for its duplicates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keep {
    /// `None` keeps the status alone.
    pub(crate) max_body: Option<usize>,
    pub(crate) cookies: Cookies,
}

/// What becomes of `Set-Cookie`, which often holds a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cookies {
    Dropped,
    /// Kept apart from the answer for a few seconds, for the second request of a double click.
    Aside,
    Stored,
}

impl Keep {
    pub(crate) const STATUS_ONLY: Self = Self { max_body: None, cookies: Cookies::Dropped };
}

#[derive(Clone)]
#[cfg_attr(test, derive(Hash))]
pub(crate) struct Settlement {
    /// The write to send next.
    pub(crate) swap: Swap,
    pub(crate) purpose: Purpose,
    /// The write is worth making even if the store has lost the claim, or has yet to see it.
    insert_if_absent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Purpose {
    /// Records an effect that no rollback can undo, whatever was thought of the run meanwhile.
    Effect,
    /// Records a new doubt.
    Doubt,
    /// With what the claim was to replace, and still may.
    Withdrawal(Option<Bytes>),
    Other,
}

/// What a settlement found in the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Settled {
    /// The record holds it.
    AsAsked,
    /// The record holds this owner's done value, whose reply was lost.
    DoneEarlier,
    /// The record holds this owner's [marker](Hold::marker).
    Marked,
    /// The record is another's, or gone.
    Displaced,
}

impl Hold {
    /// Whether a run that ends unknown is all the same known to have had no effect of its own.
    fn is_accounted_for(&self) -> bool {
        self.conduct.is_covered && !self.conduct.effect_began
    }

    /// Whether the record is in doubt after an unknown ending.
    pub(crate) fn is_left_in_doubt(&self) -> bool {
        !self.is_accounted_for() || self.submit.doubtful
    }

    pub(crate) fn is_covered(&self) -> bool {
        self.conduct.is_covered
    }

    pub(crate) fn has_effect_begun(&self) -> bool {
        self.conduct.effect_began
    }

    /// `elapsed` is the time since the claim, which a token has that much less to live.
    pub(crate) fn settle(
        &mut self,
        terms: &Terms,
        ending: &Ending,
        elapsed: Duration,
    ) -> Settlement {
        let (write, purpose) = match (ending, terms.mode) {
            (Ending::Unknown, Mode::Lock) => (self.done(terms, &Answer::default()), Purpose::Other),
            (Ending::Done(answer), Mode::Lock) => (self.done(terms, answer), Purpose::Other),
            (Ending::Done(answer), Mode::Transactional) if self.conduct.is_covered => {
                (self.done(terms, answer), Purpose::Other)
            }
            (Ending::Done(answer), _) => (self.done(terms, answer), Purpose::Effect),

            (Ending::Unknown, _) if !self.is_lookup() && !self.is_accounted_for() => {
                // With no step to show for it, the effect can be anywhere in the handler.
                let notes = self.notes_mut();
                notes.resumable &= notes.has_begun;
                (self.doubt(terms, self.notes()), Purpose::Doubt)
            }
            _ if self.submit.doubtful => (self.doubt(terms, self.notes()), Purpose::Other),
            _ => {
                let (write, remembers) = self.free(terms, elapsed);
                return self.settlement(write, Purpose::Other, remembers != Remembers::Nothing);
            }
        };
        self.settlement(write, purpose, true)
    }

    fn settlement(&self, write: Write, purpose: Purpose, says_something: bool) -> Settlement {
        Settlement {
            insert_if_absent: says_something && !write.ttl.is_zero(),
            swap: Swap { expected: Some(self.value.clone()), write },
            purpose,
        }
    }

    /// Undoes a claim that was to replace `prior`, whether it has landed or is still on its way.
    pub(crate) fn withdraw(
        &mut self,
        terms: &Terms,
        prior: Option<&Prior>,
        elapsed: Duration,
    ) -> Settlement {
        // The reconciler was not called, so the store's trouble must not make it back off.
        if self.is_lookup()
            && let Some(last) = &mut self.notes_mut().lookups
        {
            last.count = last.count.saturating_sub(1);
        }
        let failed = self.settle(terms, &Ending::Failed, elapsed);
        Settlement {
            insert_if_absent: prior.is_none() && !failed.swap.write.ttl.is_zero(),
            purpose: Purpose::Withdrawal(prior.map(|prior| prior.value.clone())),
            ..failed
        }
    }

    /// What the record holds if the handler commits its transaction by itself.
    pub(crate) fn marker(&self, terms: &Terms) -> Write {
        let mut notes = self.notes().clone();
        if let Some(current) = self.current() {
            notes.set_step(&current.name, StepState::Open);
        }
        self.doubt(terms, &notes)
    }

    /// The write that puts an answer's cookies aside. It is done, so that no scan lists it.
    pub(crate) fn put_aside(&self, cookies: &[u8]) -> Swap {
        let record = Record { owner: self.owner, state: State::Done { payload: None } };
        let mut write =
            Write::new(cookies_id(self.owner), record.encode(cookies), COOKIES_LIFETIME);
        write.brief -= cookies.len();
        Swap { expected: None, write }
    }

    pub(super) fn done(&self, terms: &Terms, answer: &Answer) -> Write {
        let (retention, is_keyless) = match self.reason {
            Reason::Lookup { .. } => {
                (Duration::from_millis(self.notes().retention_ms).min(FOREVER), false)
            }
            _ => (terms.retention, matches!(terms.kind, Kind::Content | Kind::Token)),
        };
        let preface = Preface {
            origin: self.origin,
            retention_ms: is_keyless.then(|| millis(retention)),
            depends_on_age: is_keyless && answer.depends_on_age,
            has_cookies: !answer.cookies.is_empty(),
        };
        let write = done(self.id, self.owner, self.submit.payload, preface, answer, retention);
        match terms.mode {
            // If a failover lost it, a sweep could undo a payment that its client has heard of.
            _ if self.has_begun_steps(terms) => write.with_role(Role::Checkpoint),
            Mode::Transactional if !is_keyless => write.with_slack(),
            _ => write,
        }
    }

    fn doubt(&self, terms: &Terms, notes: &Notes<'_>) -> Write {
        let retention =
            if self.is_lookup() { self.submit.retention() } else { terms.doubt_retention };
        doubt(self.id, self.owner, self.submit, notes, retention)
    }

    fn free(&self, terms: &Terms, elapsed: Duration) -> (Write, Remembers) {
        let remembers = match self.submit.payload {
            Some(payload) if self.conduct.pins_payload => Remembers::Payload(payload),
            _ if terms.mode == Mode::Steps && self.follows_doubt() => Remembers::Doubt,
            _ => Remembers::Nothing,
        };
        let lifetime = match (terms.kind, self.reason) {
            (Kind::Lock, _) => Duration::ZERO,
            (Kind::Token, Reason::Free { lifetime, .. }) => lifetime.saturating_sub(elapsed),
            (Kind::Key | Kind::Job, _) if remembers != Remembers::Nothing => {
                terms.retention.max(FREE_LIFETIME)
            }
            _ => FREE_LIFETIME,
        };
        let record =
            Record { owner: self.owner, state: State::Free { series: self.submit.series } };
        (Write::new(self.id, record.encode(remembers.as_bytes()), lifetime), remembers)
    }
}

pub(super) fn done(
    id: RecordId,
    owner: Owner,
    payload: Option<Digest>,
    preface: Preface,
    answer: &Answer,
    retention: Duration,
) -> Write {
    let record = Record { owner, state: State::Done { payload } };
    let value = record.encode_with(PREFACE_ROOM + answer.bytes.len(), |value| {
        preface.append_to(value);
        value.extend_from_slice(&answer.bytes);
    });
    let mut write = Write::new(id, value, retention);
    write.brief -= answer.bytes.len() - answer.brief;
    write
}

pub(super) fn doubt(
    id: RecordId,
    owner: Owner,
    submit: Submit,
    notes: &Notes<'_>,
    retention: Duration,
) -> Write {
    let submit = Submit { retention_ms: millis(retention), ..submit };
    let record = Record { owner, state: State::InDoubt { submit } };
    Write::new(id, record.encode_with(NOTES_ROOM, |value| notes.append_to(value)), retention)
}

impl Settlement {
    /// `None` asks for [`swap`](Self::swap) to be sent again, as it now is.
    pub(crate) fn after(
        &mut self,
        terms: &Terms,
        hold: &mut Hold,
        written: Written,
    ) -> Option<Settled> {
        self.swap.expected = match written {
            Written::Applied => return Some(Settled::AsAsked),
            Written::Absent if self.insert_if_absent => None,
            Written::Absent if self.swap.write.ttl.is_zero() => return Some(Settled::AsAsked),
            Written::Absent => return Some(Settled::Displaced),
            Written::Found(found) if hold.adopt(&found) => {
                // What was adopted can hold a step that this write lacks.
                let is_done =
                    matches!(hold.own_state(&self.swap.write.value), Some(State::Done { .. }));
                if !is_done && hold.has_begun_steps(terms) {
                    self.swap.write = hold.doubt(terms, hold.notes());
                }
                Some(found)
            }
            Written::Found(found) if self.may_replace(hold, &found) => Some(found),
            Written::Found(found) => {
                return Some(
                    match (hold.own_state(&found), hold.own_state(&self.swap.write.value)) {
                        (Some(State::Done { .. }), _) => Settled::DoneEarlier,
                        (
                            Some(State::InDoubt { .. }),
                            Some(State::Done { .. } | State::Free { .. }),
                        ) => Settled::Marked,
                        (Some(_), _) => Settled::AsAsked,
                        (None, _) => Settled::Displaced,
                    },
                );
            }
        };
        None
    }

    fn may_replace(&self, hold: &Hold, found: &Bytes) -> bool {
        match &self.purpose {
            Purpose::Withdrawal(replaced) => replaced.as_ref() == Some(found),
            // An operator freed the record too early, and no retry has come yet.
            Purpose::Effect => Record::decode(found).is_some_and(|(record, _)| {
                record.state == State::Free { series: hold.submit.series }
            }),
            Purpose::Doubt | Purpose::Other => false,
        }
    }

    /// Falls back on the brief answer. Returns whether that is any shorter.
    pub(crate) fn drop_answer(&mut self) -> bool {
        let write = &mut self.swap.write;
        let is_shorter = write.brief < write.value.len();
        if is_shorter {
            write.value = Bytes::copy_from_slice(&write.value[..write.brief]);
        }
        is_shorter
    }
}
