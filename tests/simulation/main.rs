//! The real layers on a paused clock, under seeded faults. See `docs/guarantees.md`.
//!
//! `SIMULATION_COUNT` sets the number of schedules, and `SIMULATION_SECONDS` plays as many as fit
//! in that time. `SIMULATION_SEED` plays one, and prints it.

mod forgetting;
mod handler;
mod instance;
mod late_claim;
mod recovery;
mod schedule;
mod store;
mod world;

use std::collections::BTreeMap;
use std::time::Instant;

use crate::world::History;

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
    "duplicate",
    "too early to free",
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

/// Plays `count` schedules, unless a setting says otherwise.
fn simulate(play: fn(u64) -> History, count: u64, must_occur: &[&str]) {
    if let Some(seed) = setting("SIMULATION_SEED") {
        let history = play(seed);
        for (millisecond, what, who) in history.events {
            println!("{millisecond:>6} ms  {what} ({who})");
        }
        assert!(history.violations.is_empty(), "{:#?}", history.violations);
        return;
    }
    let count = setting("SIMULATION_COUNT").unwrap_or(count);
    let (time, started) = (setting("SIMULATION_SECONDS"), Instant::now());
    let goes_on =
        |seed: &u64| time.map_or(*seed < count, |time| started.elapsed().as_secs() < time);
    let (mut played, mut tally) = (0, BTreeMap::<&str, u64>::new());
    for seed in (0..).take_while(goes_on) {
        let history = play(seed);
        assert!(history.violations.is_empty(), "SIMULATION_SEED={seed}: {:#?}", history.violations);
        for (_, what, _) in history.events {
            *tally.entry(what).or_default() += 1;
        }
        played += 1;
    }
    println!("{played} schedules in {:.1?}: {tally:#?}", started.elapsed());
    for what in must_occur {
        assert!(tally.contains_key(what), "no schedule had this: {what}");
    }
}

#[test]
fn the_promise_holds_in_every_schedule() {
    simulate(schedule::play, 1800, MUST_OCCUR);
}

#[test]
fn doubt_settles_itself_in_every_schedule() {
    simulate(recovery::play, 600, recovery::MUST_OCCUR);
}

#[test]
fn no_effect_happens_twice_when_the_store_forgets() {
    simulate(forgetting::play, 200, forgetting::MUST_OCCUR);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..100 {
        assert_eq!(schedule::play(seed), schedule::play(seed), "seed {seed}");
    }
    for seed in 0..30 {
        assert_eq!(recovery::play(seed), recovery::play(seed), "recovery's seed {seed}");
    }
}
