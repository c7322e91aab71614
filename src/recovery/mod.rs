//! Finishing what a crash or a failure left: doubts, the sweep that finds them, and steps.

mod doubt;
mod error;
mod step;
mod steps;
mod sweep;

pub use doubt::{Doubt, DoubtCause, Doubts};
pub use error::StepError;
pub use step::Step;
pub use steps::Steps;
pub use sweep::Sweep;
pub(crate) use sweep::Sweeper;
