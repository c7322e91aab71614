//! What the search cannot reach: a route that takes no steps, and a store with a finer clock.

use std::time::Duration;

use super::super::resolve::grace_left;
use super::super::{Ending, Found, Hold, Next, meet};
use super::claims::{WISH, description};
use super::scenarios::{TICK, reconciled, resumable, terms};
use super::world::SUBMIT;
use crate::engine::terms::{Kind, Terms};
use crate::store::Write;

fn read(write: &Write, age: Duration) -> Found {
    let value = write.value.clone();
    Found { value, time_left: Some(write.ttl - age), in_transaction: Some(false) }
}

fn claim(terms: &Terms, owner: u8, found: Option<&Found>) -> (Hold, Write) {
    let Next::Claim(prior) = meet(terms, WISH, found) else { panic!("it cannot be claimed") };
    let (hold, swap) =
        Hold::claim(terms, SUBMIT, WISH, &description(), [owner; 16], prior.as_deref());
    (hold, swap.write)
}

/// Ends the run as the engine does, `age` after its claim.
fn end_unknown(terms: &Terms, (mut hold, claim): (Hold, Write), age: Duration) -> Write {
    if hold.is_serving_grace() {
        hold.serve_grace(&read(&claim, age));
    }
    hold.settle(terms, &Ending::Unknown, age).swap.write
}

#[test]
fn a_resumed_run_that_takes_no_steps_gets_a_grace_of_its_own() {
    let terms = reconciled("charges", resumable(terms(Kind::Key)));
    let (_, crashed) = claim(&terms, 1, None);
    let resumed = claim(&terms, 2, Some(&read(&crashed, 10 * TICK)));
    let doubt = end_unknown(&terms, resumed, TICK / 2);
    assert_eq!(grace_left(&terms, &read(&doubt, Duration::ZERO)), terms.grace);
}

#[test]
fn quick_retries_serve_no_more_of_the_grace_than_has_passed() {
    let (terms, instant) = (resumable(terms(Kind::Key)), Duration::from_micros(10));
    let (mut first, write) = claim(&terms, 0, None);
    first.begin_step(&terms).unwrap();
    first.open_step(&terms, "charge");
    let mut doubt = end_unknown(&terms, (first, write), instant);
    for owner in 1..=100 {
        doubt = end_unknown(&terms, claim(&terms, owner, Some(&read(&doubt, instant))), instant);
    }
    assert!(grace_left(&terms, &read(&doubt, Duration::ZERO)) >= terms.grace - 200 * instant);
}
