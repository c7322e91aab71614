//! The real layers on a paused clock, under seeded faults. See `docs/guarantees.md`.
//!
//! `SIMULATION_COUNT` sets the number of schedules. `SIMULATION_SEED` plays one, and prints it.

mod handler;
mod instance;
mod late_claim;
mod schedule;
mod store;
mod world;

use std::collections::BTreeMap;

/// A simulation in which one of these never happens proves less than it says.
const MUST_OCCUR: &[&str] = &[
    "call refused",
    "call dropped",
    "call delayed",
    "call lands after its error",
    "call repeated later",
    "call resent, and the copy answered",
    "reply dropped",
    "reply delayed",
    "crash",
    "pause",
    "disconnect",
    "handler fails",
    "handler answers 500",
    "handler panics",
    "handler errs",
    "handler hangs",
    "handler streams",
    "handler outlasts a lease",
    "run after a harmless one",
    "takeover",
    "overlap with a lost lease",
    "replay",
    "replay after waiting",
    "in-flight",
    "busy",
    "cooling-down",
    "store-unavailable",
    "in-doubt",
    "left in doubt",
    "doubt from a crash",
    "resolved as done",
    "resolved as harmless",
];

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("the setting is a whole number"))
}

#[test]
fn the_promise_holds_in_every_schedule() {
    if let Some(seed) = setting("SIMULATION_SEED") {
        let history = schedule::play(seed);
        for (millisecond, what, who) in history.events {
            println!("{millisecond:>6} ms  {what} ({who})");
        }
        assert!(history.violations.is_empty(), "{:#?}", history.violations);
        return;
    }
    let count = setting("SIMULATION_COUNT").unwrap_or(3000);
    let mut tally = BTreeMap::<&str, u64>::new();
    for seed in 0..count {
        let history = schedule::play(seed);
        assert!(history.violations.is_empty(), "SIMULATION_SEED={seed}: {:#?}", history.violations);
        for (_, what, _) in history.events {
            *tally.entry(what).or_default() += 1;
        }
    }
    println!("{count} schedules: {tally:#?}");
    for what in MUST_OCCUR {
        assert!(tally.contains_key(what), "no schedule had this: {what}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..200 {
        assert_eq!(schedule::play(seed), schedule::play(seed), "seed {seed}");
    }
}
