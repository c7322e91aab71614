//! An owner's last write: how its run ended, or that its claim never ran.

use std::time::Duration;

use bytes::Bytes;

use super::hold::{Hold, Swap};
use super::meet::Prior;
use crate::engine::record::{Record, State, Submit};
use crate::engine::terms::{Kind, Terms};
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

#[derive(Clone)]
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
    /// Leaves the record for an operator.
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
    /// The record is another's, or gone.
    Displaced,
}

impl Hold {
    /// `elapsed` is the time since the claim, which a token has that much less to live.
    pub(crate) fn settle(&self, terms: &Terms, ending: &Ending, elapsed: Duration) -> Settlement {
        let Terms { kind, retention, .. } = *terms;
        let free = State::Free { series: self.submit.series };
        let submit = Submit { retention_ms: millis(retention), ..self.submit };
        let (done, doubt) = (State::Done { payload: submit.payload }, State::InDoubt { submit });
        let (state, ttl, purpose) = match (ending, kind) {
            (Ending::Failed, Kind::Lock) => (free, Duration::ZERO, Purpose::Other),
            (_, Kind::Lock) => (done, retention, Purpose::Other),
            (Ending::Done(_), _) if submit.transactional => (done, retention, Purpose::Other),
            (Ending::Done(_), _) => (done, retention, Purpose::Effect),
            (Ending::Unknown, _) if !submit.transactional => (doubt, retention, Purpose::Doubt),
            _ if submit.doubtful => (doubt, retention, Purpose::Other),
            (_, Kind::Token) => (free, self.free_for.saturating_sub(elapsed), Purpose::Other),
            _ => (free, self.free_for, Purpose::Other),
        };
        let (answer, dispensable) = match ending {
            Ending::Done(answer) => (&answer.bytes[..], answer.bytes.len() - answer.brief),
            _ => (&[][..], 0),
        };
        let mut write =
            Write::new(self.id, Record { owner: self.owner, state }.encode(answer), ttl);
        write.brief = write.value.len().saturating_sub(dispensable);
        Settlement {
            swap: Swap { expected: Some(self.value.clone()), write },
            purpose,
            insert_if_absent: state != free && !ttl.is_zero(),
        }
    }

    /// Undoes a claim that was to replace `prior`, whether it has landed or is still on its way.
    pub(crate) fn withdraw(
        &self,
        terms: &Terms,
        prior: Option<&Prior>,
        elapsed: Duration,
    ) -> Settlement {
        let failed = self.settle(terms, &Ending::Failed, elapsed);
        Settlement {
            insert_if_absent: prior.is_none() && !failed.swap.write.ttl.is_zero(),
            purpose: Purpose::Withdrawal(prior.map(|prior| prior.value.clone())),
            ..failed
        }
    }
}

impl Settlement {
    /// `None` asks for [`swap`](Self::swap) to be sent again, as it now is.
    pub(crate) fn after(&mut self, hold: &mut Hold, written: Written) -> Option<Settled> {
        self.swap.expected = match written {
            Written::Applied => return Some(Settled::AsAsked),
            Written::Absent if self.insert_if_absent => None,
            Written::Absent if self.swap.write.ttl.is_zero() => return Some(Settled::AsAsked),
            Written::Absent => return Some(Settled::Displaced),
            Written::Found(found) if hold.adopt(&found) || self.may_replace(hold, &found) => {
                Some(found)
            }
            Written::Found(found) => {
                return Some(match hold.own_state(&found) {
                    Some(State::Done { .. }) => Settled::DoneEarlier,
                    Some(_) => Settled::AsAsked,
                    None => Settled::Displaced,
                });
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
