//! Why a step gave no value.

use std::error::Error;
use std::fmt;

use crate::engine::{StepProblem, StepRefusal};

/// A step gave no value. Pass it on with `?`; with axum it is a response.
///
/// The layer then tells the client that the submit is unfinished, and whether a retry can help.
/// If the step's own function failed, that error is the [`source`](Error::source).
#[derive(Debug)]
pub struct StepError {
    pub(super) step: String,
    pub(super) problem: StepProblem,
}

impl StepError {
    /// The step's name.
    pub fn step(&self) -> &str {
        &self.step
    }

    /// Whether the step's function failed and is known to have had no effect: its error is one
    /// that [`no_effect_if`](crate::Step::no_effect_if) names, or its transaction was rolled back.
    ///
    /// Only after such an error may the handler go on, to other steps or to an answer of its own.
    pub fn had_no_effect(&self) -> bool {
        matches!(self.problem, StepProblem::NoEffect(_))
    }

    pub(super) fn log(&self) {
        let error = self as &dyn Error;
        match self.problem {
            StepProblem::NoEffect(_) | StepProblem::Refused(StepRefusal::InGrace(_)) => {
                tracing::info!(error, "a step gave no value");
            }
            StepProblem::Failed(_) | StepProblem::CheckFailed(_) | StepProblem::Store(_) => {
                tracing::warn!(error, "a step gave no value");
            }
            _ => tracing::error!(error, "a step gave no value"),
        }
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step {:?} {}", self.step, self.problem)
    }
}

impl Error for StepError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.problem.source()
    }
}

/// Once a step has begun, the layer puts its own refusal in place of this one.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for StepError {
    fn into_response(self) -> axum::response::Response {
        use crate::{Rejection, RejectionKind};

        let rejection = match self.problem {
            StepProblem::Store(_) | StepProblem::Ended => Rejection::unavailable(self),
            _ => {
                let detail = "A step of this request gave no value; the server's log says why.";
                Rejection::new(RejectionKind::Misconfigured, detail).caused_by(self)
            }
        };
        rejection.into_response()
    }
}
