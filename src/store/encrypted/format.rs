//! An encrypted value: a cover in the clear, and then the whole plain value in one or two parts.
//!
//! The cover is all that an instance without the key reads, and it never lets a submit run.
//! Encryption is deterministic, so that a swap can name the bytes that it expects. Every value
//! holds a random owner, so no two runs look alike. See `docs/stored-format.md`.

use aes_siv::siv::IV_SIZE;
use bytes::Bytes;

use super::keyring::Keyring;
use crate::RecordId;
use crate::format::{Record, State};
use crate::store::{StoreError, StoreErrorKind, Write};

/// No format, notes or status start with this, so what follows is never mistaken for them.
const SEALED: u8 = 0xff;

/// None of the keys opens the value, or it is damaged, or it is another record's.
#[derive(Debug, PartialEq)]
pub(super) struct Unopened;

impl Keyring {
    /// The second part is what a store may cut off when room is short.
    pub(super) fn seal(&self, write: Write) -> Result<Write, StoreError> {
        let Some(mut sealed) = cover(&write.value) else { return Ok(write) };
        let failed =
            || StoreError::new(StoreErrorKind::Refused, "the value is too large to encrypt");
        let (id, mut cipher) = (&write.id.as_bytes()[..], self.sealer());
        let (first, second) = write.value.split_at(write.brief.min(write.value.len()));
        // Exact, since a store in memory counts a value by its length.
        sealed.reserve_exact(size_of::<u32>() + 2 * IV_SIZE + write.value.len());
        sealed.extend(u32::try_from(IV_SIZE + first.len()).map_err(|_| failed())?.to_be_bytes());
        let mut append = |part| {
            let part = cipher.encrypt([id, &sealed[..]], part).map_err(|_| failed())?;
            sealed.extend_from_slice(&part);
            Ok::<_, StoreError>(sealed.len())
        };
        let brief = append(first)?;
        if !second.is_empty() {
            append(second)?;
        }
        Ok(Write { value: sealed.into(), brief, ..write })
    }

    /// What the record holds if this keyring wrote `value` to it, as one part.
    pub(super) fn seal_value(&self, id: RecordId, value: Bytes) -> Result<Bytes, StoreError> {
        Ok(self.seal(Write::new(id, value, std::time::Duration::ZERO))?.value)
    }

    /// A value that is not encrypted comes back as it is.
    pub(super) fn open(&self, id: RecordId, stored: &Bytes) -> Result<Bytes, Unopened> {
        let (rest, retention_length) = match Record::decode(stored) {
            Some((Record { state: State::Pending { .. }, .. }, rest)) => (rest, size_of::<u64>()),
            Some((Record { state: State::Done { .. }, .. }, rest)) => (rest, 0),
            Some(_) => return Ok(stored.clone()),
            None => (&stored[..], 0),
        };
        let Some(rest) = rest.strip_prefix(&[SEALED]) else { return Ok(stored.clone()) };
        let (length, parts) =
            rest.get(retention_length..).and_then(<[u8]>::split_first_chunk).ok_or(Unopened)?;
        let (first, second) =
            parts.split_at_checked(u32::from_be_bytes(*length) as usize).ok_or(Unopened)?;

        // Each part is bound to the id, and to all that comes before it.
        let before = |rest: &[u8]| [&id.as_bytes()[..], &stored[..stored.len() - rest.len()]];
        let opened = self.openers().find_map(|mut cipher| {
            let mut plain = cipher.decrypt(before(parts), first).ok()?;
            if !second.is_empty() {
                plain.extend_from_slice(&cipher.decrypt(before(second), second).ok()?);
            }
            Some(plain.into())
        });
        opened.ok_or(Unopened)
    }
}

/// `None` for a value that holds nothing but random names, such as a new token's.
fn cover(plain: &[u8]) -> Option<Vec<u8>> {
    let Some((Record { owner, state }, rest)) = Record::decode(plain) else {
        return Some(vec![SEALED]);
    };
    let head = |state, rest: &[u8]| Record { owner, state }.encode(rest).to_vec();
    Some(match state {
        State::Free { .. } | State::Done { payload: None } if rest.is_empty() => return None,
        // A scan passes over it. Its answer does not read, so without the key it is in doubt.
        State::Free { .. } | State::Done { .. } => head(State::Done { payload: None }, &[SEALED]),
        // The head shows only that a run is under way. Its retention follows the mark.
        State::Pending { mut submit, .. } => {
            let retention_ms = std::mem::take(&mut submit.retention_ms);
            (submit.payload, submit.transactional, submit.doubtful) = (None, false, true);
            let mut cover = head(State::Pending { submit, renewals: 0 }, &[SEALED]);
            cover.extend(retention_ms.to_be_bytes());
            cover
        }
        State::InDoubt { .. } => vec![SEALED],
    })
}

#[cfg(test)]
mod tests;
