//! Generated replies, for fuzzing what reads them.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use redis::Value;

/// Checks the same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for others.
pub(super) fn fuzz<S: Strategy>(cases: S, check: impl Fn(S::Value)) {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(6379);
    }
    let run = TestRunner::new(config).run(&cases, |case| {
        check(case);
        Ok(())
    });
    run.unwrap();
}

pub(super) fn text(text: &str) -> Value {
    Value::BulkString(text.into())
}

pub(super) fn error(line: &str) -> Value {
    redis::parse_redis_value(format!("-{line}\r\n").as_bytes()).unwrap()
}

pub(super) fn any_reply() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Nil),
        Just(Value::Okay),
        any::<bool>().prop_map(Value::Boolean),
        prop_oneof![-1..3_i64, 16_382..16_386_i64, 65_534..65_538_i64, any::<i64>()]
            .prop_map(Value::Int),
        any::<f64>().prop_map(Value::Double),
        prop::collection::vec(any::<u8>(), 0..8).prop_map(Value::BulkString),
        "-?[0-9]{0,22}".prop_map(|digits| text(&digits)),
        "(MOVED|ASK|ERR)[ :0-9a-cé]{0,16}".prop_map(|line| error(&line)),
    ];
    leaf.prop_recursive(3, 32, 5, |inner| {
        prop_oneof![
            3 => prop::collection::vec(inner.clone(), 0..5).prop_map(Value::Array),
            1 => prop::collection::vec((inner.clone(), inner), 0..3).prop_map(Value::Map),
        ]
    })
}

/// `sound`, with one part at any depth replaced or left out.
pub(super) fn damaged(sound: Value) -> impl Strategy<Value = Value> {
    let path = prop::collection::vec(any::<prop::sample::Index>(), 1..4);
    (path, prop::option::of(any_reply())).prop_map(move |(path, part)| {
        let mut reply = sound.clone();
        damage(&mut reply, &path, part);
        reply
    })
}

fn damage(reply: &mut Value, path: &[prop::sample::Index], part: Option<Value>) {
    match (reply, path) {
        (Value::Array(items), [step, rest @ ..]) => {
            let place = step.index(items.len());
            if part.is_none() && rest.is_empty() {
                items.remove(place);
            } else {
                damage(&mut items[place], rest, part);
            }
        }
        (reply, _) => *reply = part.unwrap_or(Value::Nil),
    }
}
