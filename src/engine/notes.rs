//! What follows an unfinished record: its description, its grace and its steps.
//!
//! Format 1 ignores these bytes. The order of fields and variants is the format. See
//! `docs/architecture.md`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::record::Owner;

const NOTES_VERSION: u8 = 1;

/// What a submit was, for whoever finds it in doubt. It holds no user, token, query or body.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Description<'a> {
    /// `None` for a job.
    pub(crate) method: Option<&'a str>,
    pub(crate) path: Option<&'a str>,
    pub(crate) key: Option<&'a str>,
    pub(crate) label: Option<&'a str>,
    /// Milliseconds since 1970 by the instance's clock, so it is shown and decides nothing.
    pub(crate) started_at_ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notes<'a> {
    pub(crate) namespace: &'a str,
    pub(crate) description: Description<'a>,
    pub(crate) by_content: bool,
    /// The only one that may be asked about it.
    pub(crate) reconciler: Option<&'a str>,
    /// How long it is kept once done.
    pub(crate) retention_ms: u64,
    pub(crate) grace_ms: u64,
    /// The part of the grace that had passed when this value was written.
    pub(crate) served_ms: u64,
    /// Set once a reconciler has been called since the last run.
    pub(crate) lookups: Option<Lookups>,
    /// Every effect is inside a step, so a retry may run the handler again.
    pub(crate) resumable: bool,
    /// A step has begun, even if it left nothing in `steps`.
    pub(crate) has_begun: bool,
    pub(crate) steps: Vec<StepRecord>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lookups {
    /// The owner of that run, since the record's is now a lookup.
    #[serde(with = "serde_bytes")]
    pub(crate) run: Owner,
    pub(crate) run_lapsed: bool,
    pub(crate) count: u32,
    /// The last one said "no effect". Otherwise it failed, or is still going.
    pub(crate) found_no_effect: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StepRecord {
    pub(crate) name: String,
    pub(crate) state: StepState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum StepState {
    /// It may have taken effect.
    Open,
    /// With its value as JSON.
    Finished(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It is finished, but its value could not be stored.
    ValueLost,
}

impl<'a> Notes<'a> {
    /// `None` if there are none, as in format 1, or if this release cannot read them.
    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[NOTES_VERSION])?).ok()
    }

    pub(crate) fn append_to(&self, value: &mut Vec<u8>) {
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&(NOTES_VERSION, self), value);
    }

    pub(crate) fn step(&self, name: &str) -> Option<&StepState> {
        self.steps.iter().find(|step| step.name == name).map(|step| &step.state)
    }

    pub(crate) fn set_step(&mut self, name: &str, state: StepState) {
        self.has_begun = true;
        match self.steps.iter_mut().find(|step| step.name == name) {
            Some(step) => step.state = state,
            None => self.steps.push(StepRecord { name: name.to_owned(), state }),
        }
    }

    pub(crate) fn drop_open_step(&mut self) {
        self.steps.retain(|step| step.state != StepState::Open);
    }

    /// What is left of the grace, `idle` after this value's lease ended.
    pub(crate) fn grace_left(&self, idle: Duration) -> Duration {
        Duration::from_millis(self.grace_ms.saturating_sub(self.served_ms)).saturating_sub(idle)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::record::{Record, State};
    use super::*;

    const PINNED: &[u8] = b"\x01\x04once\
        \x01\x04POST\x01\x02/p\x01\x01k\x00\xe8\x07\
        \x00\x01\x01r\x80\xb8\x99\x29\xb0\xea\x01\x05\
        \x01\x10RRRRRRRRRRRRRRRR\x01\x02\x00\
        \x01\x01\x03\x01a\x01\x017\x01b\x02\x01c\x00";

    #[test]
    fn the_notes_are_pinned() {
        let mut notes = Notes {
            namespace: "once",
            description: Description {
                method: Some("POST"),
                path: Some("/p"),
                key: Some("k"),
                label: None,
                started_at_ms: 1000,
            },
            reconciler: Some("r"),
            retention_ms: 86_400_000,
            grace_ms: 30_000,
            served_ms: 5,
            lookups: Some(Lookups {
                run: [b'R'; 16],
                run_lapsed: true,
                count: 2,
                found_no_effect: false,
            }),
            resumable: true,
            ..Notes::default()
        };
        notes.set_step("a", StepState::Finished(b"7".to_vec()));
        notes.set_step("b", StepState::ValueLost);
        notes.set_step("c", StepState::Open);
        let mut bytes = Vec::new();
        notes.append_to(&mut bytes);
        assert_eq!(bytes, PINNED);
        assert_eq!(Notes::decode(PINNED), Some(notes));
        for length in 0..PINNED.len() {
            assert_eq!(Notes::decode(&PINNED[..length]), None);
        }
    }

    proptest! {
        #![proptest_config(crate::fuzzing::config())]

        /// Whatever a damaged value reads as, writing that back changes nothing further.
        #[test]
        fn fuzz_the_stored_value(
            state in 0..4_u8,
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        ) {
            let submit = [&[1, 32][..], &[7; 32], &[16], &[9; 16], &[100, 0, 1]].concat();
            let body = match state {
                0 => [&submit[..], &[3]].concat(),
                1 => vec![0],
                2 => [&[16][..], &[9; 16]].concat(),
                _ => submit,
            };
            let mut value = [&[1, 16][..], &[5; 16], &[state], &body, PINNED].concat();
            prop_assert!(Record::decode(&value).is_some());
            for (place, byte) in edits {
                *place.get_mut(&mut value) = byte;
            }
            if let Some((record, rest)) = Record::decode(&value) {
                let again = record.encode(rest);
                prop_assert_eq!(Record::decode(&again), Some((record, rest)));
                let is_settled = matches!(record.state, State::Done { .. } | State::Free { .. });
                prop_assert_eq!(crate::store::Scan::default().wants(&again), !is_settled);
                if let Some(notes) = Notes::decode(rest) {
                    let mut again = Vec::new();
                    notes.append_to(&mut again);
                    prop_assert_eq!(Notes::decode(&again), Some(notes));
                }
            }
        }
    }
}
