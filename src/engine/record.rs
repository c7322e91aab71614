//! The stored value: a format version, a [`Record`] in postcard's encoding, and then the
//! answer of a done record, the notes of an unfinished one, or the fixed payload of a free one.
//!
//! The order of fields and variants is the format. See `docs/architecture.md`.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

const FORMAT_VERSION: u8 = 1;
/// Starts what is encrypted. No format, notes or status start with it.
const SEALED: u8 = 0xff;
/// No version and record are longer than this.
const MAX_ENCODED: usize = 96;

/// How long a free value stays to block a late copy of the claim that it replaced.
pub(crate) const FREE_LIFETIME: Duration = Duration::from_mins(5);

/// A random name for one attempt to claim.
pub(crate) type Owner = [u8; 16];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Record {
    #[serde(with = "serde_bytes")]
    pub(crate) owner: Owner,
    pub(crate) state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum State {
    /// `renewals` makes each value new, so a takeover that saw a lapsed lease loses to a renewal.
    Pending {
        submit: Submit,
        renewals: u32,
    },
    /// For a lock, the cooldown.
    Done {
        #[serde(with = "serde_bytes")]
        payload: Option<Digest>,
    },
    /// For a token, also its state when issued.
    Free {
        #[serde(with = "serde_bytes")]
        series: Owner,
    },
    InDoubt {
        submit: Submit,
    },
}

/// What other instances, whose settings may differ, need to know of an unfinished submit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Submit {
    #[serde(with = "serde_bytes")]
    pub(crate) payload: Option<Digest>,
    /// The first owner in this series of retries.
    #[serde(with = "serde_bytes")]
    pub(crate) series: Owner,
    /// How long the record outlives its lease.
    pub(crate) retention_ms: u64,
    pub(crate) transactional: bool,
    /// An earlier run may have taken effect.
    pub(crate) doubtful: bool,
}

impl Submit {
    pub(crate) fn retention(&self) -> Duration {
        Duration::from_millis(self.retention_ms)
    }

    pub(crate) fn has_lapsed(&self, time_left: Duration) -> bool {
        time_left < self.retention()
    }
}

struct Head {
    bytes: [u8; MAX_ENCODED],
    length: usize,
}

impl AsRef<[u8]> for Head {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl Record {
    pub(crate) fn submit(&self) -> Option<Submit> {
        match self.state {
            State::Pending { submit, .. } | State::InDoubt { submit } => Some(submit),
            State::Done { .. } | State::Free { .. } => None,
        }
    }

    fn head(&self) -> Head {
        let mut bytes = [0; MAX_ENCODED];
        // The buffer always suffices. If it did not, the empty value would read as in doubt.
        let length =
            postcard::to_slice(&(FORMAT_VERSION, self), &mut bytes).map_or(0, |head| head.len());
        Head { bytes, length }
    }

    pub(crate) fn encode(&self, answer: &[u8]) -> Bytes {
        if answer.is_empty() {
            // One allocation, where a vector that is shared takes two.
            return Bytes::from_owner(self.head());
        }
        [self.head().as_ref(), answer].concat().into()
    }

    /// Gives the value, and the part of it that `append` wrote.
    pub(crate) fn encode_with(&self, append: impl FnOnce(&mut Vec<u8>)) -> (Bytes, Bytes) {
        let head = self.head();
        let mut value = Vec::with_capacity(256);
        value.extend_from_slice(head.as_ref());
        append(&mut value);
        let value = Bytes::from(value);
        (value.clone(), value.slice(head.length..))
    }

    /// The record and what follows it, or `None` for a value that this release cannot read.
    pub(crate) fn decode(value: &[u8]) -> Option<(Self, &[u8])> {
        let (mut record, rest): (Self, _) =
            postcard::take_from_bytes(value.strip_prefix(&[FORMAT_VERSION])?).ok()?;
        // A sealed claim hides its lapse from version 0.1.0, which might run it again.
        if let State::Pending { submit, .. } = &mut record.state
            && let Some([SEALED, retention_ms @ ..]) = rest.first_chunk::<9>()
        {
            submit.retention_ms = u64::from_be_bytes(*retention_ms);
        }
        Some((record, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUBMIT: Submit = Submit {
        payload: Some([0xdd; 32]),
        series: [0x55; 16],
        retention_ms: 86_400_000,
        transactional: false,
        doubtful: true,
    };

    #[test]
    fn version_one_is_pinned() {
        let (digest, series) = (format!("20{}", "dd".repeat(32)), format!("10{}", "55".repeat(16)));
        let submit = format!("01{digest}{series}80b899290001");
        let vectors = [
            (State::Pending { submit: SUBMIT, renewals: 300 }, format!("00{submit}ac02")),
            (State::Done { payload: SUBMIT.payload }, format!("0101{digest}")),
            (State::Done { payload: None }, "0100".to_owned()),
            (State::Free { series: SUBMIT.series }, format!("02{series}")),
            (State::InDoubt { submit: SUBMIT }, format!("03{submit}")),
        ];
        for (state, encoded) in vectors {
            let record = Record { owner: [0xaa; 16], state };
            let value = hex::decode(format!("0110{}{encoded}6869", "aa".repeat(16))).unwrap();
            assert_eq!(record.encode(b"hi"), value);
            assert_eq!(Record::decode(&value), Some((record, &b"hi"[..])));
        }
    }

    #[test]
    fn the_largest_record_fits_and_no_part_of_it_reads() {
        let submit = Submit { retention_ms: u64::MAX, ..SUBMIT };
        let record =
            Record { owner: [0; 16], state: State::Pending { submit, renewals: u32::MAX } };
        let value = record.encode(b"");
        assert_eq!(Record::decode(&value).unwrap().0, record);
        for length in 0..value.len() {
            assert_eq!(Record::decode(&value[..length]), None);
        }
        assert_eq!(Record::decode(&[&[2], &value[1..]].concat()), None);
    }
}
