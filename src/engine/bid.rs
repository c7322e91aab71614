//! A claim that is yet to be won.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::record::{FREE_LIFETIME, Owner, Record, State, Submit};
use super::{Engine, Kind, Subject};
use crate::store::millis;

/// Taking over a transactional run is always safe, so after a crash a retry need not wait long.
const TRANSACTIONAL_LEASE: Duration = Duration::from_secs(2);

/// What a claim replaces.
pub(super) struct Prior {
    pub(super) value: Bytes,
    pub(super) series: Owner,
    pub(super) doubtful: bool,
    /// How long the record stays claimable if this run fails: for a token, until its first expiry.
    pub(super) free_for: Duration,
}

pub(super) struct Bid {
    pub(super) owner: Owner,
    pub(super) submit: Submit,
    pub(super) lease: Duration,
    pub(super) started: Instant,
    pub(super) free_for: Duration,
}

impl Bid {
    pub(super) fn new(engine: &Engine, subject: &Subject, prior: Option<&Prior>) -> Self {
        let (terms, limits) = (&engine.terms, &engine.terms.limits);
        let transactional = engine.transactor.is_some();
        let (lease, retention) = match terms.kind {
            Kind::Lock => (limits.lease, Duration::ZERO),
            // A crash needs no evidence here, but the row must outlive the transaction.
            _ if transactional => {
                (limits.lease.min(TRANSACTIONAL_LEASE), limits.max_run + FREE_LIFETIME)
            }
            _ => (limits.lease, terms.retention),
        };
        let owner = rand::random::<u128>().to_le_bytes();
        let submit = Submit {
            payload: subject.payload,
            series: prior.map_or(owner, |prior| prior.series),
            retention_ms: millis(retention),
            transactional,
            doubtful: prior.is_some_and(|prior| prior.doubtful),
        };
        let free_for = prior.map_or(FREE_LIFETIME, |prior| prior.free_for);
        Self { owner, submit, lease, started: Instant::now(), free_for }
    }

    pub(super) fn pending_value(&self, renewals: u32) -> Bytes {
        Record { owner: self.owner, state: State::Pending { submit: self.submit, renewals } }
            .encode(&[])
    }

    pub(super) fn pending_lifetime(&self) -> Duration {
        self.lease + self.submit.retention()
    }

    /// The state in `value`, if this owner wrote it.
    pub(super) fn own_state(&self, value: &[u8]) -> Option<State> {
        let (record, _) = Record::decode(value)?;
        (record.owner == self.owner).then_some(record.state)
    }
}
