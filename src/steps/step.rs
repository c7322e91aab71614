//! One step: what it does, and what a later run does if it was interrupted.

use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing::Instrument;

use super::error::{Problem, StepError};
use super::handle::Steps;
#[cfg(feature = "testing")]
use super::tripwire::{Moment, crash_point};
use crate::engine::{Context, Plan, Recovery, StepSpec, StepWriter};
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
        let (steps, span) = (self.steps, telemetry::step_span(&self.name));
        self.run_effect(effect).instrument(span).await.map_err(|error| steps.report(error))
    }

    async fn run_effect<F>(mut self, effect: impl FnOnce(String) -> F) -> Result<T, StepError>
    where
        F: Future<Output = Result<T, E>>,
    {
        let context = match self.prepare().await? {
            Break(value) => return Ok(value),
            Continue(context) => context,
        };
        let Self { steps, name, is_harmless, .. } = self;
        let writer = StepWriter { context, name: &name };
        writer.open().await.map_err(|unwritten| StepError::unwritten(&name, unwritten))?;
        #[cfg(feature = "testing")]
        crash_point(context.lease.id, &name, Moment::BeforeEffect).await;
        let stored = match effect(steps.downstream_id(&name)).await {
            Ok(value) => value::store(value),
            Err(error) => {
                let is_harmless = is_harmless.is_some_and(|is_harmless| is_harmless(&error));
                let problem = context.lease.ask(|hold, _| {
                    if is_harmless && hold.undo_step() {
                        return Problem::NoEffect;
                    }
                    hold.fail_step();
                    Problem::Failed
                });
                return Err(StepError::new(&name, problem).caused_by(error));
            }
        };
        #[cfg(feature = "testing")]
        crash_point(context.lease.id, &name, Moment::AfterEffect).await;
        record(steps, writer, stored).await
    }

    /// Gives the value of a step that has finished, or the context in which it may start.
    async fn prepare(&mut self) -> Result<ControlFlow<T, &'a Context>, StepError> {
        let (steps, name) = (self.steps, self.name.as_str());
        let context = steps.context().map_err(|problem| StepError::new(name, problem))?;
        let writer = StepWriter { context, name };
        let refused = |unwritten| StepError::unwritten(name, unwritten);
        let spec = StepSpec { name, recovery: self.recovery, is_added: self.is_added };
        let plan = writer.decide(|hold, terms| hold.plan_step(terms, spec)).map_err(refused)?;
        let check = match (plan, self.check.take()) {
            (Plan::Replay(json), _) => return steps.value(name, &json).map(Break),
            (Plan::Check, Some(check)) => check,
            _ => return Ok(Continue(context)),
        };
        let found = check.await.map_err(|error| {
            context.lease.ask(|hold, _| hold.fail_check());
            StepError::new(name, Problem::CheckFailed).caused_by(error)
        })?;
        match found.map(value::store) {
            Some(stored) => record(steps, writer, stored).await.map(Break),
            None => writer
                .decide(|hold, _| hold.after_empty_check())
                .map(|()| Continue(context))
                .map_err(refused),
        }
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
        let (steps, span) = (self.steps, telemetry::step_span(&self.name));
        self.run_transaction(effect).instrument(span).await.map_err(|error| steps.report(error))
    }

    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    async fn run_transaction<DB, F>(
        mut self,
        effect: impl FnOnce(crate::Tx<DB>) -> F,
    ) -> Result<T, StepError>
    where
        DB: sqlx::Database,
        F: Future<Output = Result<T, E>>,
    {
        if self.recovery == Recovery::Stop {
            self.recovery = Recovery::Transaction;
        }
        let context = match self.prepare().await? {
            Break(value) => return Ok(value),
            Continue(context) => context,
        };
        let Self { steps, name, .. } = self;
        let error = |problem| StepError::new(&name, problem);
        if !context.lease.engine.shared.is_on::<DB::Connection>() {
            return Err(steps.stop(error(Problem::WrongStore(DB::NAME))));
        }
        let opened = StepWriter { context, name: &name }.open_transaction().await;
        let step = opened.map_err(|unwritten| StepError::unwritten(&name, unwritten))?;
        let tx = crate::Tx::new(std::sync::Arc::clone(&step.transaction));
        let (value, json) = match effect(tx).await.map(value::store).map_err(Into::<BoxError>::into)
        {
            Ok(Ok(stored)) => stored,
            Ok(Err(cause)) => {
                let error = steps.stop(error(Problem::ValueNotStorable).caused_by(cause));
                // The run stops either way, and a failed rollback has been noted in the record.
                let _ = step.roll_back().await;
                return Err(error);
            }
            Err(cause) => {
                return Err(match step.roll_back().await {
                    Ok(true) => error(Problem::NoEffect).caused_by(cause),
                    Ok(false) => error(Problem::Failed).caused_by(cause),
                    Err(cause) => error(Problem::NotCommitted).caused_by(cause.into_cause()),
                });
            }
        };
        #[cfg(feature = "testing")]
        crash_point(context.lease.id, &name, Moment::BeforeCommit).await;
        let committed = step.commit(json).await;
        committed.map_err(|cause| error(Problem::NotCommitted).caused_by(cause.into_cause()))?;
        hand_over(StepWriter { context, name: &name }).await;
        Ok(value)
    }
}

/// Records a step that has taken effect, even if its value cannot be stored.
async fn record<T>(
    steps: &Steps,
    writer: StepWriter<'_>,
    stored: serde_json::Result<(T, Vec<u8>)>,
) -> Result<T, StepError> {
    let (value, json) = match stored {
        Ok((value, json)) => (Ok(value), Some(json)),
        Err(cause) => {
            let error = StepError::new(writer.name, Problem::ValueNotStorable).caused_by(cause);
            (Err(steps.stop(error)), None)
        }
    };
    writer.finish(json).await;
    hand_over(writer).await;
    value
}

/// Nothing may be awaited between this and the step's return.
async fn hand_over(writer: StepWriter<'_>) {
    let lease = &writer.context.lease;
    #[cfg(feature = "testing")]
    crash_point(lease.id, writer.name, Moment::AfterRecord).await;
    lease.ask(|hold, _| hold.hand_over_step());
}

impl<T, E> fmt::Debug for Step<'_, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("name", &self.name).finish_non_exhaustive()
    }
}
