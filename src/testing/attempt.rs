//! An attempt or a doubt in a chosen state, for calling a handler or a reconciler directly.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::error::TestError;
use crate::engine::machine::MAX_STEP_NAME;
use crate::engine::testing::{Past, TestSubmit};
use crate::engine::{Context, Found, Mode};
use crate::format::Description;
use crate::store::{MemoryStore, Store};
use crate::{Attempt, Doubt};

const MAX_STEPS: usize = 64;
const MAX_VALUES: usize = 64 << 10;

/// Makes an [`Attempt`], and through it [`Steps`](crate::Steps), with no layer and no request.
///
/// The steps behave as under a resumable layer with the default limits, whose grace has passed.
///
/// ```
/// use tower_once::testing::TestAttempt;
/// use tower_once::{BoxError, StepError, Steps};
///
/// async fn pay(steps: Steps) -> Result<u64, StepError> {
///     let cents = steps.step("price").run(async |_| Ok::<u64, BoxError>(500)).await?;
///     let step = steps.step("charge").check(|_| async { Ok(None) });
///     step.run(async |_| Ok::<_, BoxError>(cents)).await
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// // An earlier run stored another price, and crashed while it charged.
/// let attempt = TestAttempt::new().finished_step("price", &450).open_step("charge");
/// assert_eq!(pay(attempt.build().await?.steps()).await?, 450);
///
/// let attempt = TestAttempt::new().key("order-7").lease_lost().build().await?;
/// assert_eq!(attempt.key(), Some("order-7"));
/// assert!(attempt.is_lease_lost());
/// # Ok(())
/// # }
/// ```
#[derive(Default)]
#[must_use]
pub struct TestAttempt {
    store: Option<Arc<dyn Store>>,
    key: Option<String>,
    past: Past,
    is_lease_lost: bool,
    mistake: Option<TestError>,
}

impl TestAttempt {
    /// A first run, with no key and a downstream id of its own.
    pub fn new() -> Self {
        Self::default()
    }

    /// The client's key. Attempts with the same key have the same record and downstream ids.
    pub fn key(mut self, key: &str) -> Self {
        self.key = Some(key.to_owned());
        self
    }

    /// Makes [`Attempt::earlier_run_in_doubt`] true, as any finished or open step does.
    pub fn earlier_run_in_doubt(mut self) -> Self {
        self.past.is_in_doubt = true;
        self
    }

    /// The lease is lost from the start, so no step runs.
    pub fn lease_lost(mut self) -> Self {
        self.is_lease_lost = true;
        self
    }

    /// An earlier run finished this step with `value`.
    pub fn finished_step<T: Serialize + ?Sized>(mut self, name: &str, value: &T) -> Self {
        match serde_json::to_vec(value) {
            Ok(json) => self.past.finished.push((name.to_owned(), json)),
            Err(error) => {
                let mistake = TestError::BadValue { step: name.to_owned(), source: error.into() };
                self.mistake.get_or_insert(mistake);
            }
        }
        self
    }

    /// An earlier run crashed inside this step, which may have taken effect.
    pub fn open_step(mut self, name: &str) -> Self {
        if self.past.open.replace(name.to_owned()).is_some() {
            self.mistake.get_or_insert(bad_step(name, "cannot be open too: only one step can be"));
        }
        self
    }

    /// Keeps the record in `store`, and not in memory. Transaction steps need a SQL store on the
    /// test's database, where they really commit. The record expires within two days.
    pub fn store(mut self, store: impl Store) -> Self {
        self.store = Some(Arc::new(store));
        self
    }

    /// Makes the attempt. Put it in a request's extensions to call a whole `Router` with it.
    ///
    /// # Errors
    ///
    /// If no real submit could have these steps, or the store fails.
    pub async fn build(self) -> Result<Attempt, TestError> {
        Ok(Attempt(self.run(Mode::Steps, None, None).await?.0))
    }

    async fn run(
        self,
        mode: Mode,
        route: Option<(&str, &str)>,
        label: Option<&str>,
    ) -> Result<(Context, Found), TestError> {
        self.mistake.map_or_else(|| check(&self.past), Err)?;
        let store = self.store.unwrap_or_else(|| Arc::new(MemoryStore::new()));
        let description = Description::new(route, self.key.as_deref(), label);
        let submit = TestSubmit::new(store, self.key.clone(), mode);
        Ok(submit.run_after(self.past, &description, self.is_lease_lost).await?)
    }
}

/// Makes a [`Doubt`] for a reconciler's unit test, with no layer and no crash.
///
/// The doubt's steps run, as they do in the reconciler of a resumable layer whose grace has passed.
///
/// ```
/// use tower_once::testing::TestDoubt;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_once::BoxError> {
/// let plain = TestDoubt::request("POST", "/charges").key("k1").build().await?;
/// assert!(plain.downstream_id().is_some());
///
/// let payment = TestDoubt::request("POST", "/payments").finished_step("reserve", &7);
/// let doubt = payment.open_step("charge").build().await?;
/// assert_eq!(doubt.steps().get("reserve")?, Some(7));
/// assert_eq!(doubt.steps().open().as_deref(), Some("charge"));
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TestDoubt {
    attempt: TestAttempt,
    route: Option<(String, String)>,
    label: Option<String>,
    mode: Mode,
}

impl TestDoubt {
    /// The doubt that a crash left of a request with this method and path.
    pub fn request(method: impl AsRef<str>, path: &str) -> Self {
        Self { route: Some((method.as_ref().to_owned(), path.to_owned())), ..Self::job() }
    }

    /// The doubt that a crash left of a job.
    pub fn job() -> Self {
        let attempt = TestAttempt::new().earlier_run_in_doubt();
        Self { attempt, route: None, label: None, mode: Mode::Plain }
    }

    /// The client's or the job's key. A [`TestAttempt`] with the same key has the same downstream ids.
    pub fn key(self, key: &str) -> Self {
        Self { attempt: self.attempt.key(key), ..self }
    }

    /// What the layer's `label` function found.
    pub fn label(self, label: &str) -> Self {
        Self { label: Some(label.to_owned()), ..self }
    }

    /// The submit is resumable, even if it has recorded no step. Any step implies this.
    pub fn resumable(self) -> Self {
        Self { mode: Mode::Steps, ..self }
    }

    /// The run finished this step with `value`.
    pub fn finished_step<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Self {
        Self { attempt: self.attempt.finished_step(name, value), ..self }.resumable()
    }

    /// The run crashed inside this step, which may have taken effect.
    pub fn open_step(self, name: &str) -> Self {
        Self { attempt: self.attempt.open_step(name), ..self }.resumable()
    }

    /// Keeps the record in `store`, as [`TestAttempt::store`] does. Transaction steps need it.
    pub fn store(self, store: impl Store) -> Self {
        Self { attempt: self.attempt.store(store), ..self }
    }

    /// Makes the doubt.
    ///
    /// # Errors
    ///
    /// If no real submit could have these steps, or the store fails.
    pub async fn build(self) -> Result<Doubt, TestError> {
        let route = self.route.as_ref().map(|(method, path)| (&**method, &**path));
        let (context, found) = self.attempt.run(self.mode, route, self.label.as_deref()).await?;
        Ok(Doubt::new(context.lease.id, &found, Some(&context)))
    }
}

fn check(past: &Past) -> Result<(), TestError> {
    let finished = past.finished.iter().map(|(name, value)| (name, value.len()));
    let (mut names, mut bytes) = (HashSet::new(), 0);
    for (name, length) in finished.chain(past.open.iter().map(|name| (name, 0))) {
        bytes += length;
        let problem = match names.insert(name) {
            false => "is given twice",
            _ if !(1..=MAX_STEP_NAME).contains(&name.len()) => "needs a name of 1 to 128 bytes",
            _ if names.len() > MAX_STEPS => "is past the limit of 64 steps",
            _ if bytes > MAX_VALUES => "takes the steps' values past 64 KiB",
            true => continue,
        };
        return Err(bad_step(name, problem));
    }
    Ok(())
}

fn bad_step(name: &str, problem: &'static str) -> TestError {
    TestError::BadStep { step: name.to_owned(), problem }
}

impl fmt::Debug for TestAttempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestAttempt").field("key", &self.key).finish_non_exhaustive()
    }
}
