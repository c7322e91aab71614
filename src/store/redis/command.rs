//! The commands behind the store's operations, and what their replies mean.
//!
//! Every write answers as `SET NX GET` does: nil if it was applied, or else the value it found.

use std::time::Duration;

use redis::{Cmd, Value};

use super::failure;
use super::script::{INSERT, Naming, OVERHEAD, READ, SWAP, SWAPS};
use crate::RecordId;
use crate::store::{Entry, StoreError, Write, Written, millis};

const PREFIX: &[u8] = b"once:";
/// Matches every key that starts with the prefix, which has no wildcard of its own.
pub(super) const PATTERN: &str = "once:*";
const KEY_LEN: usize = PREFIX.len() + 64;
/// Stands for the time left of a record whose expiry someone has removed.
const FOREVER: Duration = Duration::from_hours(2000 * 365 * 24);

/// The record that the checks at connect name. It is never written.
pub(super) const PROBE: RecordId = RecordId::from_bytes([0; 32]);

/// A record's key: `once:` and its id in hexadecimal.
pub(super) struct Key([u8; KEY_LEN]);

impl Key {
    pub(super) fn new(id: RecordId) -> Self {
        let mut key = [0; KEY_LEN];
        let (prefix, digits) = key.split_at_mut(PREFIX.len());
        prefix.copy_from_slice(PREFIX);
        hex::encode_to_slice(id.as_bytes(), digits).expect("32 bytes are 64 digits");
        Self(key)
    }

    /// The record that has this key, if any has.
    pub(super) fn parse(key: &[u8]) -> Option<RecordId> {
        let digits = key.strip_prefix(PREFIX)?;
        let mut id = [0; 32];
        hex::decode_to_slice(digits, &mut id).ok()?;
        (!digits.iter().any(u8::is_ascii_uppercase)).then_some(RecordId::from_bytes(id))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// An insert in one plain command, which needs Redis 7.0.
pub(super) fn set(key: &Key, value: &[u8], ttl: Duration) -> Cmd {
    let mut command = Cmd::with_capacity(7, OVERHEAD + value.len());
    command.arg("SET").arg(key.as_bytes()).arg(value);
    command.arg("NX").arg("GET").arg("PX").arg(millis(ttl));
    command
}

/// An insert that no server applies, for its zero expiry. The error tells whether the server
/// takes writes from this user, and whether it knows `SET NX GET`.
pub(super) fn probe(key: &Key) -> Cmd {
    set(key, b"", Duration::ZERO)
}

/// A read of the value alone, which a full primary answers and a replica does not.
pub(super) fn get(key: &Key) -> Cmd {
    redis::cmd("GETEX").arg(key.as_bytes()).take()
}

pub(super) fn insert(by: Naming, key: &Key, write: &Write) -> Cmd {
    let mut command = INSERT.call(by, 1, write.value.len());
    command.arg(key.as_bytes());
    with_write(command, write)
}

pub(super) fn swap(by: Naming, key: &Key, expected: &[u8], write: &Write) -> Cmd {
    let mut command = SWAP.call(by, 1, expected.len() + write.value.len());
    command.arg(key.as_bytes()).arg(expected);
    with_write(command, write)
}

/// One call for several swaps, each given as the value that it expects and its write.
pub(super) fn swaps<'a>(
    by: Naming,
    swaps: impl ExactSizeIterator<Item = (&'a [u8], &'a Write)> + Clone,
) -> Cmd {
    let size = swaps.clone().map(|(expected, write)| expected.len() + write.value.len()).sum();
    let mut command = SWAPS.call(by, swaps.len(), size);
    for (_, write) in swaps.clone() {
        command.arg(Key::new(write.id).as_bytes());
    }
    for (expected, write) in swaps {
        command.arg(expected).arg(&write.value[..]).arg(millis(write.ttl));
    }
    command
}

pub(super) fn read(by: Naming, key: &Key) -> Cmd {
    let mut command = READ.call(by, 1, 0);
    command.arg(key.as_bytes());
    command
}

fn with_write(mut command: Cmd, write: &Write) -> Cmd {
    command.arg(&write.value[..]).arg(millis(write.ttl));
    if write.starts_run() {
        command.arg("claim");
    }
    command
}

pub(super) fn written(reply: Value) -> Result<Written, StoreError> {
    match reply {
        Value::Nil => Ok(Written::Applied),
        Value::BulkString(found) => Ok(Written::Found(found.into())),
        Value::Int(0) => Ok(Written::Absent),
        other => Err(failure::of_reply(other)),
    }
}

pub(super) fn entry(reply: Value) -> Result<Option<Entry>, StoreError> {
    match reply {
        Value::Nil => Ok(None),
        Value::Array(fields) => match <[Value; 2]>::try_from(fields) {
            Ok([Value::BulkString(value), Value::Int(left)]) => {
                let ttl = u64::try_from(left).map_or(FOREVER, Duration::from_millis);
                Ok(Some(Entry::new(value.into(), ttl)))
            }
            _ => Err(failure::unreadable()),
        },
        other => Err(failure::of_reply(other)),
    }
}
