//! What an owner writes while it runs: its claim and its renewals.

use std::time::Duration;

use bytes::Bytes;

use super::meet::Prior;
use crate::RecordId;
use crate::digest::Digest;
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State, Submit};
use crate::engine::terms::{Kind, Terms};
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
    pub(super) free_for: Duration,
    renewals: u32,
    /// The last value known to have landed, or else the claim as it was sent.
    pub(crate) value: Bytes,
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
        payload: Option<Digest>,
        owner: Owner,
        prior: Option<&Prior>,
    ) -> (Self, Swap) {
        let limits = &terms.limits;
        let (lease, retention) = match terms.kind {
            Kind::Lock => (limits.lease, Duration::ZERO),
            // A crash needs no evidence here, but the row must outlive the transaction.
            _ if terms.transactional => {
                (limits.lease.min(TRANSACTIONAL_LEASE), limits.max_run + FREE_LIFETIME)
            }
            _ => (limits.lease, terms.retention),
        };
        let submit = Submit {
            payload,
            series: prior.map_or(owner, |prior| prior.series),
            retention_ms: millis(retention),
            transactional: terms.transactional,
            doubtful: prior.is_some_and(|prior| prior.doubtful),
        };
        let free_for = prior.map_or(FREE_LIFETIME, |prior| prior.free_for);
        let value = Record { owner, state: State::Pending { submit, renewals: 0 } }.encode(&[]);
        let mut write = Write::claim(id, value.clone(), lease + retention);
        write.is_provisional = terms.transactional;
        let swap = Swap { expected: prior.map(|prior| prior.value.clone()), write };
        (Self { id, owner, submit, lease, free_for, renewals: 0, value }, swap)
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

    pub(crate) fn renew(&mut self, terms: &Terms) -> Swap {
        // Nobody takes a lock over by its value, and a quorum's servers must agree on it.
        if terms.kind != Kind::Lock {
            self.renewals = self.renewals.wrapping_add(1);
        }
        let state = State::Pending { submit: self.submit, renewals: self.renewals };
        let value = Record { owner: self.owner, state }.encode(&[]);
        let write = Write::new(self.id, value, self.lease + self.submit.retention());
        Swap { expected: Some(self.value.clone()), write }
    }

    /// `sent` is the value that the renewal wrote.
    pub(crate) fn after_renewal(&mut self, sent: Bytes, written: Written) -> Renewed {
        match written {
            Written::Applied => {
                self.value = sent;
                Renewed::Landed
            }
            Written::Found(found) if self.adopt(&found) => Renewed::Again,
            _ => Renewed::Displaced,
        }
    }

    /// What the record holds if the handler commits by itself.
    pub(crate) fn marker(&self, terms: &Terms) -> Write {
        let submit = Submit { retention_ms: millis(terms.retention), ..self.submit };
        let record = Record { owner: self.owner, state: State::InDoubt { submit } };
        Write::new(self.id, record.encode(&[]), terms.retention)
    }

    /// Carries on from `found` if it is this owner's pending value, whose reply was lost.
    pub(crate) fn adopt(&mut self, found: &Bytes) -> bool {
        let is_pending = matches!(self.own_state(found), Some(State::Pending { .. }));
        if is_pending {
            self.value = found.clone();
        }
        is_pending
    }

    /// The state in `value`, if this owner wrote it.
    pub(super) fn own_state(&self, value: &[u8]) -> Option<State> {
        let (record, _) = Record::decode(value)?;
        (record.owner == self.owner).then_some(record.state)
    }
}
