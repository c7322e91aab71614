use proptest::prelude::*;

use super::*;
use crate::store::redis::replies::{any_reply, damaged, error, fuzz, text};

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

fn entry(first: u16, last: u16, port: u16) -> Value {
    let node = |port: u16| Value::Array(vec![text("a"), Value::Int(port.into()), text("id")]);
    Value::Array(vec![
        Value::Int(first.into()),
        Value::Int(last.into()),
        node(port),
        node(port + 9),
    ])
}

#[test]
fn fuzz_a_map_reads_as_it_was_sent_and_a_failover_keeps_its_layout() {
    let cuts = prop::collection::btree_map(1..SLOTS, 1..4_u16, 0..12);
    fuzz((cuts, any::<prop::sample::Index>()), |(mut owners, turn)| {
        owners.insert(0, 1);
        let ends = || owners.keys().skip(1).chain([&SLOTS]).map(|next| next - 1);
        let reply = |shift| {
            let one =
                |((&first, port), last): ((&u16, &u16), u16)| entry(first, last, port + shift);
            let mut entries: Vec<_> = owners.iter().zip(ends()).map(one).collect();
            entries.rotate_left(turn.index(owners.len()));
            Value::Array(entries)
        };
        let expected = owners.iter().zip(ends()).map(|((&first, &port), last)| SlotRange {
            first,
            last,
            primary: at("a", port),
            replicas: vec![at("a", port + 9)],
        });
        assert_eq!(ranges(&reply(0), &at("seed", 1)), Some(expected.collect()));
        let [before, after] = [0, 100].map(|shift| shards(reply(shift), &at("seed", 1)).unwrap());
        let primaries: std::collections::HashSet<_> = owners.values().collect();
        assert_eq!((before.0, before.1.len()), (after.0, primaries.len()));
    });
}

#[test]
fn fuzz_a_map_that_is_accepted_holds_every_slot_once() {
    let sound = Value::Array(vec![entry(0, 1, 1), entry(2, 16_382, 2), entry(16_383, 16_383, 3)]);
    fuzz(prop_oneof![damaged(sound), any_reply()], |reply| {
        if let Some(ranges) = ranges(&reply, &at("seed", 1)) {
            assert!(ranges.iter().flat_map(|range| range.first..=range.last).eq(0..SLOTS));
        }
    });
}

#[test]
fn fuzz_only_a_whole_redirect_is_followed() {
    fuzz((any::<bool>(), "[0-9a-f:.]{1,20}", 0..80_000_u32), |(is_ask, host, port)| {
        let code = if is_ask { "ASK" } else { "MOVED" };
        let expected =
            u16::try_from(port).ok().map(|port| Redirect { to: at(&host, port), is_ask });
        let reply = error(&format!("{code} 12 {host}:{port}"));
        assert_eq!(Redirect::of(&reply, &at("seed", 1)), expected);
    });
    fuzz(any_reply(), |reply| {
        assert!(Redirect::of(&reply, &at("seed", 1)).is_none() || failure::is_redirect(&reply));
    });
}
