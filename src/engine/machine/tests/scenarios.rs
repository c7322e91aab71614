//! Who takes part in each search, and how much may go wrong.

use std::time::Duration;

use super::super::Recovery;
use super::progress::Rescue;
use super::search::explore;
use crate::engine::terms::{Kind, Limits, OnDoubt, Terms};

pub(super) const TICK: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_millis(999);

/// A set of effects, a bit for each.
pub(super) type Effects = u8;

/// One thing that a handler does.
#[derive(Clone, Copy)]
pub(super) enum Op {
    /// Takes the lock inside, and holds it to the end.
    Lock,
    Effect(Effects),
    /// The whole run's transaction.
    Transaction(Effects),
    Step(&'static str, Effects, Recovery),
}

#[derive(Clone)]
pub(super) struct Instance {
    pub(super) terms: Terms,
    /// With none it only sweeps, and its reconciler looks in other books.
    pub(super) handler: &'static [Op],
    /// The steps that its reconciler runs. With none, it only looks.
    pub(super) reconciler: &'static [Op],
}

pub(super) struct Scenario {
    pub(super) instances: Vec<Instance>,
    /// Those of a whole submit.
    pub(super) effects: Effects,
    /// How many claims may be made, by requests and sweeps together.
    pub(super) runs: u8,
    /// How many faults there may be, of all kinds together.
    pub(super) faults: u8,
    pub(super) has_operator: bool,
    pub(super) has_old_instance: bool,
    /// Each of these must end the submit by itself, once the faults stop.
    pub(super) rescues: &'static [Rescue],
    /// A search in which one of these never happens proves less than it says.
    pub(super) must_occur: &'static [&'static str],
}

pub(super) fn terms(kind: Kind) -> Terms {
    let retention = if kind == Kind::Lock { LEASE } else { Duration::from_hours(1) };
    let limits = Limits { lease: LEASE, ..Limits::default() };
    Terms { grace: TICK, ..Terms::new(kind, retention, Duration::ZERO, limits) }
}

pub(super) fn reconciled(name: &str, terms: Terms) -> Terms {
    Terms { reconciler: Some(name.to_owned()), ..terms }
}

pub(super) fn resumable(terms: Terms) -> Terms {
    Terms { resumable: true, max_steps: 4, max_step_values: 16, ..terms }
}

fn instance(terms: Terms, handler: &'static [Op]) -> Instance {
    Instance { terms, handler, reconciler: &[] }
}

fn scenario(instances: &[Instance], effects: Effects, faults: u8) -> Scenario {
    Scenario {
        instances: instances.to_vec(),
        effects,
        runs: 3,
        faults,
        has_operator: false,
        has_old_instance: false,
        rescues: &[Rescue::Retries],
        must_occur: &[],
    }
}

fn with_operator(scenario: Scenario) -> Scenario {
    Scenario { has_operator: true, rescues: &[Rescue::RetriesAndOperator], ..scenario }
}

const CHARGE: &[Op] = &[Op::Effect(1)];
const HOLD_LOCK: &[Op] = &[Op::Effect(0)];

#[test]
fn keys_with_an_operator() {
    explore(&Scenario {
        must_occur: &["withdrawal", "resolved as done", "resolved as no effect"],
        ..with_operator(scenario(&[instance(terms(Kind::Key), CHARGE)], 1, 3))
    });
}

#[test]
fn reruns() {
    let terms = Terms { on_doubt: OnDoubt::Rerun, ..terms(Kind::Key) };
    explore(&Scenario {
        has_operator: true,
        must_occur: &["rerun"],
        ..scenario(&[instance(terms, CHARGE)], 1, 2)
    });
}

#[test]
fn tokens() {
    explore(&with_operator(scenario(&[instance(terms(Kind::Token), CHARGE)], 1, 3)));
}

#[test]
fn a_lock() {
    explore(&Scenario {
        must_occur: &["overlap with a lapsed lock"],
        ..scenario(&[instance(terms(Kind::Lock), HOLD_LOCK)], 0, 2)
    });
}

#[test]
fn a_lock_inside() {
    let submit = instance(reconciled("charges", terms(Kind::Key)), &[Op::Lock, Op::Effect(1)]);
    explore(&Scenario {
        must_occur: &["busy"],
        ..scenario(&[submit, instance(terms(Kind::Lock), HOLD_LOCK)], 1, 1)
    });
}

#[test]
fn transactions() {
    let terms = Terms { transactional: true, ..terms(Kind::Key) };
    explore(&Scenario {
        must_occur: &["commit found by its undo", "marker found"],
        ..with_operator(scenario(&[instance(terms, &[Op::Transaction(1)])], 1, 3))
    });
}

#[test]
fn a_reconciler() {
    let charges = instance(reconciled("charges", terms(Kind::Key)), CHARGE);
    let refunds = instance(reconciled("refunds", terms(Kind::Key)), &[]);
    explore(&Scenario {
        rescues: &[Rescue::Retries, Rescue::Sweeps],
        must_occur: &["found done", "found no effect", "no effect within the grace", "late effect"],
        ..scenario(&[charges, refunds], 1, 2)
    });
}

#[test]
fn a_reconciler_with_tokens_and_an_operator() {
    explore(&Scenario {
        has_operator: true,
        rescues: &[Rescue::Retries, Rescue::Sweeps],
        must_occur: &["finding out of date"],
        ..scenario(&[instance(reconciled("charges", terms(Kind::Token)), CHARGE)], 1, 2)
    });
}

#[test]
fn transaction_and_checked_steps() {
    const RIDE: &[Op] =
        &[Op::Step("reserve", 1, Recovery::Transaction), Op::Step("charge", 2, Recovery::Check)];
    explore(&Scenario {
        must_occur: &["step replayed", "check within the grace", "check finds it"],
        ..scenario(&[instance(resumable(terms(Kind::Key)), RIDE)], 3, 2)
    });
}

#[test]
fn a_transaction_step_with_an_operator() {
    let book = instance(resumable(terms(Kind::Key)), &[Op::Step("book", 1, Recovery::Transaction)]);
    explore(&Scenario {
        must_occur: &["the step commits by itself", "resolved as done"],
        ..with_operator(scenario(&[book], 1, 2))
    });
}

#[test]
fn repeatable_and_plain_steps_with_an_operator() {
    const PAY: &[Op] =
        &[Op::Step("quote", 1, Recovery::Repeat), Op::Step("pay", 2, Recovery::Stop)];
    explore(&Scenario {
        must_occur: &["step refused", "resolved as no effect"],
        ..with_operator(scenario(&[instance(resumable(terms(Kind::Token)), PAY)], 3, 2))
    });
}

#[test]
fn steps_that_a_reconciler_finishes() {
    let terms = reconciled("rides", resumable(terms(Kind::Key)));
    let handler = &[Op::Step("pay", 1, Recovery::Stop), Op::Step("book", 2, Recovery::Transaction)];
    let reconciler =
        &[Op::Step("pay", 1, Recovery::Check), Op::Step("book", 2, Recovery::Transaction)];
    explore(&Scenario {
        rescues: &[Rescue::Sweeps, Rescue::RetriesAndSweeps],
        must_occur: &["found done"],
        ..scenario(&[Instance { terms, handler, reconciler }], 3, 2)
    });
}

#[test]
fn steps_that_a_reconciler_looks_up() {
    const PAY: &[Op] = &[Op::Step("quote", 1, Recovery::Check), Op::Step("pay", 2, Recovery::Stop)];
    let terms = reconciled("rides", resumable(terms(Kind::Key)));
    explore(&Scenario {
        rescues: &[Rescue::RetriesAndSweeps],
        must_occur: &["found no effect"],
        ..scenario(&[instance(terms, PAY)], 3, 2)
    });
}

#[test]
fn a_renamed_step() {
    let terms = resumable(terms(Kind::Key));
    let before = instance(terms.clone(), &[Op::Step("charge", 1, Recovery::Check)]);
    let after = instance(terms, &[Op::Step("pay", 1, Recovery::Check)]);
    explore(&Scenario { must_occur: &["step refused"], ..scenario(&[before, after], 1, 2) });
}

#[test]
fn an_old_instance() {
    let charges = instance(reconciled("charges", terms(Kind::Key)), CHARGE);
    let steps = instance(resumable(terms(Kind::Key)), &[Op::Step("pay", 1, Recovery::Transaction)]);
    for new in [charges, steps] {
        explore(&Scenario {
            has_old_instance: true,
            rescues: &[Rescue::RetriesAndOperator],
            must_occur: &["old instance runs"],
            ..scenario(&[new], 1, 2)
        });
    }
}
