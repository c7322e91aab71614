//! The life of a record, written once for keys, content, tokens, locks and jobs. It knows no HTTP.
//!
//! [`machine`] decides, and the rest calls the store. Each file uses only those above it here.

mod terms;

pub(crate) mod machine;

mod admission;
mod downstream;
mod journal;
mod tasks;
mod waiting;
mod watchdog;

mod calls;

mod lease;

mod transaction;

mod context;

pub(crate) mod completion;

mod run;

mod attempt;
mod reconcile;
mod steps;

mod claim;

#[cfg(feature = "testing")]
pub(crate) mod testing;

pub use self::attempt::Attempt;
pub(crate) use self::calls::{Engine, Shared};
pub(crate) use self::claim::{Claimant, Subject};
pub(crate) use self::context::{Context, Outer};
pub(crate) use self::downstream::Downstream;
pub(crate) use self::machine::{
    Answer, Cookies, Event, Finding, Found, Keep, Plan, Recovery, Replay, Report, Ruling,
    StepRefusal, StepSpec, Verdict,
};
pub use self::machine::{RecordState, ResolveError};
pub(crate) use self::reconcile::Reconciler;
pub(crate) use self::run::{Finish, Interrupted, Run};
pub(crate) use self::steps::{StepProblem, StepWriter};
pub(crate) use self::tasks::{Caller, Detachable};
pub use self::terms::{ConfigError, OnDoubt};
pub(crate) use self::terms::{
    FOREVER, Kind, Limits, Mode, Terms, check, check_lifetime, limit_settings,
};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) use self::transaction::{NoConnection, NotTaken, RunTransaction};
