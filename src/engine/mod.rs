//! The life of a record, written once for keys, content, tokens, locks and jobs. It knows no HTTP.
//!
//! [`machine`] decides, and the rest calls the store. Each file uses only those above it here.

mod terms;

mod record;

mod notes;

mod machine;

mod gate;

mod admission;
mod tasks;
mod waiting;
mod watchdog;

mod shared;

mod lease;

mod settle;
mod transaction;

mod run;

mod attempt;
mod commit;
mod erase;
mod health;
mod operator;
mod reconcile;
mod steps;

mod claim;
mod doubts;
#[cfg(feature = "testing")]
pub(crate) mod testing;

pub use self::attempt::Attempt;
pub(crate) use self::attempt::Downstream;
pub(crate) use self::claim::{Recoverable, Subject};
pub(crate) use self::commit::Uncommitted;
pub(crate) use self::lease::{KeptLock, Lease};
pub use self::machine::RecordState;
pub(crate) use self::machine::{
    Answer, Ending, Found, Obstacle, Plan, Reconciled, Recovery, StepRefusal, Verdict,
};
pub(crate) use self::notes::{Description, Notes, StepRecord, StepState};
pub use self::operator::ResolveError;
pub(crate) use self::reconcile::Reconciler;
pub(crate) use self::record::{Record, State};
pub(crate) use self::run::{Interrupted, Run};
pub(crate) use self::shared::{Engine, Shared};
pub(crate) use self::steps::Unwritten;
pub(crate) use self::tasks::{Caller, Detachable};
pub use self::terms::{ConfigError, OnDoubt};
pub(crate) use self::terms::{FOREVER, Kind, Limits, Terms, check_lifetime, check_wait};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) use self::{
    steps::StepTransaction,
    transaction::{NoConnection, RunTransaction},
};
