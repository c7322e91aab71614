//! One look at a record: claim it, or learn why not.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::bid::{Bid, Prior};
use super::lease::Lease;
use super::record::{FREE_LIFETIME, Record, State, Submit};
use super::{Attempt, Claim, Engine, Kind, OnDoubt, Tether};
use crate::RecordId;
use crate::digest::Digest;
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// A record that changes under every one of this many steps has others busy with it.
const MAX_STEPS: usize = 12;

/// The record that a submit asks for.
pub(crate) struct Subject {
    pub(crate) id: RecordId,
    /// Compared with the record's, where both have one.
    pub(crate) payload: Option<Digest>,
    /// The attempt of a layer around this one.
    pub(crate) outer: Option<Box<Attempt>>,
}

/// Why a submit does not run.
#[derive(Clone)]
pub(crate) enum Verdict {
    Running,
    /// With the stored answer.
    Done(Bytes),
    Reused,
    InDoubt,
    NotIssued,
    CoolingDown {
        until: Instant,
    },
    /// The store failed, and nothing is known of the record.
    Unavailable(StoreError),
    /// As `Unavailable`, but this may well be a duplicate, so it must not bypass the store.
    Withheld(StoreError),
}

enum Step {
    Read,
    Take(Option<Box<Prior>>),
    /// Find out whether the transaction of a lapsed claim is still open.
    Probe(Bytes, Box<Submit>),
}

impl Engine {
    /// `expect_taken` starts with a read, which is all that a poll needs.
    pub(super) async fn look(
        self: &Arc<Self>,
        subject: &Subject,
        tether: &Tether,
        expect_taken: bool,
    ) -> Result<Claim, Verdict> {
        let is_token = self.kind() == Kind::Token;
        let mut step = if is_token || expect_taken { Step::Read } else { Step::Take(None) };
        let mut seen_taken = expect_taken;
        for _ in 0..MAX_STEPS {
            let failed = move |error| {
                if seen_taken { Verdict::Withheld(error) } else { Verdict::Unavailable(error) }
            };
            step = match step {
                Step::Read => match self.read(subject.id).await.map_err(failed)? {
                    Some(entry) => self.judge(subject, entry.value, Some(entry.ttl))?,
                    None if is_token => return Err(Verdict::NotIssued),
                    None => Step::Take(None),
                },
                Step::Take(_)
                    if self.shared.background.tasks() >= self.terms.limits.max_detached =>
                {
                    let message = "the background work has reached `max_detached`";
                    return Err(Verdict::Withheld(StoreError::new(
                        StoreErrorKind::Refused,
                        message,
                    )));
                }
                Step::Take(ref prior) => {
                    tether.set_claiming(true);
                    let taken = self.take(subject, prior.as_deref()).await;
                    tether.set_claiming(matches!(taken, Ok(Ok(_))));
                    match taken.map_err(failed)? {
                        Ok(claim) => return Ok(claim),
                        Err(Some(found)) => self.judge(subject, found, None)?,
                        Err(None) => Step::Read,
                    }
                }
                Step::Probe(value, submit) => {
                    if self.in_transaction(subject.id).await.map_err(failed)? {
                        subject.check(submit.payload)?;
                        return Err(Verdict::Running);
                    } else if submit.doubtful {
                        self.judge_doubt(subject, value, *submit)?
                    } else {
                        take_over(value, *submit, false)
                    }
                }
            };
            seen_taken = true;
        }
        Err(Verdict::Running)
    }

    /// A failed write returns the value without its time left, so some cases go back to read.
    fn judge(
        &self,
        subject: &Subject,
        value: Bytes,
        time_left: Option<Duration>,
    ) -> Result<Step, Verdict> {
        let Some((record, answer)) = Record::decode(&value) else {
            return Err(Verdict::InDoubt);
        };
        match (record.state, self.kind(), time_left) {
            (State::Pending { .. }, Kind::Lock, _) => Err(Verdict::Running),
            (State::Done { .. }, Kind::Lock, Some(left)) => {
                Err(Verdict::CoolingDown { until: Instant::now() + left.min(super::FOREVER) })
            }
            (State::Done { .. }, Kind::Lock, None)
            | (State::Free { .. }, Kind::Token, None)
            | (State::Pending { .. }, _, None) => Ok(Step::Read),
            (State::Done { payload }, ..) => {
                subject.check(payload)?;
                Err(Verdict::Done(value.slice_ref(answer)))
            }
            (State::Free { series }, kind, left) => {
                let free_for = left.filter(|_| kind == Kind::Token).unwrap_or(FREE_LIFETIME);
                Ok(Step::Take(Some(Box::new(Prior { value, series, doubtful: false, free_for }))))
            }
            (State::Pending { submit, .. }, _, Some(left)) if !submit.has_lapsed(left) => {
                subject.check(submit.payload)?;
                Err(Verdict::Running)
            }
            (State::Pending { submit, .. }, ..) if submit.transactional => {
                Ok(Step::Probe(value, Box::new(submit)))
            }
            (State::Pending { submit, .. } | State::InDoubt { submit }, ..) => {
                self.judge_doubt(subject, value, submit)
            }
        }
    }

    fn judge_doubt(
        &self,
        subject: &Subject,
        value: Bytes,
        submit: Submit,
    ) -> Result<Step, Verdict> {
        subject.check(submit.payload)?;
        match self.terms.on_doubt {
            OnDoubt::Refuse => Err(Verdict::InDoubt),
            OnDoubt::Rerun => Ok(take_over(value, submit, true)),
        }
    }

    /// Sends one claim. If that loses, returns what the record holds instead.
    async fn take(
        self: &Arc<Self>,
        subject: &Subject,
        prior: Option<&Prior>,
    ) -> Result<Result<Claim, Option<Bytes>>, StoreError> {
        let bid = Bid::new(self, subject, prior);
        let value = bid.pending_value(0);
        let sent = {
            let mut write = Write::claim(subject.id, value.clone(), bid.pending_lifetime());
            write.is_provisional = bid.submit.transactional;
            match prior {
                None => self.call("insert", self.shared.store.insert(write)),
                Some(prior) => {
                    self.call("swap", self.shared.store.swap(prior.value.clone(), write))
                }
            }
        };
        let failure = match sent.await {
            // A store that resends can find this very claim.
            Ok(Written::Found(found)) if found != value => return Ok(Err(Some(found))),
            Ok(Written::Absent) => return Ok(Err(None)),
            Ok(_) => None,
            Err(error) if error.kind() == StoreErrorKind::Uncertain => Some(error),
            Err(error) => return Err(error),
        };
        let lease = Lease::new(self, subject, bid, value);
        let error = match failure {
            Some(error) => error,
            // By now the record may have been resolved or taken over, and run by another.
            None if !lease.bid.submit.transactional && Instant::now() >= lease.valid_until() => {
                StoreError::new(StoreErrorKind::Uncertain, "making the claim used up its lease")
            }
            None => return Ok(Ok(Claim::new(lease))),
        };
        lease.withdraw(prior.map(|prior| prior.value.clone()));
        Err(error)
    }

    pub(super) async fn in_transaction(&self, id: RecordId) -> Result<bool, StoreError> {
        match &self.transactor {
            Some(transactor) => self.call("probe", transactor.is_open(id)).await,
            None => Ok(false),
        }
    }

    /// Makes a token's record claimable for `lifetime`.
    pub(crate) async fn issue(&self, id: RecordId, lifetime: Duration) -> Result<(), StoreError> {
        let owner = rand::random();
        let value = Record { owner, state: State::Free { series: owner } }.encode(&[]);
        // The id is new and random, so whatever is found is a copy of this very write.
        self.insert(Write::claim(id, value, lifetime)).await.map(drop)
    }
}

fn take_over(value: Bytes, submit: Submit, doubtful: bool) -> Step {
    Step::Take(Some(Box::new(Prior {
        value,
        series: submit.series,
        doubtful,
        free_for: FREE_LIFETIME,
    })))
}

impl Subject {
    fn check(&self, recorded: Option<Digest>) -> Result<(), Verdict> {
        match (self.payload, recorded) {
            (Some(sent), Some(recorded)) if sent != recorded => Err(Verdict::Reused),
            _ => Ok(()),
        }
    }
}
