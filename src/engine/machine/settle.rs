//! An owner's last write: how its run or its lookup ended, or that its claim never ran.

use std::time::Duration;

use bytes::Bytes;

use super::hold::{Hold, Swap};
use super::meet::{Prior, Reason, Verdict, until_next_lookup};
use crate::engine::notes::{Notes, StepState};
use crate::engine::record::{FREE_LIFETIME, Record, State, Submit};
use crate::engine::terms::{FOREVER, Kind, Terms};
use crate::store::{Write, Written, millis};

/// How a run ended.
pub(crate) enum Ending {
    Done(Answer),
    Failed,
    Unknown,
}

/// What duplicates of a finished run get.
#[derive(Default)]
pub(crate) struct Answer {
    pub(crate) bytes: Vec<u8>,
    /// The start of `bytes` that is stored if there is no room for the whole.
    pub(crate) brief: usize,
}

/// What a reconciler said.
pub(crate) enum Finding {
    Done(Answer),
    NoEffect,
    CannotTell,
}

/// What came of a [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reconciled {
    Done,
    Freed,
    /// "No effect" came within the grace, or leaves steps that have finished.
    Unsettled,
    Failed,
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
    pub(crate) fn is_accounted_for(&self) -> bool {
        self.is_covered && !self.effect_began
    }

    /// `elapsed` is the time since the claim, which a token has that much less to live.
    pub(crate) fn settle(
        &mut self,
        terms: &Terms,
        ending: &Ending,
        elapsed: Duration,
    ) -> Settlement {
        let is_lookup = matches!(self.reason, Reason::Lookup { .. });
        let (write, purpose) = match (ending, terms.kind) {
            (Ending::Failed, Kind::Lock) => (self.free(terms, elapsed), Purpose::Other),
            (Ending::Unknown, Kind::Lock) => (self.done(terms, &Answer::default()), Purpose::Other),
            (Ending::Done(answer), Kind::Lock) => (self.done(terms, answer), Purpose::Other),

            (Ending::Done(answer), _) if self.submit.transactional && self.is_covered => {
                (self.done(terms, answer), Purpose::Other)
            }
            (Ending::Done(answer), _) => (self.done(terms, answer), Purpose::Effect),

            (Ending::Unknown, _) if !is_lookup && !self.is_accounted_for() => {
                // With no step to show for it, the effect can be anywhere in the handler.
                self.edit(|notes| notes.resumable &= notes.has_begun);
                (self.doubt(terms, self.notes()), Purpose::Doubt)
            }
            _ if self.submit.doubtful => (self.doubt(terms, self.notes()), Purpose::Other),
            _ => (self.free(terms, elapsed), Purpose::Other),
        };
        let is_free = matches!(self.state_in(&write.value), Some(State::Free { .. }));
        Settlement {
            insert_if_absent: (!is_free || self.payload_is_fixed) && !write.ttl.is_zero(),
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
        if matches!(self.reason, Reason::Lookup { .. }) {
            self.edit(|notes| {
                notes.lookups.iter_mut().for_each(|last| last.count = last.count.saturating_sub(1));
            });
        }
        let failed = self.settle(terms, &Ending::Failed, elapsed);
        Settlement {
            insert_if_absent: prior.is_none() && !failed.swap.write.ttl.is_zero(),
            purpose: Purpose::Withdrawal(prior.map(|prior| prior.value.clone())),
            ..failed
        }
    }

    /// "Done" is believed at once, and "no effect" only from a call that began after the grace.
    pub(crate) fn after_lookup(&mut self, finding: Finding) -> (Ending, Reconciled) {
        match finding {
            Finding::Done(answer) => return (Ending::Done(answer), Reconciled::Done),
            Finding::CannotTell => return (Ending::Unknown, Reconciled::Failed),
            Finding::NoEffect => {}
        }
        self.edit(|notes| notes.lookups.iter_mut().for_each(|last| last.found_no_effect = true));
        if self.notes().grace_left(Duration::ZERO).is_zero() && self.inherits_grace {
            self.edit(|notes| notes.drop_open_step());
            if self.notes().steps.is_empty() {
                self.payload_is_fixed = self.notes().has_begun;
                self.submit.doubtful = false;
                return (Ending::Failed, Reconciled::Freed);
            }
        }
        (Ending::Unknown, Reconciled::Unsettled)
    }

    /// What a retry hears after a lookup that settled nothing.
    pub(crate) fn until_next_lookup(&self) -> Verdict {
        until_next_lookup(&self.notes(), Duration::ZERO)
    }

    /// What the record holds if the handler commits its transaction by itself.
    pub(crate) fn marker(&self, terms: &Terms) -> Write {
        let mut notes = self.notes();
        if let Some(current) = self.progress.as_ref().and_then(|progress| progress.current.as_ref())
        {
            notes.set_step(&current.name, StepState::Open);
        }
        self.doubt(terms, notes)
    }

    fn done(&self, terms: &Terms, answer: &Answer) -> Write {
        let retention = match self.reason {
            Reason::Lookup { .. } => Duration::from_millis(self.notes().retention_ms).min(FOREVER),
            _ => terms.retention,
        };
        let state = State::Done { payload: self.submit.payload };
        let mut write = self.write(state, &answer.bytes, retention);
        write.brief -= answer.bytes.len() - answer.brief;
        // If a failover lost it, a sweep could undo a payment that its client has heard of.
        write.is_claim = self.has_begun_steps(terms);
        write.upholds_run = write.is_claim;
        write
    }

    fn doubt(&self, terms: &Terms, notes: Notes<'_>) -> Write {
        let retention = match self.reason {
            Reason::Lookup { .. } => self.submit.retention(),
            _ => terms.doubt_retention,
        };
        let submit = Submit { retention_ms: millis(retention), ..self.submit };
        let record = Record { owner: self.owner, state: State::InDoubt { submit } };
        Write::new(self.id, record.encode_with(|value| notes.append_to(value)).0, retention)
    }

    fn free(&self, terms: &Terms, elapsed: Duration) -> Write {
        let fixed = self.submit.payload.filter(|_| self.payload_is_fixed);
        let lifetime = match (terms.kind, self.reason) {
            (Kind::Lock, _) => Duration::ZERO,
            (Kind::Token, Reason::Free { lifetime, .. }) => lifetime.saturating_sub(elapsed),
            (Kind::Key, _) if fixed.is_some() => terms.retention.max(FREE_LIFETIME),
            _ => FREE_LIFETIME,
        };
        let state = State::Free { series: self.submit.series };
        self.write(state, fixed.as_ref().map_or(&[], |digest| digest), lifetime)
    }

    fn write(&self, state: State, rest: &[u8], ttl: Duration) -> Write {
        Write::new(self.id, Record { owner: self.owner, state }.encode(rest), ttl)
    }

    fn state_in(&self, value: &[u8]) -> Option<State> {
        self.own(value).map(|(record, _)| record.state)
    }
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
                    matches!(hold.state_in(&self.swap.write.value), Some(State::Done { .. }));
                if !is_done && hold.has_begun_steps(terms) {
                    self.swap.write = hold.doubt(terms, hold.notes());
                }
                Some(found)
            }
            Written::Found(found) if self.may_replace(hold, &found) => Some(found),
            Written::Found(found) => {
                return Some(
                    match (hold.state_in(&found), hold.state_in(&self.swap.write.value)) {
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
