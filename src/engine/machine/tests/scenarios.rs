//! Who takes part in each search, and how much may go wrong.

use std::time::Duration;

use super::super::Recovery;
use super::progress::Rescue;
use super::search::explore;
use crate::engine::terms::{Kind, Limits, Mode, OnDoubt, Terms};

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
    /// A transaction of the handler's own, which completes the record.
    Completion(Effects),
    Step(&'static str, Effects, Recovery),
    Retire(&'static str),
}

#[derive(Clone)]
pub(super) struct Instance {
    pub(super) terms: Terms,
    /// With none it only sweeps, and its reconciler looks in other books.
    pub(super) handler: &'static [Op],
    /// The steps that its reconciler runs. With none, it only looks.
    pub(super) reconciler: &'static [Op],
    /// The step that its handler marks as added.
    pub(super) added: &'static str,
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
    /// The operator says "no effect", whatever the books say.
    pub(super) is_operator_wrong: bool,
    /// The store can go back to a snapshot, once.
    pub(super) forgets_steps: bool,
    /// The effects of which it does not matter whether they have landed.
    pub(super) retired: Effects,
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
    Terms { mode: Mode::Steps, max_steps: 4, max_step_values: 16, ..terms }
}

fn instance(terms: Terms, handler: &'static [Op]) -> Instance {
    Instance { terms, handler, reconciler: &[], added: "" }
}

fn scenario(instances: &[Instance], effects: Effects, faults: u8) -> Scenario {
    Scenario {
        instances: instances.to_vec(),
        effects,
        runs: 3,
        faults,
        has_operator: false,
        is_operator_wrong: false,
        forgets_steps: false,
        retired: 0,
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
    let terms = Terms { mode: Mode::Transactional, ..terms(Kind::Key) };
    explore(&Scenario {
        must_occur: &["commit found by its undo", "marker found"],
        ..with_operator(scenario(&[instance(terms, &[Op::Transaction(1)])], 1, 3))
    });
}

#[test]
fn completions() {
    let terms = Terms { mode: Mode::Transactional, ..terms(Kind::Key) };
    explore(&Scenario {
        must_occur: &[
            "statement fails",
            "late statement shut out",
            "late commit",
            "commit found by its undo",
            "success without a commit",
        ],
        ..with_operator(scenario(&[instance(terms, &[Op::Completion(1)])], 1, 3))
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
        ..scenario(&[Instance { reconciler, ..instance(terms, handler) }], 3, 2)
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

const TWO_CHECKED: &[Op] =
    &[Op::Step("charge", 1, Recovery::Check), Op::Step("mail", 2, Recovery::Check)];

#[test]
fn an_open_step_that_an_operator_finishes() {
    const PAY: &[Op] = &[Op::Step("pay", 1, Recovery::Stop), Op::Step("book", 2, Recovery::Check)];
    explore(&Scenario {
        must_occur: &["step resolved as done"],
        ..with_operator(scenario(&[instance(resumable(terms(Kind::Key)), PAY)], 3, 2))
    });
}

#[test]
fn checked_steps_that_are_wrongly_resolved() {
    for kind in [Kind::Key, Kind::Token] {
        explore(&Scenario {
            has_operator: true,
            is_operator_wrong: true,
            must_occur: &["wrongly resolved", "check finds an unrecorded step"],
            ..scenario(&[instance(resumable(terms(kind)), TWO_CHECKED)], 3, 1)
        });
    }
}

#[test]
fn checked_steps_that_a_snapshot_loses() {
    let terms = reconciled("rides", resumable(terms(Kind::Key)));
    explore(&Scenario {
        forgets_steps: true,
        rescues: &[Rescue::Retries, Rescue::Sweeps],
        must_occur: &["snapshot restored", "check finds an unrecorded step"],
        ..scenario(&[Instance { reconciler: TWO_CHECKED, ..instance(terms, TWO_CHECKED) }], 3, 1)
    });
}

#[test]
fn an_added_step() {
    const AFTER: &[Op] =
        &[Op::Step("screen", 2, Recovery::Check), Op::Step("charge", 1, Recovery::Check)];
    let terms = resumable(terms(Kind::Key));
    let after = Instance { added: "screen", ..instance(terms.clone(), AFTER) };
    explore(&Scenario {
        must_occur: &["two open steps"],
        ..scenario(&[after, instance(terms, &AFTER[1..])], 3, 2)
    });
}

#[test]
fn a_retired_step() {
    const BEFORE: &[Op] =
        &[Op::Step("receipt", 2, Recovery::Stop), Op::Step("charge", 1, Recovery::Check)];
    const AFTER: &[Op] = &[Op::Retire("receipt"), Op::Step("charge", 1, Recovery::Check)];
    let terms = resumable(terms(Kind::Key));
    explore(&Scenario {
        retired: 2,
        must_occur: &["two open steps"],
        ..scenario(&[instance(terms.clone(), AFTER), instance(terms, BEFORE)], 1, 2)
    });
}
