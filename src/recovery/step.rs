//! One step: what it does, and what a later run does if it was interrupted.

use std::fmt;
use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{Problem, StepError};
use super::steps::Steps;
use crate::BoxError;
use crate::engine::{Lease, Plan, Recovery};
#[cfg(feature = "testing")]
use crate::testing::tripwire::{Moment, crash_point};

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
    check: Option<BoxFuture<'a, Result<Option<T>, E>>>,
    is_harmless: Option<IsHarmless<'a, E>>,
}

type IsHarmless<'a, E> = Box<dyn FnOnce(&E) -> bool + Send + 'a>;

impl Steps {
    /// Names a step. Steps are found by name, so keep the name across deploys, and use it once.
    pub fn step<T, E>(&self, name: &str) -> Step<'_, T, E> {
        let name = name.to_owned();
        Step { steps: self, name, recovery: Recovery::Stop, check: None, is_harmless: None }
    }
}

impl<'a, T, E> Step<'a, T, E> {
    /// Says how to look the effect up by the step's id, if an earlier run left the step open.
    ///
    /// `Some` finishes the step with that value. After `None` the step runs, but only once the
    /// [`grace`](crate::OnceBuilder::grace) has passed. The lookup must see every effect that has
    /// landed, so do not ask a cache or a search index that lags.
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
    /// # Errors
    ///
    /// If `effect` fails, or the step may not run. The error says why, and names the cure.
    pub async fn run<F>(self, effect: impl FnOnce(String) -> F) -> Result<T, StepError>
    where
        F: Future<Output = Result<T, E>>,
    {
        let steps = self.steps;
        self.run_effect(effect).await.map_err(|error| steps.report(error))
    }

    async fn run_effect<F>(mut self, effect: impl FnOnce(String) -> F) -> Result<T, StepError>
    where
        F: Future<Output = Result<T, E>>,
    {
        let lease = match self.prepare().await? {
            Break(value) => return Ok(value),
            Continue(lease) => lease,
        };
        let Self { steps, name, recovery, is_harmless, .. } = self;
        let opened = lease.open_step(&name, recovery).await;
        opened.map_err(|unwritten| StepError::unwritten(&name, unwritten))?;
        #[cfg(feature = "testing")]
        crash_point(lease.id, &name, Moment::BeforeEffect).await;
        let (value, json) = match effect(steps.downstream_id(&name)).await {
            Ok(value) => with_json(value),
            Err(error) => {
                let is_harmless = is_harmless.is_some_and(|is_harmless| is_harmless(&error));
                let problem = if is_harmless && lease.hold.lock().undo_step(recovery) {
                    Problem::NoEffect
                } else {
                    lease.hold.lock().fail_step();
                    Problem::Failed
                };
                return Err(StepError::new(&name, problem).caused_by(error));
            }
        };
        #[cfg(feature = "testing")]
        crash_point(lease.id, &name, Moment::AfterEffect).await;
        lease.finish_step(&name, json).await;
        #[cfg(feature = "testing")]
        crash_point(lease.id, &name, Moment::AfterRecord).await;
        Ok(value)
    }

    /// Gives the value of a step that has finished, or the lease under which it may start.
    async fn prepare(&mut self) -> Result<ControlFlow<T, &'a Arc<Lease>>, StepError> {
        let (steps, name, recovery) = (self.steps, &self.name, self.recovery);
        let lease = steps.lease().map_err(|problem| StepError::new(name, problem))?;
        let refused = |refusal| StepError::new(name, Problem::Refused(refusal));
        let ended = |unwritten| StepError::unwritten(name, unwritten);
        let plan = lease.decide(|hold, terms| hold.plan_step(terms, name, recovery));
        let check = match (plan.map_err(ended)?.map_err(refused)?, self.check.take()) {
            (Plan::Replay(json), _) => return steps.value(name, &json).map(Break),
            (Plan::Check, Some(check)) => check,
            _ => return Ok(Continue(lease)),
        };
        let found = check.await.map_err(|error| {
            lease.hold.lock().fail_step();
            StepError::new(name, Problem::CheckFailed).caused_by(error)
        })?;
        let Some((value, json)) = found.map(with_json) else {
            lease.decide(|hold, _| hold.after_empty_check()).map_err(ended)?.map_err(refused)?;
            return Ok(Continue(lease));
        };
        lease.finish_step(name, json).await;
        Ok(Break(value))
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
        let steps = self.steps;
        self.run_transaction(effect).await.map_err(|error| steps.report(error))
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
        use crate::engine::StepTransaction;

        if self.recovery == Recovery::Stop {
            self.recovery = Recovery::Transaction;
        }
        let lease = match self.prepare().await? {
            Break(value) => return Ok(value),
            Continue(lease) => lease,
        };
        let Self { steps, name, recovery, .. } = self;
        let error = |problem| StepError::new(&name, problem);
        if !lease.engine.shared.is_on::<DB::Connection>() {
            return Err(steps.stop(error(Problem::WrongStore(DB::NAME))));
        }
        let begun = StepTransaction::begin(lease, &name).await;
        let step = begun.map_err(|unwritten| StepError::unwritten(&name, unwritten))?;
        let tx = crate::Tx::new(Arc::clone(&step.transaction));
        let (value, json) = match effect(tx).await.map(with_json).map_err(Into::<BoxError>::into) {
            Ok(value) => value,
            Err(cause) => {
                return Err(match step.roll_back(recovery).await {
                    Ok(true) => error(Problem::NoEffect).caused_by(cause),
                    Ok(false) => error(Problem::Failed).caused_by(cause),
                    Err(cause) => error(Problem::NotCommitted).caused_by(cause.into_cause()),
                });
            }
        };
        #[cfg(feature = "testing")]
        crash_point(lease.id, &name, Moment::BeforeCommit).await;
        let committed = step.commit(json).await;
        committed.map_err(|cause| error(Problem::NotCommitted).caused_by(cause.into_cause()))?;
        #[cfg(feature = "testing")]
        crash_point(lease.id, &name, Moment::AfterRecord).await;
        Ok(value)
    }
}

fn with_json<T: Serialize>(value: T) -> (T, Option<Vec<u8>>) {
    let json = serde_json::to_vec(&value).ok();
    (value, json)
}

impl<T, E> fmt::Debug for Step<'_, T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step").field("name", &self.name).finish_non_exhaustive()
    }
}
