//! A submit's steps, as its handler or its reconciler has them.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::error::StepError;
use crate::engine::machine::Hold;
use crate::engine::{Attempt, Context, Downstream, Event, StepProblem, StepRefusal};
use crate::format::{StepRecord, StepState};
use crate::value;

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
    access: Access,
}

#[derive(Clone)]
enum Access {
    Held(Context),
    /// As a doubt held them.
    Read(Arc<[StepRecord]>),
    NotResumable,
}

impl Attempt {
    /// The submit's steps. Unless the layer is [`resumable`](crate::OnceBuilder::resumable), each
    /// of them gives an error and does not run.
    pub fn steps(&self) -> Steps {
        let downstream = self.0.lease.downstream;
        Steps::held(downstream, &self.0)
            .unwrap_or(Steps { downstream, access: Access::NotResumable })
    }
}

impl Steps {
    /// `None` unless steps can run in this context.
    pub(crate) fn held(downstream: Downstream, context: &Context) -> Option<Self> {
        context.lease.ask(|hold, terms| hold.may_run_steps(terms)).then(|| {
            context.lease.ask(|hold, _| hold.note(Event::TookCover));
            Self { downstream, access: Access::Held(context.clone()) }
        })
    }

    pub(crate) fn read(downstream: Downstream, steps: Vec<StepRecord>) -> Self {
        Self { downstream, access: Access::Read(steps.into()) }
    }

    pub(super) fn context(&self) -> Result<&Context, StepProblem> {
        match &self.access {
            Access::Held(context) => Ok(context),
            Access::Read(_) => Err(StepProblem::ReadOnly),
            Access::NotResumable => Err(StepProblem::NotResumable),
        }
    }

    /// The value of a finished step, or `None` if the step is open or is not recorded.
    ///
    /// Reading a finished step lets the run go past it. An open step must be run, or
    /// [retired](Self::retire). `None` does not prove that a step had no effect, so ask its
    /// [`check`](crate::Step::check) for that.
    ///
    /// # Errors
    ///
    /// If the value was not stored or does not read as a `T`, or the layer is not resumable.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, StepError> {
        let state = match &self.access {
            Access::Held(context) => context.lease.ask(|hold, _| hold.read_step(name)),
            Access::Read(steps) => {
                steps.iter().find(|step| step.name == name).map(|step| step.state.clone())
            }
            Access::NotResumable => return Err(self.error(name, StepProblem::NotResumable)),
        };
        match state {
            None | Some(StepState::Open) => Ok(None),
            Some(StepState::Finished(json)) => self.value(name, &json).map(Some),
            Some(StepState::ValueLost) => {
                Err(self.stop(StepProblem::Refused(StepRefusal::ValueLost)))
            }
        }
        .map_err(|problem| self.error(name, problem))
    }

    /// Says that the handler no longer has this step, and that it does not matter whether the step
    /// took effect. Submits that recorded it before the deploy can then finish.
    ///
    /// Call it where the step stood, or earlier. Remove the call once those submits have finished.
    /// Never retire a step in order to rename it, since its effect would then happen again.
    pub fn retire(&self, name: &str) {
        self.tell(|hold| hold.retire_step(name));
    }

    pub(super) fn value<T: DeserializeOwned>(
        &self,
        name: &str,
        json: &[u8],
    ) -> Result<T, StepProblem> {
        value::read(json).map_err(|error| {
            self.tell(|hold| hold.note_unreadable_step(name));
            StepProblem::ValueUnreadable(error)
        })
    }

    /// Every error is made here, and logged, since the handler may make anything of it.
    pub(super) fn error(&self, name: &str, problem: StepProblem) -> StepError {
        let error = StepError { step: name.to_owned(), problem };
        error.log();
        #[cfg(feature = "testing")]
        if let Access::Held(context) = &self.access {
            super::tripwire::note_error(context.lease.id, &error);
        }
        error
    }

    /// Keeps the run from going on, even if the handler ignores `problem`.
    pub(super) fn stop(&self, problem: StepProblem) -> StepProblem {
        self.tell(Hold::stop_steps);
        problem
    }

    /// Does nothing where the steps have no run.
    fn tell(&self, news: impl FnOnce(&mut Hold)) {
        if let Access::Held(context) = &self.access {
            context.lease.ask(|hold, _| news(hold));
        }
    }

    /// The names of the finished steps, in their order.
    pub fn finished(&self) -> Vec<String> {
        let steps = self.records().into_iter();
        steps.filter(|step| step.state != StepState::Open).map(|step| step.name).collect()
    }

    /// The name of the step that has begun and not finished, and so may have taken effect. After a
    /// deploy that added or retired a step there can be several, and this is the last to begin.
    pub fn open(&self) -> Option<String> {
        self.records().into_iter().rfind(|step| step.state == StepState::Open).map(|step| step.name)
    }

    /// The id that the step of this name gives to another service: 32 hexadecimal digits. It is the
    /// same on every run, and different for each name.
    pub fn downstream_id(&self, name: &str) -> String {
        self.downstream.of_step(name)
    }

    pub(crate) fn records(&self) -> Vec<StepRecord> {
        match &self.access {
            Access::Held(context) => context.lease.ask(|hold, _| hold.notes().steps.clone()),
            Access::Read(steps) => steps.to_vec(),
            Access::NotResumable => Vec::new(),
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
        steps.filter(|steps| steps.context().is_ok()).ok_or_else(|| {
            let fix = "the handler takes `Steps`, but no resumable layer guards this request: \
                        call `resumable()` on the builder";
            // The handler has not run, so it keeps a refusal's `Outcome::Failed`.
            crate::Rejection::misconfigured(fix).into_axum()
        })
    }
}
