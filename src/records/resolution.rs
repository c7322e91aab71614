//! What an operator or a reconciler found out, and how it is stored.

use bytes::Bytes;
use http::Response;
use serde::Serialize;

use crate::engine::{Answer, Finding, ResolveError};
use crate::response::stored::{Draft, Keep};

/// What an operator or a reconciler found out about a run in doubt.
#[derive(Debug)]
#[non_exhaustive]
pub enum Resolution<T = Response<Bytes>> {
    /// The run had no effect, so the next retry runs.
    ///
    /// With steps, it means that the [open step](crate::Steps::open) did nothing. Steps that had
    /// finished stay finished.
    NoEffect,
    /// The whole submit is done, and retries get this response or value. No further step runs.
    Done(T),
    /// One step took effect. [`step_done`](Self::step_done) makes this.
    #[non_exhaustive]
    StepDone {
        /// The step's name.
        name: String,
        /// Its value as JSON.
        value: serde_json::Result<Vec<u8>>,
    },
}

impl<T> Resolution<T> {
    /// Says that the open step `name` took effect, and gave `value`. A retry or the reconciler then
    /// runs the remaining steps.
    ///
    /// It also replaces the value of a finished step, if that value was not stored or a run has
    /// failed to read it. `value` must read as the step's type.
    ///
    /// ```
    /// # use tower_once::{Doubt, OnceLayer, Resolution, ResolveError};
    /// # async fn settle(once: &OnceLayer, doubt: &Doubt) -> Result<(), ResolveError> {
    /// let charge = serde_json::json!({ "id": "ch_81" });
    /// once.resolve_doubt(doubt, Resolution::step_done("charge", charge)).await
    /// # }
    /// ```
    pub fn step_done(name: &str, value: impl Serialize) -> Self {
        Self::StepDone { name: name.to_owned(), value: serde_json::to_vec(&value) }
    }
}

/// A route's response or a job's value.
pub(crate) trait IntoAnswer {
    /// Also gives the length that the limit on stored answers applies to.
    fn into_answer(self, keep: Keep) -> (Answer, usize);
}

impl IntoAnswer for Response<Bytes> {
    fn into_answer(self, keep: Keep) -> (Answer, usize) {
        let (head, body) = self.into_parts();
        (Draft::new(&head, keep, body.len() as u64).whole(&body, None), body.len())
    }
}

impl IntoAnswer for serde_json::Value {
    fn into_answer(self, keep: Keep) -> (Answer, usize) {
        let json = self.to_string();
        (Draft::of_value(keep).whole(json.as_bytes(), None), json.len())
    }
}

/// An answer past `max_length` is an error. Below that, one past `keep` leaves its status alone.
pub(super) fn finding<T: IntoAnswer>(
    resolution: Resolution<T>,
    keep: Keep,
    max_length: usize,
) -> Result<Finding, ResolveError> {
    match resolution {
        Resolution::NoEffect => Ok(Finding::NoEffect),
        Resolution::Done(done) => match done.into_answer(keep) {
            (answer, length) if length <= max_length => Ok(Finding::Done(answer)),
            _ => Err(ResolveError::TooLarge),
        },
        Resolution::StepDone { name, value } => {
            Ok(Finding::StepDone(name, value.map_err(ResolveError::ValueInvalid)?))
        }
    }
}
