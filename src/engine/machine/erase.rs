//! The write that drops the answer of a done record.

use std::time::Duration;

use bytes::Bytes;

use super::hold::Swap;
use super::meet::Found;
use super::resolve::RecordState;
use crate::RecordId;
use crate::engine::record::Record;
use crate::engine::terms::FOREVER;
use crate::store::Write;

pub(crate) enum Erasure {
    Write(Swap),
    /// The record holds nothing to drop.
    Needless,
    Unsettled(RecordState),
}

/// `found` was read, and is in this `state`. The head stays as it is, so an owner whose last reply
/// was lost still meets its own name.
pub(crate) fn erase(
    id: RecordId,
    found: &Found,
    state: RecordState,
    brief: fn(&Bytes) -> Option<usize>,
) -> Erasure {
    let (record, answer, time_left) = match (state, Record::decode(&found.value), found.time_left) {
        // A lock's cooldown can have no answer.
        (RecordState::Absent | RecordState::Free, ..) | (RecordState::Done, Some((_, [])), _) => {
            return Erasure::Needless;
        }
        (RecordState::Done, Some((record, answer)), Some(left)) => (record, answer, left),
        _ => return Erasure::Unsettled(state),
    };
    match brief(&found.value.slice_ref(answer)) {
        None => Erasure::Unsettled(RecordState::InDoubt),
        Some(kept) if kept >= answer.len() => Erasure::Needless,
        Some(kept) => {
            // No time at all would delete the record.
            let ttl = time_left.clamp(Duration::from_millis(1), FOREVER);
            let write = Write::new(id, record.encode(&answer[..kept]), ttl);
            Erasure::Write(Swap { expected: Some(found.value.clone()), write })
        }
    }
}
