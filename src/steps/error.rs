//! Why a step gave no value.

use std::error::Error;
use std::fmt;

use crate::BoxError;
use crate::engine::{StepRefusal, Unwritten};

/// A step gave no value. Pass it on with `?`; with axum it is a response.
///
/// The layer then tells the client that the submit is unfinished, and whether a retry can help.
/// If the step's own function failed, that error is the [`source`](Error::source).
#[derive(Debug)]
pub struct StepError {
    step: String,
    problem: Problem,
    source: Option<BoxError>,
}

#[derive(Debug)]
pub(super) enum Problem {
    Failed,
    NoEffect,
    CheckFailed,
    Refused(StepRefusal),
    ValueUnreadable,
    ValueNotStorable,
    NotResumable,
    ReadOnly,
    Ended,
    Store,
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    WrongStore(&'static str),
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    NotCommitted,
}

impl StepError {
    pub(super) fn new(step: &str, problem: Problem) -> Self {
        Self { step: step.to_owned(), problem, source: None }
    }

    pub(super) fn caused_by(self, source: impl Into<BoxError>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    pub(super) fn unwritten(step: &str, unwritten: Unwritten) -> Self {
        match unwritten {
            Unwritten::Ended => Self::new(step, Problem::Ended),
            Unwritten::Refused(refusal) => Self::new(step, Problem::Refused(refusal)),
            Unwritten::Store(error) => Self::new(step, Problem::Store).caused_by(error),
        }
    }

    /// The step's name.
    pub fn step(&self) -> &str {
        &self.step
    }

    /// Whether the step's function failed and is known to have had no effect: its error is one
    /// that [`no_effect_if`](crate::Step::no_effect_if) names, or its transaction was rolled back.
    ///
    /// Only after such an error may the handler go on, to other steps or to an answer of its own.
    pub fn had_no_effect(&self) -> bool {
        matches!(self.problem, Problem::NoEffect)
    }

    pub(super) fn log(&self) {
        let error = self as &dyn Error;
        match self.problem {
            Problem::NoEffect | Problem::Refused(StepRefusal::InGrace(_)) => {
                tracing::info!(error, "a step gave no value");
            }
            Problem::Failed | Problem::CheckFailed | Problem::Store => {
                tracing::warn!(error, "a step gave no value");
            }
            _ => tracing::error!(error, "a step gave no value"),
        }
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step {:?} ", self.step)?;
        f.write_str(match &self.problem {
            Problem::Failed => "failed, and may have taken effect",
            Problem::NoEffect => "failed without effect",
            Problem::CheckFailed => "may have taken effect, and its check failed",
            Problem::Refused(refusal) => return explain(refusal, f),
            Problem::ValueUnreadable => {
                "has a stored value of another type: keep a step's type readable across deploys, or \
                 replace the value with `Resolution::step_done`"
            }
            Problem::ValueNotStorable => {
                "gave a value that cannot be read back from JSON, such as an infinite float: \
                 return another type"
            }
            Problem::NotResumable => "has no resumable layer: call `resumable()` on the builder",
            Problem::ReadOnly => {
                "cannot run here: a doubt's steps run only in a resumable layer's reconciler, \
                 for a submit whose effects are all in steps"
            }
            Problem::Ended => {
                "came after its run had ended or lost its lease: await every step in the handler"
            }
            Problem::Store => "did not start, because the store failed",
            #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
            Problem::WrongStore(database) => {
                return write!(f, "takes a `Tx` of {database}: give the layer a store on it");
            }
            #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
            Problem::NotCommitted => "did not end its transaction as it should",
        })
    }
}

fn explain(refusal: &StepRefusal, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    f.write_str(match refusal {
        StepRefusal::BadName => "needs a name of 1 to 128 bytes",
        StepRefusal::Repeated => "is named twice in one run: give each step a name of its own",
        StepRefusal::TooMany => "is past `max_steps`: use fewer steps, or raise the limit",
        StepRefusal::Retired => "cannot run, since this run has retired it",
        StepRefusal::Concurrent(other) => {
            return write!(f, "cannot start while {other:?} is open: await one step at a time");
        }
        StepRefusal::AnotherIsOpen(other) => {
            return write!(
                f,
                "cannot start, since an earlier run left the step {other:?} open: run that step \
                 first or, if it was removed, call `steps.retire` with its name"
            );
        }
        StepRefusal::Unmet(other) => {
            return write!(
                f,
                "cannot start, since this run has not met the recorded step {other:?}: if that was \
                 renamed, restore its name; if it was removed, call `steps.retire` with its name; \
                 if this step is new, mark it with `added`"
            );
        }
        StepRefusal::AfterFailure => "cannot start after another's error: pass that on with `?`",
        StepRefusal::InDoubt => {
            "may have taken effect in an earlier run: give it a `check`, or resolve the doubt"
        }
        StepRefusal::ValueLost => {
            "has finished, but its value was not stored: give the value with \
             `Resolution::step_done`, and return less or raise `max_step_values`"
        }
        StepRefusal::InGrace(_) => {
            "may yet take effect from an earlier run, until the grace is over"
        }
    })
}

impl Error for StepError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Once a step has begun, the layer puts its own refusal in place of this one.
#[cfg(feature = "axum")]
impl axum::response::IntoResponse for StepError {
    fn into_response(self) -> axum::response::Response {
        use crate::{Rejection, RejectionKind};

        let rejection = match self.problem {
            Problem::Store | Problem::Ended => Rejection::unavailable(self),
            _ => {
                let detail = "A step of this request gave no value; the server's log says why.";
                Rejection::new(RejectionKind::Misconfigured, detail).caused_by(self)
            }
        };
        rejection.into_response()
    }
}
