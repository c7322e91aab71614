//! Every transition of a record, as pure functions: no await, clock, randomness or store.
//!
//! Any write can land late or twice. So every value names its owner, a record changes only by a
//! [`Swap`] from a value that was seen, and an owner that meets its own name carries on from there.
//!
//! Read it in this order: [`meet`] is what a submit does about the record that it finds, [`hold`]
//! what an owner writes while it runs, [`steps`] what it writes for a step, [`judge`] what its work's
//! report means, [`settle`] its last write, [`completion`] a last write that the work makes itself,
//! [`resolve`] an operator's, and [`mod@restore`] a journal's after the store has lost data.

mod completion;
mod hold;
mod judge;
mod meet;
#[cfg(feature = "axum")]
mod observe;
mod resolve;
mod restore;
mod settle;
mod steps;
#[cfg(test)]
mod tests;

pub(crate) use self::completion::{heartbeat, heartbeat_id};
pub(crate) use self::hold::{Claimed, Event, Hold, Recovery, Renewed, Swap};
pub(crate) use self::judge::{Report, Ruling};
pub(crate) use self::meet::{Found, Next, Prior, Replay, Verdict, Wish, meet};
#[cfg(feature = "axum")]
pub(crate) use self::observe::observe;
pub(crate) use self::resolve::{Finding, erase, issue, marker, resolve, state_of};
pub use self::resolve::{RecordState, ResolveError};
pub(crate) use self::restore::{
    Journaled, is_intact, is_restored_doubt, restore, without_response,
};
pub(crate) use self::settle::{Answer, Cookies, Ending, Keep, Purpose, Settled, Settlement};
#[cfg(feature = "testing")]
pub(crate) use self::steps::MAX_STEP_NAME;
pub(crate) use self::steps::{Plan, StepRefusal, StepSpec};
