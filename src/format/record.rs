//! The head of every stored value, and what follows it in a settled record.
//!
//! The order of fields and variants is the format.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

const FORMAT_VERSION: u8 = 1;
/// Starts what is encrypted. No format, notes or status start with it.
const ENCRYPTED: u8 = 0xff;
/// Starts a [`Preface`]. No status starts with it.
const PREFACE: u8 = 0xfe;
/// No version and record are longer than this.
const MAX_ENCODED: usize = 96;

/// The start of a digest, for what only has to be told apart within one record.
pub(crate) type Tag = [u8; 8];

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

/// What a repeat must match, beside the record's id and the payload's digest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Origin {
    /// The host name that the request was sent to.
    pub(crate) host: Option<Tag>,
    /// The order of its fields, if one of their names is repeated.
    pub(crate) order: Option<Tag>,
}

/// What stands before the answer of a done record. It is left out when it says nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Preface {
    pub(crate) origin: Origin,
    /// For a run with no key, the time to live that the record was written with. What is left of it
    /// gives the run's age.
    pub(crate) retention_ms: Option<u64>,
    /// What a repeat gets depends on that age, so it is worth a read.
    pub(crate) depends_on_age: bool,
    /// The response's cookies are kept in a record of their own, for a few seconds.
    pub(crate) has_cookies: bool,
}

impl Preface {
    /// Gives the preface and the answer. A preface that cannot be read stays in the answer, which
    /// then cannot be read either.
    pub(crate) fn split(rest: &[u8]) -> (Self, &[u8]) {
        let split = rest.strip_prefix(&[PREFACE]).map(postcard::take_from_bytes);
        split.and_then(Result::ok).unwrap_or((Self::default(), rest))
    }

    pub(crate) fn append_to(&self, value: &mut Vec<u8>) {
        if *self != Self::default() {
            // Writing to a vector cannot fail.
            let _ = postcard::to_io(&(PREFACE, self), value);
        }
    }
}

/// What follows the head of a free record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Remembers {
    Nothing,
    /// The submit was once in doubt, so its next run asks each step's check first.
    Doubt,
    /// As `Doubt`, and only this payload may run, since another service may know its downstream id.
    Payload(Digest),
}

impl Remembers {
    pub(crate) fn decode(rest: &[u8]) -> Self {
        match rest.try_into() {
            Ok(payload) => Self::Payload(payload),
            Err(_) if rest.is_empty() => Self::Nothing,
            Err(_) => Self::Doubt,
        }
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Nothing => &[],
            Self::Doubt => &[1],
            Self::Payload(payload) => payload,
        }
    }

    pub(crate) fn payload(self) -> Option<Digest> {
        match self {
            Self::Payload(payload) => Some(payload),
            Self::Nothing | Self::Doubt => None,
        }
    }
}

impl Record {
    pub(crate) fn submit(&self) -> Option<Submit> {
        match self.state {
            State::Pending { submit, .. } | State::InDoubt { submit } => Some(submit),
            State::Done { .. } | State::Free { .. } => None,
        }
    }

    pub(crate) fn encode(&self, rest: &[u8]) -> Bytes {
        self.encode_with(rest.len(), |value| value.extend_from_slice(rest))
    }

    /// `append` writes what follows the head, which takes about `room` bytes.
    pub(crate) fn encode_with(&self, room: usize, append: impl FnOnce(&mut Vec<u8>)) -> Bytes {
        let mut value = Vec::with_capacity(MAX_ENCODED + room);
        value.resize(MAX_ENCODED, 0);
        // That always suffices. If it did not, the value would read as in doubt.
        let head =
            postcard::to_slice(&(FORMAT_VERSION, self), &mut value).map_or(0, |head| head.len());
        value.truncate(head);
        append(&mut value);
        value.into()
    }

    /// The record and what follows it, or `None` for a value that this release cannot read.
    pub(crate) fn decode(value: &[u8]) -> Option<(Self, &[u8])> {
        let (mut record, rest): (Self, _) =
            postcard::take_from_bytes(value.strip_prefix(&[FORMAT_VERSION])?).ok()?;
        // An encrypted claim keeps its retention after the head, where a reader with no key finds it.
        if let State::Pending { submit, .. } = &mut record.state
            && let Some([ENCRYPTED, retention_ms @ ..]) = rest.first_chunk::<9>()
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
    fn the_preface_is_pinned() {
        let origin = Origin { host: Some(*b"hosthost"), order: Some(*b"sequence") };
        let preface =
            Preface { origin, retention_ms: Some(10_000), depends_on_age: true, has_cookies: true };
        let mut rest = Vec::new();
        Preface::default().append_to(&mut rest);
        preface.append_to(&mut rest);
        assert_eq!(rest, b"\xfe\x01hosthost\x01sequence\x01\x90\x4e\x01\x01");
        rest.extend(b"\x00\xc9");
        assert_eq!(Preface::split(&rest), (preface, &b"\x00\xc9"[..]));
        assert_eq!(Preface::split(b"\x00\xc9"), (Preface::default(), &b"\x00\xc9"[..]));
        assert_eq!(Preface::split(&rest[..5]), (Preface::default(), &rest[..5]));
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
