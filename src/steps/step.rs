//! One step: what it does, and what a later run does if it was interrupted.

use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::error::StepError;
use super::handle::Steps;
#[cfg(feature = "testing")]
use super::tripwire::crash_point;
use crate::engine::{Plan, Recovery, StepProblem, StepSpec, StepWriter};
use crate::{BoxError, telemetry, value};

/// A step that gives a `T` or fails with an `E`, from [`Steps::step`].
///
/// | After an error or a crash inside | The next run |
/// |---|---|
/// | [`run`](Self::run) | stops there, in doubt |
/// | [`check`](Self::check) and `run` | asks whether it took effect |
/// | [`repeatable`](Self::repeatable) and `run` | runs it again with the same id |
/// | `transaction`, on a SQL store | runs it again, since it was rolled back |
#[must_use = "a step does nothing until it is run and awaited"]
pub struct Step<'a, T, E> {
    steps: &'a Steps,
    name: String,
    recovery: Recovery,
    is_added: bool,
    check: Option<BoxFuture<'a, Result<Option<T>, E>>>,
    is_harmless: Option<IsHarmless<'a, E>>,
}

type IsHarmless<'a, E> = Box<dyn FnOnce(&E) -> bool + Send + 'a>;

impl Steps {
    /// Names a step. The name is the step's identity, so use it once in a run, and never change it.
    pub fn step<T, E>(&self, name: &str) -> Step<'_, T, E> {
        let name = name.to_owned();
        Step {
            steps: self,
            name,
            recovery: Recovery::Stop,
            is_added: false,
            check: None,
            is_harmless: None,
        }
    }
}

impl<'a, T, E> Step<'a, T, E> {
    /// Says how to look the effect up by the step's id. It is asked before the step runs whenever
    /// an earlier run ended in doubt, even if that run did not record the step. A first run does
    /// not ask it.
    ///
    /// `Some` finishes the step with that value. After `None` the step runs, but a step that was
    /// left open first waits for the [`grace`](crate::OnceBuilder::grace) to pass. The lookup must
    /// see every effect that has landed, so do not ask a cache or a search index that lags.
    pub fn check<F>(mut self, find: impl FnOnce(String) -> F + Send + 'a) -> Self
    where
        F: Future<Output = Result<Option<T>, E>> + Send + 'a,
    {
        let id = self.steps.downstream_id(&self.name);
        self.check = Some(Box::pin(async move { find(id).await }));
        self.recovery = Recovery::Check;
        self
    }

    /// Says that running the step again with the same id is harmless: it only reads, or its service
    /// remembers the id for [`doubt_retention`](crate::OnceBuilder::doubt_retention).
    ///
    /// Many services forget an id after a day. Use [`check`](Self::check) for those, which comes
    /// first if a step has both.
    pub fn repeatable(mut self) -> Self {
        if self.check.is_none() {
            self.recovery = Recovery::Repeat;
        }
        self
    }

    /// Says that this step is new in this version of the handler, and is not another step renamed.
    /// It then also runs for submits that began before the deploy and are already past it.
    ///
    /// Remove the call once those submits have finished.
    pub fn added(mut self) -> Self {
        self.is_added = true;
        self
    }

    /// Names the errors that are known to have had no effect, such as a refused connection. The
    /// next run starts the step afresh. An answer such as a declined card is a value, not an error.
    pub fn no_effect_if(mut self, is_harmless: impl FnOnce(&E) -> bool + Send + 'a) -> Self {
        self.is_harmless = Some(Box::new(is_harmless));
        self
    }
}

impl<'a, T, E> Step<'a, T, E>
where
    T: Serialize + DeserializeOwned,
    E: Into<BoxError>,
{
    /// Gives the stored value if the step has finished, and otherwise runs `effect` with the step's
    /// [id](Steps::downstream_id) and stores its value as JSON.
    ///
    /// Every run gets the value as it reads back from JSON, the first run included.
    ///
    /// # Errors
    ///
    /// If `effect` fails, its value cannot be read back, or the step may not run. The error says
    /// why, and what to change.
    pub async fn run<F>(self, effect: impl FnOnce(String) -> F) -> Result<T, StepError>
    where
        F: Future<Output = Result<T, E>>,
    {
        let Self { steps, ref name, recovery, is_added, check, is_harmless } = self;
        let run = async move {
            let writer = match prepare(steps, StepSpec { name, recovery, is_added }, check).await? {
                Break(value) => return Ok(value),
                Continue(writer) => writer,
            };
            writer.open().await?;
            #[cfg(feature = "testing")]
            crash_point(writer, || format!("before the effect of the step {name:?}")).await;
            let stored = match effect(steps.downstream_id(name)).await {
                Ok(value) => value::store(value),
                Err(error) => {
                    let is_harmless = is_harmless.is_some_and(|is_harmless| is_harmless(&error));
                    return Err(writer.fail(error.into(), is_harmless));
                }
            };
            #[cfg(feature = "testing")]
            crash_point(writer, || format!("after the effect of the step {name:?}")).await;
            record(steps, writer, stored).await
        };
        let result = run.instrument(telemetry::step_span(name)).await;
        result.map_err(|problem| steps.error(name, problem))
    }

    /// Runs `effect` in a transaction of the store's database, which commits together with the
    /// step's value. If `effect` fails, it is rolled back. It must have no effect but its rows.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), and if the layer's store is not on this kind of database.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub async fn transaction<DB, F>(
        self,
        effect: impl FnOnce(crate::Tx<DB>) -> F,
    ) -> Result<T, StepError>
    where
        DB: sqlx::Database,
        F: Future<Output = Result<T, E>>,
    {
        let Self { steps, ref name, recovery, is_added, check, .. } = self;
        let recovery = if recovery == Recovery::Stop { Recovery::Transaction } else { recovery };
        let run = async move {
            let writer = match prepare(steps, StepSpec { name, recovery, is_added }, check).await? {
                Break(value) => return Ok(value),
                Continue(writer) => writer,
            };
            if !writer.context.lease.engine.shared.is_on::<DB::Connection>() {
                return Err(steps.stop(StepProblem::WrongStore(DB::NAME)));
            }
            let step = writer.open_transaction().await?;
            let tx = crate::Tx::new(std::sync::Arc::clone(&step.transaction));
            let stored = effect(tx).await.map(value::store).map_err(Into::<BoxError>::into);
            let (value, json) = match stored {
                Ok(Ok(stored)) => stored,
                Ok(Err(cause)) => {
                    let problem = steps.stop(StepProblem::ValueNotStorable(cause));
                    // The run stops either way, and a failed rollback has been noted in the record.
                    let _ = step.roll_back().await;
                    return Err(problem);
                }
                Err(cause) => {
                    return Err(match step.roll_back().await? {
                        true => StepProblem::NoEffect(cause),
                        false => StepProblem::Failed(cause),
                    });
                }
            };
            #[cfg(feature = "testing")]
            crash_point(writer, || format!("before the commit of the step {name:?}")).await;
            step.commit(json).await?;
            hand_over(writer).await;
            Ok(value)
        };
        let result = run.instrument(telemetry::step_span(name)).await;
        result.map_err(|problem| steps.error(name, problem))
    }
}

/// Gives the value of a step that has finished, or the writer with which it may start.
async fn prepare<'a, T: Serialize + DeserializeOwned, E: Into<BoxError>>(
    steps: &'a Steps,
    spec: StepSpec<'a>,
    check: Option<BoxFuture<'_, Result<Option<T>, E>>>,
) -> Result<ControlFlow<T, StepWriter<'a>>, StepProblem> {
    let writer = StepWriter { context: steps.context()?, name: spec.name };
    let check = match (writer.decide(|hold, terms| hold.plan_step(terms, spec))?, check) {
        (Plan::Replay(json), _) => return steps.value(spec.name, &json).map(Break),
        (Plan::Check, Some(check)) => check,
        _ => return Ok(Continue(writer)),
    };
    let found = check.await.map_err(|error| {
        writer.context.lease.ask(|hold, _| hold.fail_check());
        StepProblem::CheckFailed(error.into())
    })?;
    match found.map(value::store) {
        Some(stored) => record(steps, writer, stored).await.map(Break),
        None => writer.decide(|hold, _| hold.after_empty_check()).map(|()| Continue(writer)),
    }
}

/// Records a step that has taken effect, even if its value cannot be stored.
async fn record<T>(
    steps: &Steps,
    writer: StepWriter<'_>,
    stored: serde_json::Result<(T, Vec<u8>)>,
) -> Result<T, StepProblem> {
    let (value, json) = match stored {
        Ok((value, json)) => (Ok(value), Some(json)),
        Err(cause) => (Err(steps.stop(StepProblem::ValueNotStorable(cause))), None),
    };
    writer.finish(json).await;
    hand_over(writer).await;
    value
}

/// Nothing may be awaited between this and the step's return.
async fn hand_over(writer: StepWriter<'_>) {
    #[cfg(feature = "testing")]
    crash_point(writer, || format!("after the step {:?} was recorded", writer.name)).await;
    writer.context.lease.ask(|hold, _| hold.hand_over_step());
}

impl<T, E> fmt::Debug for Step<'_, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("name", &self.name).finish_non_exhaustive()
    }
}
