//! [`Jobs`]: the same engine for queue consumers and other work that is not HTTP.

mod builder;
mod payload;
mod result;
mod run;
mod runner;

pub use self::builder::JobsBuilder;
pub use self::result::{AnyFailure, Completed, JobError, JobFailure};
pub use self::runner::Jobs;
