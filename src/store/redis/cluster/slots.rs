//! Which node holds which keys, as the cluster's replies tell it.

use std::hash::{DefaultHasher, Hash, Hasher};

use redis::{Cmd, Value};

use crate::store::StoreError;
use crate::store::redis::command::Key;
use crate::store::redis::endpoint::Address;
use crate::store::redis::failure::{self, refused};
use crate::store::redis::route::Shard;

const SLOTS: u16 = 16_384;

/// A record's key has no braces, so all of it is hashed.
pub(super) fn slot_of(key: &Key) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(key.as_bytes()) % SLOTS
}

/// Slots that one primary holds.
#[derive(Debug, PartialEq)]
pub(super) struct Range {
    first: u16,
    pub(super) last: u16,
    pub(super) primary: Address,
    pub(super) replicas: Vec<Address>,
}

/// Asks a node for its map.
pub(in crate::store::redis) fn question() -> Cmd {
    redis::cmd("CLUSTER").arg("SLOTS").take()
}

/// The primaries in a reply to `CLUSTER SLOTS`, in the order of their slots. The number changes
/// when a slot moves, and not in a failover.
pub(in crate::store::redis) fn shards(
    reply: Value,
    asked: &Address,
) -> Result<(u64, Vec<Shard>), StoreError> {
    if matches!(reply, Value::ServerError(_)) {
        return Err(failure::of_reply(reply));
    }
    let ranges = ranges(&reply, asked)
        .ok_or_else(|| refused("the Redis cluster does not name a primary for every slot"))?;
    let (mut layout, mut shards) = (DefaultHasher::new(), Vec::new());
    for Range { first, primary, .. } in ranges {
        let is_same = |shard: &Shard| matches!(shard, Shard::Of(_, known) if *known == primary);
        let place = shards.iter().position(is_same).unwrap_or_else(|| {
            shards.push(Shard::Of(first, primary));
            shards.len() - 1
        });
        (first, place).hash(&mut layout);
    }
    Ok((layout.finish(), shards))
}

/// The ranges in a reply to `CLUSTER SLOTS`, in order, if they hold every slot once.
pub(super) fn ranges(reply: &Value, asked: &Address) -> Option<Vec<Range>> {
    let ranges = reply.as_sequence()?.iter().map(|entry| range(entry, asked));
    let mut ranges = ranges.collect::<Option<Vec<_>>>()?;
    ranges.sort_unstable_by_key(|range| range.first);
    let end = ranges.iter().try_fold(0, |next, range| {
        range.last.checked_add(1).filter(|&end| range.first == next && end > next)
    })?;
    (end == SLOTS).then_some(ranges)
}

fn range(entry: &Value, asked: &Address) -> Option<Range> {
    let [first, last, primary, replicas @ ..] = entry.as_sequence()? else {
        return None;
    };
    Some(Range {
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
mod tests {
    use super::*;

    fn at(host: &str, port: u16) -> Address {
        Address::Tcp(host.to_owned(), port)
    }

    fn primaries(entries: &[(i64, i64, Value)]) -> Option<Vec<Address>> {
        let entry = |(first, last, host): &(i64, i64, Value)| {
            let node = Value::Array(vec![host.clone(), Value::Int(7000)]);
            Value::Array(vec![Value::Int(*first), Value::Int(*last), node])
        };
        let reply = Value::Array(entries.iter().map(entry).collect());
        let ranges = ranges(&reply, &at("seed", 1))?;
        Some(ranges.into_iter().map(|range| range.primary).collect())
    }

    #[test]
    fn a_node_with_no_host_is_on_the_host_that_was_asked() {
        let [named, empty] = ["other", ""].map(|host| Value::BulkString(host.into()));
        let found = primaries(&[(9, 16_383, named), (0, 4, Value::Nil), (5, 8, empty)]);
        assert_eq!(found.unwrap(), [at("seed", 7000), at("seed", 7000), at("other", 7000)]);
    }

    #[test]
    fn a_map_must_hold_every_slot_once() {
        for bounds in [
            &[][..],
            &[(0, 16_382)],
            &[(1, 16_383)],
            &[(0, 65_535)],
            &[(-1, 16_383)],
            &[(0, 5), (7, 16_383)],
            &[(0, 5), (5, 16_383)],
            &[(0, 20_000), (20_001, 16_383)],
        ] {
            let entries: Vec<_> = bounds.iter().map(|&(a, b)| (a, b, Value::Nil)).collect();
            assert_eq!(primaries(&entries), None, "{bounds:?}");
        }
    }

    #[test]
    fn a_redirect_names_its_node_in_any_form() {
        for (line, expected) in [
            ("MOVED 1 10.0.0.1:7000", Some((at("10.0.0.1", 7000), false))),
            ("ASK 1 ::1:7000", Some((at("::1", 7000), true))),
            ("MOVED 1 :7000", Some((at("seed", 7000), false))),
            ("MOVED 1 host:70000", None),
            ("MOVED", None),
            ("ERR 1 host:7000", None),
        ] {
            let reply = redis::parse_redis_value(format!("-{line}\r\n").as_bytes()).unwrap();
            let expected = expected.map(|(to, is_ask)| Redirect { to, is_ask });
            assert_eq!(Redirect::of(&reply, &at("seed", 1)), expected, "{line}");
        }
    }
}
