//! An attempt in a chosen state, for calling a handler directly.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::TestError;
use crate::Attempt;
use crate::engine::testing::{Past, TestSubmit};
use crate::store::{MemoryStore, Store};

const MAX_NAME: usize = 128;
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
        self.mistake.map_or_else(|| check(&self.past), Err)?;
        let store = self.store.unwrap_or_else(|| Arc::new(MemoryStore::new()));
        Ok(TestSubmit::new(store, self.key).attempt(self.past, self.is_lease_lost).await?)
    }
}

fn check(past: &Past) -> Result<(), TestError> {
    let finished = past.finished.iter().map(|(name, value)| (name, value.len()));
    let (mut names, mut bytes) = (HashSet::new(), 0);
    for (name, length) in finished.chain(past.open.iter().map(|name| (name, 0))) {
        bytes += length;
        let problem = match names.insert(name) {
            false => "is given twice",
            _ if !(1..=MAX_NAME).contains(&name.len()) => "needs a name of 1 to 128 bytes",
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
