//! Every transition of a record, as pure functions: no await, clock, randomness or store.
//!
//! Any write can land late or twice. So every value names its owner, a record changes only by a
//! [`Swap`] from a value that was seen, and an owner that meets its own name carries on from there.
//!
//! Read it in this order: [`meet`] is what a submit does about the record that it finds, [`hold`]
//! what an owner writes while it runs, [`steps`] what it writes for a step, [`settle`] its last
//! write, and [`resolve`] an operator's.

mod meet;

mod hold;

pub(super) mod erase;
mod resolve;
mod settle;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use self::hold::Obstacle;
pub(super) use self::hold::{Claimed, Hold, Renewed, Swap};
pub(crate) use self::meet::{Found, Verdict};
pub(super) use self::meet::{Next, Prior, Wish, meet};
pub use self::resolve::RecordState;
pub(super) use self::resolve::{
    grace_left, is_readable_doubt, is_same_run, issue, resolve, state_of, take_turn,
};
pub(crate) use self::settle::{Answer, Ending, Finding, Reconciled};
pub(super) use self::settle::{Purpose, Settled, Settlement};
pub(crate) use self::steps::{Plan, Recovery, StepRefusal};
