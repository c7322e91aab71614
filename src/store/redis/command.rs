//! The commands and scripts behind the store's operations, and what their replies mean.
//!
//! The scripts read with `GETEX`, which changes nothing but counts as a write. So a replica turns
//! them down instead of answering from stale data, and a full server lets a later `SET` in the same
//! script through. A claim does not use it before its `SET`, and so is refused when there is no room.
//!
//! Every write answers as `SET NX GET` does: nil if it was applied, or else the value it found.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Value};

use super::failure;
use crate::RecordId;
use crate::store::{Entry, StoreError, Write, Written, millis};

const PREFIX: &[u8] = b"once:";
/// Matches every key that starts with the prefix, which has no wildcard of its own.
pub(super) const PATTERN: &str = "once:*";
const KEY_LEN: usize = PREFIX.len() + 64;
/// Room for a command's name, digest, key and numbers.
const OVERHEAD: usize = 160;
/// Stands for the time left of a record whose expiry someone has removed.
const FOREVER: Duration = Duration::from_hours(2000 * 365 * 24);

/// The record that the checks at connect name. It is never written.
pub(super) const PROBE: RecordId = RecordId::from_bytes([0; 32]);

static INSERT: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if not ARGV[3] then redis.call('GETEX', KEYS[1]) end
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return nil end
return redis.call('GETEX', KEYS[1])",
    )
});

static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "if redis.call(ARGV[4] and 'GET' or 'GETEX', KEYS[1]) ~= ARGV[1] then
  return redis.call('GETEX', KEYS[1]) or 0
elseif ARGV[3] == '0' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
end",
    )
});

static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local value = redis.call('GETEX', KEYS[1])
if value then return {value, redis.call('PTTL', KEYS[1])} end",
    )
});

struct Script {
    source: &'static str,
    digest: String,
}

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, digest: redis::Script::new(source).get_hash().to_owned() }
    }

    fn call(&self, by: Naming, key: &Key, size: usize) -> Cmd {
        let mut command = Cmd::with_capacity(8, OVERHEAD + size);
        match by {
            Naming::Digest => command.arg("EVALSHA").arg(self.digest.as_str()),
            Naming::Source => command.arg("EVAL").arg(self.source),
        };
        command.arg("1").arg(key.as_bytes());
        command
    }
}

/// How a call names its script. The source also loads it, on the very server that holds the key.
#[derive(Clone, Copy)]
pub(super) enum Naming {
    Digest,
    Source,
}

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
pub(super) fn probe() -> Cmd {
    set(&Key::new(PROBE), b"", Duration::ZERO)
}

/// Calls that change nothing, and need the permissions that the scripts do. A script's own
/// commands are checked only once it reaches them.
pub(super) fn permission_probes() -> [Cmd; 5] {
    let key = Key::new(PROBE);
    let plain = |name| redis::cmd(name).arg(key.as_bytes()).take();
    [plain("GET"), plain("GETEX"), plain("PTTL"), plain("DEL"), read(Naming::Source, &key)]
}

/// A read of the value alone, which a full primary answers and a replica does not.
pub(super) fn get(key: &Key) -> Cmd {
    redis::cmd("GETEX").arg(key.as_bytes()).take()
}

pub(super) fn insert(by: Naming, key: &Key, write: &Write) -> Cmd {
    with_write(INSERT.call(by, key, write.value.len()), write)
}

pub(super) fn swap(by: Naming, key: &Key, expected: &[u8], write: &Write) -> Cmd {
    let mut command = SWAP.call(by, key, expected.len() + write.value.len());
    command.arg(expected);
    with_write(command, write)
}

pub(super) fn read(by: Naming, key: &Key) -> Cmd {
    READ.call(by, key, 0)
}

fn with_write(mut command: Cmd, write: &Write) -> Cmd {
    command.arg(&write.value[..]).arg(millis(write.ttl));
    if write.is_claim {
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
