//! What a layer and [`Jobs`](crate::Jobs) share: their settings for records, and one handle to
//! inspect, resolve, erase and sweep those records.

mod doubt;
mod handle;
mod listing;
mod resolution;
mod setup;
mod sweep;

pub use self::doubt::{Doubt, DoubtCause};
pub(crate) use self::handle::Records;
pub use self::handle::{EraseError, Inspection};
pub use self::listing::Doubts;
pub use self::resolution::Resolution;
pub(crate) use self::setup::{Setup, record_settings};
pub use self::sweep::Sweep;
