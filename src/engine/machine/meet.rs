//! What a submit does about the record that it finds.

use std::time::Duration;

use bytes::Bytes;

use crate::digest::Digest;
use crate::engine::record::{FREE_LIFETIME, Owner, Record, State};
use crate::engine::terms::{FOREVER, Kind, OnDoubt, Terms};
use crate::store::StoreError;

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
}

pub(crate) enum Next {
    Read,
    /// Find out whether a transaction holds the row.
    Probe,
    Claim(Option<Box<Prior>>),
    Refuse(Verdict),
}

/// What a claim replaces.
pub(crate) struct Prior {
    pub(super) value: Bytes,
    pub(super) series: Owner,
    pub(super) doubtful: bool,
    /// How long the record stays claimable if this run fails: for a token, until its first expiry.
    pub(super) free_for: Duration,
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
    /// With the time left.
    CoolingDown(Duration),
    /// The store failed, and nothing is known of the record.
    Unavailable(StoreError),
    /// As `Unavailable`, but this may well be a duplicate, so it must not bypass the store.
    Withheld(StoreError),
}

/// `found` is `None` for a record that is absent.
pub(crate) fn meet(terms: &Terms, payload: Option<Digest>, found: Option<&Found>) -> Next {
    use Next::{Claim, Probe, Read, Refuse};

    let Some(Found { value, time_left, in_transaction }) = found else {
        return if terms.kind == Kind::Token { Refuse(Verdict::NotIssued) } else { Claim(None) };
    };
    let Some((record, answer)) = Record::decode(value) else {
        return Refuse(Verdict::InDoubt);
    };
    let differs = |recorded: Option<Digest>| payload.zip(recorded).is_some_and(|(a, b)| a != b);
    let take_over = |series, doubtful, free_for| {
        Claim(Some(Box::new(Prior { value: value.clone(), series, doubtful, free_for })))
    };

    match (record.state, terms.kind, *time_left) {
        (State::Pending { .. }, Kind::Lock, _) => Refuse(Verdict::Running),
        (State::Done { .. }, Kind::Lock, Some(left)) => {
            Refuse(Verdict::CoolingDown(left.min(FOREVER)))
        }
        (State::Done { .. }, Kind::Lock, None)
        | (State::Free { .. }, Kind::Token, None)
        | (State::Pending { .. }, _, None) => Read,

        (State::Done { payload }, ..) if differs(payload) => Refuse(Verdict::Reused),
        (State::Done { .. }, ..) => Refuse(Verdict::Done(value.slice_ref(answer))),

        (State::Free { series }, Kind::Token, Some(left)) => take_over(series, false, left),
        (State::Free { series }, ..) => take_over(series, false, FREE_LIFETIME),

        (State::Pending { submit, .. }, _, Some(left))
            if !submit.has_lapsed(left) || *in_transaction == Some(true) =>
        {
            Refuse(if differs(submit.payload) { Verdict::Reused } else { Verdict::Running })
        }
        (State::Pending { submit, .. }, ..) if submit.transactional && in_transaction.is_none() => {
            Probe
        }
        // Its commit checks the owner, so it has had no effect and never will.
        (State::Pending { submit, .. }, ..) if submit.transactional && !submit.doubtful => {
            take_over(submit.series, false, FREE_LIFETIME)
        }

        (State::Pending { submit, .. } | State::InDoubt { submit }, ..) => match terms.on_doubt {
            _ if differs(submit.payload) => Refuse(Verdict::Reused),
            OnDoubt::Refuse => Refuse(Verdict::InDoubt),
            OnDoubt::Rerun => take_over(submit.series, true, FREE_LIFETIME),
        },
    }
}
