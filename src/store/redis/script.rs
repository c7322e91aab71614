//! The Lua scripts behind the store's operations.
//!
//! They read with `GETEX`, which changes nothing but counts as a write. So a replica turns them down
//! instead of answering from stale data, and a full server lets a later `SET` in the same script
//! through. A claim does not use it before its `SET`, and so is refused when there is no room.
//!
//! Tair's proxy reads a script's text, and wants each command's name and key spelled out.

use std::sync::LazyLock;

use redis::Cmd;

/// Room for a command's name, digest, key and numbers.
pub(super) const OVERHEAD: usize = 160;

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

pub(super) static INSERT: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "if not ARGV[3] then read() end
if redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2]) then return nil end
return read()",
    )
});

pub(super) static SWAP: LazyLock<Script> = LazyLock::new(|| {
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

pub(super) static READ: LazyLock<Script> = LazyLock::new(|| {
    Script::reading(
        "local value = read()
if value then return {value, redis.call('PTTL', KEYS[1])} end",
    )
});

/// Swaps that are not claims. It gives `1` for each that it applied, and `0` for each that changed
/// nothing, whatever the reason. No error stops it halfway.
pub(super) static SWAPS: LazyLock<Script> = LazyLock::new(|| {
    Script::new(
        "local applied = {}
for i = 1, #KEYS do
  local at, done = 3 * i, false
  if redis.pcall('GETEX', KEYS[i]) == ARGV[at - 2] then
    if ARGV[at] == '0' then
      done = redis.pcall('DEL', KEYS[i]) == 1
    else
      done = not redis.pcall('SET', KEYS[i], ARGV[at - 1], 'PX', ARGV[at]).err
    end
  end
  applied[i] = done and '1' or '0'
end
return table.concat(applied)"
            .to_owned(),
    )
});

pub(super) struct Script {
    source: String,
    digest: String,
}

/// How a call names its script. The source also loads it, on the very server that holds the key.
#[derive(Clone, Copy)]
pub(super) enum Naming {
    Digest,
    Source,
}

impl Script {
    fn new(source: String) -> Self {
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }

    fn reading(body: &str) -> Self {
        Self::new(format!("{READ_AS_WRITE}{body}"))
    }

    /// The start of a call, with room for this many keys and `size` bytes of values.
    pub(super) fn call(&self, by: Naming, keys: usize, size: usize) -> Cmd {
        let mut command = Cmd::with_capacity(4 + 4 * keys, OVERHEAD * keys + size);
        match by {
            Naming::Digest => command.arg("EVALSHA").arg(self.digest.as_str()),
            Naming::Source => command.arg("EVAL").arg(self.source.as_str()),
        };
        command.arg(keys);
        command
    }
}
