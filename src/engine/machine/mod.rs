//! Every transition of a record, as pure functions: no await, clock, randomness or store.
//!
//! Any write can land late or twice. So every value names its owner, a record changes only by a
//! [`Swap`] from a value that was seen, and an owner that meets its own name carries on from there.
//!
//! Read it in this order: [`meet`] is what a submit does about the record that it finds, [`hold`]
//! what an owner writes while it runs, [`settle`] its last write, and [`resolve`] an operator's.

mod meet;

mod hold;

mod resolve;
mod settle;

pub(super) use self::hold::{Claimed, Hold, Renewed, Swap};
pub(crate) use self::meet::Verdict;
pub(super) use self::meet::{Found, Next, Prior, meet};
pub use self::resolve::RecordState;
pub(super) use self::resolve::{issue, resolve, state_of};
pub(crate) use self::settle::{Answer, Ending};
pub(super) use self::settle::{Purpose, Settled, Settlement};
