//! A run that writes its own done value, in a transaction that the engine never sees.
//!
//! The work's statement replaces only this owner's pending value, and so does the run's last write.
//! Whichever of the two lands first shuts the other out.

use std::time::Duration;

use bytes::Bytes;

use super::hold::{Hold, Swap};
use super::meet::Replay;
use super::settle::Answer;
use crate::engine::terms::Terms;
use crate::format::{Preface, Record, State};
use crate::store::Write;
use crate::{RecordId, digest};

impl Hold {
    pub(crate) fn completes_itself(&self) -> bool {
        self.conduct.completes_itself
    }

    /// Whether the run shows that it is alive by [`heartbeat`], in place of renewals.
    ///
    /// A strict transaction cannot write a row that has changed since its snapshot, and the work may
    /// have such a snapshot before it takes its completion. Only taking the `Tx` rules that out.
    pub(crate) fn needs_heartbeat(&self) -> bool {
        self.submit.transactional && (self.completes_itself() || !self.is_covered())
    }

    /// What the work's statement writes. It lasts long enough for the run to find it.
    pub(crate) fn completion(&self, terms: &Terms, answer: &Answer) -> Write {
        let mut write = self.done(terms, answer);
        write.ttl = write.ttl.max(self.lease);
        write
    }

    /// Whether a completion that was committed can have expired, this long after the claim.
    pub(crate) fn may_have_expired(&self, terms: &Terms, elapsed: Duration) -> bool {
        elapsed >= terms.retention.max(self.lease)
    }

    /// What `value` answers, if it is this owner's done value.
    pub(crate) fn completed(&self, value: &Bytes) -> Option<Replay> {
        let State::Done { .. } = self.own_state(value)? else { return None };
        let (_, answer) = Preface::split(Record::decode(value)?.1);
        Some(Replay::of_own(value.slice_ref(answer)))
    }

    pub(crate) fn is_owner_of(&self, value: &[u8]) -> bool {
        self.own_state(value).is_some()
    }
}

/// The record that shows a run on `id` to be alive.
pub(crate) fn heartbeat_id(id: RecordId) -> RecordId {
    RecordId::from_bytes(digest::of_fields([&b"heartbeat"[..], id.as_bytes()]))
}

/// Keeps that record for another `lease`. It is done, so that no scan lists it. Every run writes the
/// same value, since a heartbeat only delays a takeover, which is safe at any time.
pub(crate) fn heartbeat(id: RecordId, lease: Duration) -> Swap {
    let value = Record { owner: [0; 16], state: State::Done { payload: None } }.encode(&[]);
    Swap { expected: Some(value.clone()), write: Write::new(heartbeat_id(id), value, lease) }
}
