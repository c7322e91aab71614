//! What follows the head of an unsettled record: its description, its grace and its steps.
//!
//! The order of fields and variants is the format.

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::record::{Origin, Owner, Record, State, Submit};

const ONE_OPEN_STEP: u8 = 1;
/// The same layout, under a version that readers of format 2 refuse. They would drop every open
/// step when one of them is resolved.
const SEVERAL_OPEN_STEPS: u8 = 2;

const MAX_LABEL: usize = 256;
/// A longer path or key is left out of the description, since a part of one would mislead.
const MAX_TEXT: usize = 4096;

/// What a submit was, for whoever finds it in doubt. It holds no user, token, query or body.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Description<'a> {
    pub(crate) method: Option<Cow<'a, str>>,
    pub(crate) path: Option<Cow<'a, str>>,
    pub(crate) key: Option<Cow<'a, str>>,
    pub(crate) label: Option<Cow<'a, str>>,
    /// Milliseconds since 1970 by the instance's clock, so it is shown and decides nothing.
    pub(crate) started_at_ms: u64,
}

impl<'a> Description<'a> {
    /// Describes a submit that starts now. `route` is a request's method and path.
    pub(crate) fn new(
        route: Option<(&'a str, &'a str)>,
        key: Option<&'a str>,
        label: Option<&'a str>,
    ) -> Self {
        let whole = |text: &'a str| (text.len() <= MAX_TEXT).then_some(text.into());
        let start = |text: &'a str| text[..text.floor_char_boundary(MAX_LABEL)].into();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Self {
            method: route.map(|(method, _)| start(method)),
            path: route.and_then(|(_, path)| whole(path)),
            key: key.and_then(whole),
            label: label.map(start),
            started_at_ms: now.as_millis().try_into().unwrap_or(u64::MAX),
        }
    }

    pub(crate) fn is_job(&self) -> bool {
        self.method.is_none()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Notes<'a> {
    pub(crate) namespace: Cow<'a, str>,
    pub(crate) description: Description<'a>,
    pub(crate) by_content: bool,
    /// The only reconciler that may be asked about it.
    pub(crate) reconciler: Option<Cow<'a, str>>,
    /// How long the record is kept once it is done.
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
    #[serde(skip)]
    pub(crate) supplement: Supplement,
}

/// The end of the notes, which format 2 does not have. It is left out when it says nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Supplement {
    pub(crate) origin: Origin,
    /// The doubt's whole retention, once the head holds only what is left of it.
    pub(crate) doubt_retention_ms: Option<u64>,
    /// How many runs in a row were stopped by a step's check that failed.
    pub(crate) failed_checks: u32,
    /// A finished step whose value a run could not read, so that an operator may replace it.
    pub(crate) unreadable_step: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Lookups {
    /// The owner of the last run, since the record's owner is now a lookup.
    #[serde(with = "serde_bytes")]
    pub(crate) run: Owner,
    pub(crate) run_lapsed: bool,
    pub(crate) count: u32,
    /// The last lookup said "no effect". Otherwise it failed, or is still going.
    pub(crate) found_no_effect: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct StepRecord {
    pub(crate) name: String,
    pub(crate) state: StepState,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum StepState {
    /// It may have taken effect.
    Open,
    /// With its value as JSON.
    Finished(#[serde(with = "serde_bytes")] Vec<u8>),
    /// It is finished, but its value could not be stored.
    ValueLost,
}

impl Notes<'_> {
    /// `None` if there are none, as in format 1, or if this release cannot read them.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Notes<'static>> {
        let [ONE_OPEN_STEP | SEVERAL_OPEN_STEPS, bytes @ ..] = bytes else { return None };
        let (mut notes, rest): (Notes<'static>, _) = postcard::take_from_bytes(bytes).ok()?;
        if !rest.is_empty() {
            notes.supplement = postcard::from_bytes(rest).ok()?;
        }
        Some(notes)
    }

    pub(crate) fn append_to(&self, value: &mut Vec<u8>) {
        let version =
            if self.open_steps().count() > 1 { SEVERAL_OPEN_STEPS } else { ONE_OPEN_STEP };
        // Writing to a vector cannot fail.
        let _ = postcard::to_io(&(version, self), &mut *value);
        if self.supplement != Supplement::default() {
            let _ = postcard::to_io(&self.supplement, value);
        }
    }

    pub(crate) fn step(&self, name: &str) -> Option<&StepState> {
        self.steps.iter().find(|step| step.name == name).map(|step| &step.state)
    }

    /// In the order in which they began. There are several only after a deploy.
    pub(crate) fn open_steps(&self) -> impl Iterator<Item = &str> {
        self.steps.iter().filter(|step| step.state == StepState::Open).map(|step| &*step.name)
    }

    pub(crate) fn set_step(&mut self, name: &str, state: StepState) {
        self.has_begun = true;
        match self.steps.iter_mut().find(|step| step.name == name) {
            Some(step) => step.state = state,
            None => self.steps.push(StepRecord { name: name.to_owned(), state }),
        }
    }

    /// Forgets this step if it is open. No other step is touched.
    pub(crate) fn drop_open_step(&mut self, name: &str) {
        self.steps.retain(|step| step.name != name || step.state != StepState::Open);
    }

    /// Forgets the open step that began last, which is the one that "no effect" speaks of.
    pub(crate) fn drop_last_open_step(&mut self) -> Option<StepRecord> {
        let last = self.steps.iter().rposition(|step| step.state == StepState::Open)?;
        Some(self.steps.remove(last))
    }

    /// What is left of the grace, `idle` after this value's lease ended.
    pub(crate) fn grace_left(&self, idle: Duration) -> Duration {
        Duration::from_millis(self.grace_ms.saturating_sub(self.served_ms)).saturating_sub(idle)
    }

    /// Rounds down, or many quick retries would add up to more time than has passed.
    pub(crate) fn serve_grace(&mut self, time: Duration) {
        let served = time.as_millis().try_into().unwrap_or(u64::MAX);
        self.served_ms = self.served_ms.saturating_add(served);
    }
}

/// A record that is pending or in doubt, decoded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Unsettled {
    pub(crate) owner: Owner,
    pub(crate) submit: Submit,
    pub(crate) is_pending: bool,
    /// Format 1 has none.
    pub(crate) notes: Option<Notes<'static>>,
}

impl Unsettled {
    /// `None` for a record that is settled, or that this release cannot read.
    pub(crate) fn decode(value: &[u8]) -> Option<Self> {
        let (record, rest) = Record::decode(value)?;
        Some(Self {
            owner: record.owner,
            submit: record.submit()?,
            is_pending: matches!(record.state, State::Pending { .. }),
            notes: if rest.is_empty() { None } else { Some(Notes::decode(rest)?) },
        })
    }

    /// The owner of the last run. A lookup since then does not count.
    pub(crate) fn last_run(&self) -> Owner {
        self.lookups().map_or(self.owner, |lookups| lookups.run)
    }

    pub(crate) fn has_last_run_lapsed(&self) -> bool {
        self.lookups().map_or(self.is_pending, |lookups| lookups.run_lapsed)
    }

    /// How long the doubt is kept in all.
    pub(crate) fn doubt_retention_ms(&self) -> u64 {
        let whole = self.notes.as_ref().and_then(|notes| notes.supplement.doubt_retention_ms);
        whole.unwrap_or(self.submit.retention_ms)
    }

    fn lookups(&self) -> Option<Lookups> {
        self.notes.as_ref()?.lookups
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PINNED: &[u8] = b"\x01\x04once\
        \x01\x04POST\x01\x02/p\x01\x01k\x00\xe8\x07\
        \x00\x01\x01r\x80\xb8\x99\x29\xb0\xea\x01\x05\
        \x01\x10RRRRRRRRRRRRRRRR\x01\x02\x00\
        \x01\x01\x03\x01a\x01\x017\x01b\x02\x01c\x00";

    #[test]
    fn the_notes_are_pinned() {
        let mut notes = Notes {
            namespace: "once".into(),
            description: Description {
                method: Some("POST".into()),
                path: Some("/p".into()),
                key: Some("k".into()),
                label: None,
                started_at_ms: 1000,
            },
            reconciler: Some("r".into()),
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
        assert_eq!(Notes::decode(PINNED).as_ref(), Some(&notes));
        for length in 0..PINNED.len() {
            assert_eq!(Notes::decode(&PINNED[..length]), None);
        }

        notes.supplement = Supplement {
            origin: Origin { host: Some(*b"hosthost"), order: None },
            doubt_retention_ms: Some(9),
            failed_checks: 3,
            unreadable_step: Some("a".to_owned()),
        };
        notes.set_step("b", StepState::Open);
        bytes.clear();
        notes.append_to(&mut bytes);
        assert_eq!(bytes[0], 2);
        assert!(bytes.ends_with(b"\x01c\x00\x01hosthost\x00\x01\x09\x03\x01\x01a"));
        assert_eq!(Notes::decode(&bytes), Some(notes));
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
