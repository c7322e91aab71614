//! The commands and Lua scripts behind the store's operations, and what their replies mean.
//!
//! Every write answers as `SET NX GET` does: nil if it was applied, or else the value it found.
//!
//! The scripts read with `GETEX`, which changes nothing but counts as a write. So a replica refuses
//! them instead of answering from stale data, and a full server lets a later `SET` in the same
//! script through. A claim does not use `GETEX` before its `SET`, so a full server refuses claims.
//! Tair's proxy reads a script's text, and wants each command's name and key spelled out.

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
/// Stands for the time left of a record whose expiry someone has removed.
const FOREVER: Duration = Duration::from_hours(2000 * 365 * 24);
/// How long a canary outlives its last heartbeat. An instance that idles for longer sees a loss.
const CANARY_LIFETIME: Duration = Duration::from_hours(24);

/// The record that the checks at connect name. It is never written.
pub(super) const PROBE: RecordId = RecordId::from_bytes([0; 32]);

/// A record's key: `once:` and its id in hexadecimal.
pub(super) struct RedisKey([u8; KEY_LEN]);

impl RedisKey {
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
pub(super) fn set(key: &RedisKey, value: &[u8], ttl: Duration) -> Cmd {
    let mut command = Cmd::with_capacity(7, OVERHEAD + value.len());
    command.arg("SET").arg(key.as_bytes()).arg(value);
    command.arg("NX").arg("GET").arg("PX").arg(millis(ttl));
    command
}

/// A read of the value alone, which a full primary answers and a replica does not.
pub(super) fn get(key: &RedisKey) -> Cmd {
    redis::cmd("GETEX").arg(key.as_bytes()).take()
}

pub(super) fn insert(by: ScriptNaming, key: &RedisKey, write: &Write) -> Cmd {
    with_write(INSERT.call(by, key.as_bytes(), write.value.len()), write)
}

pub(super) fn swap(by: ScriptNaming, key: &RedisKey, expected: &[u8], write: &Write) -> Cmd {
    let mut command = SWAP.call(by, key.as_bytes(), expected.len() + write.value.len());
    command.arg(expected);
    with_write(command, write)
}

/// A swap in one plain command, which needs Redis 8.4 or Valkey 8.1. It answers `OK` if it wrote.
pub(super) fn set_if_equal(key: &RedisKey, expected: &[u8], value: &[u8], ttl: Duration) -> Cmd {
    let mut command = Cmd::with_capacity(7, OVERHEAD + expected.len() + value.len());
    command.arg("SET").arg(key.as_bytes()).arg(value);
    command.arg("IFEQ").arg(expected).arg("PX").arg(millis(ttl));
    command
}

/// Gives the canary's count, and raises it unless it is below `least`. A count that has gone back
/// stays as it is, so that a lost reply cannot hide the loss. The braces put the key in the slot
/// of `neighbour`.
pub(super) fn raise_canary(neighbour: RecordId, name: u128, least: u64) -> Cmd {
    let key = format!("once:canary:{name:032x}:{{once:{neighbour}}}");
    let mut command = CANARY.call(ScriptNaming::Source, key.as_bytes(), 0);
    command.arg(least).arg(millis(CANARY_LIFETIME));
    command
}

pub(super) fn read(by: ScriptNaming, key: &RedisKey) -> Cmd {
    READ.call(by, key.as_bytes(), 0)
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

/// Room for a command's name, digest, key and numbers.
const OVERHEAD: usize = 160;

/// Before Redis 6.2 there is no `GETEX`, and another write that changes nothing stands in.
const READ_AS_WRITE: &str = "local function read()
  local value = redis.pcall('GETEX', KEYS[1])
  if type(value) ~= 'table' then return value end
  if not value.err:lower():find('unknown') then return redis.call('GETEX', KEYS[1]) end
  value = redis.call('GET', KEYS[1])
  if value then redis.call('RENAMENX', KEYS[1], KEYS[1]) else redis.call('DEL', KEYS[1]) end
  return value
end
";

static INSERT: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "if not ARGV[3] then read() end
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return nil end
return read()",
    )
});

static SWAP: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "local found
if ARGV[4] then found = redis.call('GET', KEYS[1]) else found = read() end
if found ~= ARGV[1] then
  if ARGV[4] then found = read() end
  return found or 0
elseif ARGV[3] == '0' then
  redis.call('DEL', KEYS[1])
else
  redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
end",
    )
});

static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "local value = read()
if value then return {value, redis.call('PTTL', KEYS[1])} end",
    )
});

static CANARY: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "local count = tonumber(read() or 0) or 0
if count >= tonumber(ARGV[1]) then redis.call('SET', KEYS[1], count + 1, 'PX', ARGV[2]) end
return count",
    )
});

struct Script {
    source: String,
    digest: String,
}

/// How a call names its script. The source also loads it, on the very server that holds the key.
#[derive(Clone, Copy)]
pub(super) enum ScriptNaming {
    Digest,
    Source,
}

impl Script {
    fn reading(body: &str) -> Self {
        let source = format!("{READ_AS_WRITE}{body}");
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }

    /// The start of a call on one key, with room for `size` bytes of values.
    fn call(&self, by: ScriptNaming, key: &[u8], size: usize) -> Cmd {
        let mut command = Cmd::with_capacity(8, OVERHEAD + size);
        match by {
            ScriptNaming::Digest => command.arg("EVALSHA").arg(self.digest.as_str()),
            ScriptNaming::Source => command.arg("EVAL").arg(self.source.as_str()),
        };
        command.arg(1).arg(key);
        command
    }
}
