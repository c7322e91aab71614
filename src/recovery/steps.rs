//! A submit's steps, as its handler or its reconciler has them.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::error::{Problem, StepError};
use crate::Attempt;
use crate::engine::{Downstream, Lease, Obstacle, StepRecord, StepRefusal, StepState};

/// The steps of a submit under a [`resumable`](crate::OnceBuilder::resumable) layer. With axum it
/// is an extractor, and elsewhere it comes from [`Attempt::steps`].
///
/// A retry runs the handler again, and each finished step gives its stored value in place of
/// running. So every effect must be inside a step.
///
/// ```
/// use tower_once::{StepError, Steps};
/// # struct Bank;
/// # impl Bank {
/// #     async fn find(&self, _: String) -> std::io::Result<Option<u64>> { Ok(None) }
/// #     async fn charge(&self, _: String, _: u64) -> std::io::Result<u64> { Ok(7) }
/// #     async fn mail(&self, _: String, _: u64) -> std::io::Result<()> { Ok(()) }
/// # }
/// # static BANK: Bank = Bank;
///
/// async fn pay(steps: Steps) -> Result<String, StepError> {
///     let charge =
///         steps.step("charge").check(|id| BANK.find(id)).run(|id| BANK.charge(id, 500)).await?;
///     steps.step("receipt").repeatable().run(|id| BANK.mail(id, charge)).await?;
///     Ok(format!("charge {charge}"))
/// }
/// # #[cfg(feature = "axum")]
/// # let _: axum::Router = axum::Router::new().route("/", axum::routing::post(pay));
/// ```
#[derive(Clone)]
pub struct Steps {
    downstream: Downstream,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Held(Arc<Lease>),
    /// As a doubt held them.
    Read(Arc<[StepRecord]>),
    NotResumable,
}

impl Attempt {
    /// The submit's steps. Unless the layer is [`resumable`](crate::OnceBuilder::resumable), each
    /// of them gives an error and does not run.
    pub fn steps(&self) -> Steps {
        let held = self.submit_lease().and_then(|lease| Steps::held(self.downstream, lease));
        held.unwrap_or(Steps { downstream: self.downstream, source: Source::NotResumable })
    }
}

impl Steps {
    pub(super) fn held(downstream: Downstream, lease: &Arc<Lease>) -> Option<Self> {
        let mut hold = lease.hold.lock();
        hold.may_run_steps(&lease.engine.terms).then(|| {
            hold.is_covered = true;
            Self { downstream, source: Source::Held(Arc::clone(lease)) }
        })
    }

    pub(super) fn read(downstream: Downstream, steps: Vec<StepRecord>) -> Self {
        Self { downstream, source: Source::Read(steps.into()) }
    }

    pub(super) fn lease(&self) -> Result<&Arc<Lease>, Problem> {
        match &self.source {
            Source::Held(lease) => Ok(lease),
            Source::Read(_) => Err(Problem::ReadOnly),
            Source::NotResumable => Err(Problem::NotResumable),
        }
    }

    /// The value of a finished step, or `None` if it is open or has not begun. The step counts as
    /// met, so this is also how a handler gets past a step that it no longer has.
    ///
    /// # Errors
    ///
    /// If the value was not stored or does not read as a `T`, or the layer is not resumable.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, StepError> {
        let state = match &self.source {
            Source::Held(lease) => lease.hold.lock().read_step(name),
            Source::Read(steps) => {
                steps.iter().find(|step| step.name == name).map(|step| step.state.clone())
            }
            Source::NotResumable => {
                return Err(self.report(StepError::new(name, Problem::NotResumable)));
            }
        };
        match state {
            None | Some(StepState::Open) => Ok(None),
            Some(StepState::Finished(json)) => self.value(name, &json).map(Some),
            Some(StepState::ValueLost) => {
                Err(self.stop(StepError::new(name, Problem::Refused(StepRefusal::ValueLost))))
            }
        }
        .map_err(|error| self.report(error))
    }

    pub(super) fn value<T: DeserializeOwned>(
        &self,
        name: &str,
        json: &[u8],
    ) -> Result<T, StepError> {
        serde_json::from_slice(json).map_err(|error| {
            // The parser's own message can quote the value, and this error is logged.
            let cause = format!("{:?} error at byte {}", error.classify(), error.column());
            self.stop(StepError::new(name, Problem::ValueUnreadable).caused_by(cause))
        })
    }

    /// Every error passes through here on its way to the handler, which may make anything of it.
    pub(super) fn report(&self, error: StepError) -> StepError {
        error.log();
        #[cfg(feature = "testing")]
        if let Source::Held(lease) = &self.source {
            crate::testing::tripwire::note_error(lease.id, &error);
        }
        error
    }

    /// Keeps the run from going on, even if the handler ignores `error`.
    pub(super) fn stop(&self, error: StepError) -> StepError {
        if let Source::Held(lease) = &self.source {
            lease.hold.lock().obstruct(Obstacle::Lasting);
        }
        error
    }

    /// The names of the finished steps, in their order.
    pub fn finished(&self) -> Vec<String> {
        let steps = self.records().into_iter();
        steps.filter(|step| step.state != StepState::Open).map(|step| step.name).collect()
    }

    /// The name of the step that has begun and not finished, and so may have taken effect.
    pub fn open(&self) -> Option<String> {
        self.records().into_iter().find(|step| step.state == StepState::Open).map(|step| step.name)
    }

    /// The id that the step of this name gives to another service: 32 hexadecimal digits. It is the
    /// same on every run, and different for each name.
    pub fn downstream_id(&self, name: &str) -> String {
        self.downstream.of_step(name)
    }

    fn records(&self) -> Vec<StepRecord> {
        match &self.source {
            Source::Held(lease) => lease.hold.lock().notes().steps,
            Source::Read(steps) => steps.to_vec(),
            Source::NotResumable => Vec::new(),
        }
    }
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps")
            .field("finished", &self.finished())
            .field("open", &self.open())
            .finish()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Steps {
    type Rejection = axum::response::Response;

    async fn from_request_parts(
        head: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, Self::Rejection> {
        let steps = head.extensions.get().map(Attempt::steps);
        steps.filter(|steps| steps.lease().is_ok()).ok_or_else(|| {
            let cure = "the handler takes `Steps`, but no resumable layer guards this request: \
                        call `resumable()` on the builder";
            // The handler has not run, so it keeps a refusal's `Outcome::Failed`.
            crate::Rejection::misconfigured(cure).respond(None, false).map(axum::body::Body::from)
        })
    }
}
