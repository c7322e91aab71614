//! Which node holds which keys, as the cluster's replies tell it.

use std::hash::{DefaultHasher, Hash, Hasher};

use redis::{Cmd, Value};

use crate::RecordId;
use crate::store::StoreError;
use crate::store::redis::command::{PROBE, RedisKey};
use crate::store::redis::endpoint::{Address, RedisShard};
use crate::store::redis::failure::{self, refused};

const SLOTS: u16 = 16_384;

/// A record's key has no braces, so all of it is hashed.
pub(super) fn slot_of(key: &RedisKey) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS
}

/// Slots that one primary holds.
#[derive(Debug, PartialEq)]
pub(in crate::store::redis) struct SlotRange {
    first: u16,
    pub(super) last: u16,
    pub(in crate::store::redis) primary: Address,
    pub(super) replicas: Vec<Address>,
}

impl SlotRange {
    pub(in crate::store::redis) fn shard(&self) -> RedisShard {
        RedisShard::Of(self.first, self.primary.clone())
    }

    /// A record in these slots that no digest will ever name, for the checks of their primary.
    pub(in crate::store::redis) fn probe(&self) -> RecordId {
        let numbered = |number: u32| {
            let mut id = *PROBE.as_bytes();
            id[..4].copy_from_slice(&number.to_le_bytes());
            RecordId::from_bytes(id)
        };
        let is_inside =
            |&id: &RecordId| (self.first..=self.last).contains(&slot_of(&RedisKey::new(id)));
        (0..1 << 18).map(numbered).find(is_inside).unwrap_or(PROBE)
    }
}

/// Asks a node for its map.
pub(in crate::store::redis) fn question() -> Cmd {
    redis::cmd("CLUSTER").arg("SLOTS").take()
}

/// The first range of each primary in a reply to `CLUSTER SLOTS`, in order. The number changes when
/// a slot moves, and not in a failover.
pub(in crate::store::redis) fn shards(
    reply: Value,
    asked: &Address,
) -> Result<(u64, Vec<SlotRange>), StoreError> {
    if matches!(reply, Value::ServerError(_)) {
        return Err(failure::of_reply(reply));
    }
    let ranges = ranges(&reply, asked)
        .ok_or_else(|| refused("the Redis cluster does not name a primary for every slot"))?;
    let (mut layout, mut firsts) = (DefaultHasher::new(), Vec::<SlotRange>::new());
    for range in ranges {
        let place = firsts.iter().position(|known| known.primary == range.primary);
        (range.first, place.unwrap_or(firsts.len())).hash(&mut layout);
        firsts.extend(place.is_none().then_some(range));
    }
    Ok((layout.finish(), firsts))
}

/// The ranges in a reply to `CLUSTER SLOTS`, in order, if they hold every slot once.
pub(super) fn ranges(reply: &Value, asked: &Address) -> Option<Vec<SlotRange>> {
    let ranges = reply.as_sequence()?.iter().map(|entry| range(entry, asked));
    let mut ranges = ranges.collect::<Option<Vec<_>>>()?;
    ranges.sort_unstable_by_key(|range| range.first);
    let end = ranges.iter().try_fold(0, |next, range| {
        range.last.checked_add(1).filter(|&end| range.first == next && end > next)
    })?;
    (end == SLOTS).then_some(ranges)
}

fn range(entry: &Value, asked: &Address) -> Option<SlotRange> {
    let [first, last, primary, replicas @ ..] = entry.as_sequence()? else {
        return None;
    };
    Some(SlotRange {
        first: number(first)?,
        last: number(last)?,
        primary: node(primary, asked)?,
        replicas: replicas.iter().filter_map(|replica| node(replica, asked)).collect(),
    })
}

fn node(entry: &Value, asked: &Address) -> Option<Address> {
    let [host, port, ..] = entry.as_sequence()? else {
        return None;
    };
    let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
    address(&host.unwrap_or_default(), number(port)?, asked)
}

fn number(value: &Value) -> Option<u16> {
    let Value::Int(number) = *value else {
        return None;
    };
    number.try_into().ok()
}

/// A node that leaves the host out means the one by which it was reached.
fn address(host: &str, port: u16, asked: &Address) -> Option<Address> {
    let host = if host.is_empty() { asked.host()? } else { host };
    Some(Address::Tcp(host.to_owned(), port))
}

/// A reply by which a node turns a command down, and names the node for it.
#[derive(Debug, PartialEq)]
pub(super) struct Redirect {
    pub(super) to: Address,
    /// The slot is on its way there, so this holds for the one command alone.
    pub(super) is_ask: bool,
}

impl Redirect {
    pub(super) fn of(reply: &Value, asked: &Address) -> Option<Self> {
        let Value::ServerError(error) = reply else {
            return None;
        };
        let is_ask = match error.code() {
            "ASK" => true,
            "MOVED" => false,
            _ => return None,
        };
        let (_slot, target) = error.details()?.split_once(' ')?;
        let (host, port) = target.rsplit_once(':')?;
        Some(Self { to: address(host, port.parse().ok()?, asked)?, is_ask })
    }
}

#[cfg(test)]
mod tests;
