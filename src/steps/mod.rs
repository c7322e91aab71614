//! [`Steps`]: a handler with several effects, each of which happens once.

mod error;
mod handle;
mod step;
#[cfg(feature = "testing")]
pub(crate) mod tripwire;

pub use self::error::StepError;
pub use self::handle::Steps;
pub use self::step::Step;
