//! The life of a record, written once for keys, content, tokens, locks and jobs. It knows no HTTP.
//!
//! [`machine`] decides, and the rest calls the store. Each file uses only those above it here.

mod terms;

mod record;

mod machine;

mod tasks;
mod waiting;
mod watchdog;

mod shared;

mod lease;

mod settle;
mod transaction;

mod run;

mod attempt;
mod claim;
mod commit;
mod operator;

pub use self::attempt::Attempt;
pub(crate) use self::claim::Subject;
pub use self::machine::RecordState;
pub(crate) use self::machine::{Answer, Ending, Verdict};
pub use self::operator::ResolveError;
pub(crate) use self::run::{Interrupted, Run};
pub(crate) use self::shared::{Engine, Shared};
pub(crate) use self::tasks::{Caller, Detachable};
pub use self::terms::{ConfigError, OnDoubt};
pub(crate) use self::terms::{FOREVER, Kind, Limits, Terms, check_lifetime, check_wait};
#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub(crate) use self::transaction::{NoConnection, RunTransaction};
