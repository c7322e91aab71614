//! Helpers for a user's own tests. Needs the feature `testing`.
//!
//! | To | Use |
//! |---|---|
//! | Prove that a resumable handler has each effect once | [`crashes`], [`crashes_on`] |
//! | Call a handler that takes [`Attempt`](crate::Attempt) or [`Steps`](crate::Steps) | [`TestAttempt`] |
//! | Call a reconciler | [`TestDoubt`] |
//! | Call a handler that takes `Tx` | `tx_over`, with a SQL feature |
//! | Test a store of your own | [`conformance`](crate::store::conformance) |

mod attempt;
mod crashes;
mod error;

#[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
pub use crate::tx::tx_over;
pub use attempt::{TestAttempt, TestDoubt};
pub use crashes::{Crash, Crashes, crashes, crashes_on};
pub use error::TestError;

/// Lets a store that wraps a SQL store in a test pass its transactions on.
#[doc(hidden)]
pub use crate::store::transaction::Transactions;
