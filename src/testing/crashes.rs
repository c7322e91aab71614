//! Crashing a resumable handler at every step, and resuming it.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::error::TestError;
use crate::Attempt;
use crate::engine::Mode;
use crate::engine::testing::TestSubmit;
use crate::steps::tripwire::Tripwire;
use crate::store::{MemoryStore, Store};

/// Gives a [`Crash`] for each place at which a resumable handler can die: before and after each
/// step's effect, after each step is recorded, and before the answer is stored.
///
/// Count the effects after each. One that is outside the steps happens twice, and so does one whose
/// `check` misses it or whose service does not know a repeatable step's id again. No real time
/// passes for the lease or the grace.
///
/// ```
/// # use std::sync::Mutex;
/// # use tower_once::{BoxError, StepError, Steps};
/// # #[derive(Default)]
/// # struct FakeBank(Mutex<Vec<String>>);
/// # impl FakeBank {
/// #     async fn find(&self, id: String) -> Result<Option<()>, BoxError> {
/// #         Ok(self.0.lock().unwrap().contains(&id).then_some(()))
/// #     }
/// #     async fn charge(&self, id: String) -> Result<(), BoxError> {
/// #         Ok(self.0.lock().unwrap().push(id))
/// #     }
/// #     fn charges(&self) -> usize { self.0.lock().unwrap().len() }
/// # }
/// async fn pay(steps: Steps, bank: &FakeBank) -> Result<(), StepError> {
///     steps.step("charge").check(|id| bank.find(id)).run(|id| bank.charge(id)).await
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), BoxError> {
/// for crash in tower_once::testing::crashes() {
///     let bank = FakeBank::default();
///     crash.run(|attempt| pay(attempt.steps(), &bank)).await??;
///     assert_eq!(bank.charges(), 1, "after {crash}");
/// }
/// # Ok(())
/// # }
/// ```
pub fn crashes() -> Crashes {
    crashes_on(MemoryStore::new())
}

/// As [`crashes`], with the records in `store`. Transaction steps need a SQL store on the test's
/// database, where they really commit. The records expire within two days.
pub fn crashes_on(store: impl Store) -> Crashes {
    Crashes { store: Arc::new(store), given: 0, last: None }
}

/// The iterator of [`crashes`]. It learns of the places as the handler reaches them.
///
/// # Panics
///
/// If a crash is not [run](Crash::run) before the next is asked for, since that would prove nothing.
#[must_use = "nothing is tested unless each crash is run"]
pub struct Crashes {
    store: Arc<dyn Store>,
    given: usize,
    last: Option<Arc<OnceLock<CrashPlace>>>,
}

#[derive(Debug)]
enum CrashPlace {
    InSteps(String),
    /// The handler returned before it had passed that many places.
    End,
}

impl Iterator for Crashes {
    type Item = Crash;

    fn next(&mut self) -> Option<Crash> {
        match self.last.as_ref().map(|last| last.get()) {
            Some(Some(CrashPlace::End)) => return None,
            Some(None) => panic!("await `Crash::run` for each crash before you take the next"),
            Some(Some(CrashPlace::InSteps(_))) | None => {}
        }
        let place = Arc::clone(self.last.insert(Arc::default()));
        self.given += 1;
        Some(Crash { store: Arc::clone(&self.store), places_to_pass: self.given - 1, place })
    }
}

/// One place at which a handler dies. Once it has been run, it displays as that place.
pub struct Crash {
    store: Arc<dyn Store>,
    places_to_pass: usize,
    place: Arc<OnceLock<CrashPlace>>,
}

impl Crash {
    /// Calls `handler` for a new submit and drops it at this place. Then calls it again as a retry
    /// would, and gives what that returns. The steps have the default limits.
    ///
    /// # Errors
    ///
    /// If the second call leaves the submit unfinished, as after a crash inside a step that has
    /// neither `check` nor `repeatable`, or if the store fails.
    pub async fn run<F: Future>(
        &self,
        mut handler: impl FnMut(Attempt) -> F,
    ) -> Result<F::Output, TestError> {
        let submit = self.crash(&mut handler).await?;
        self.resume(&submit, handler).await
    }

    /// As [`run`](Self::run), with a deploy between the crash and the retry. `old` is the version
    /// of the handler that crashes, and `new` is the version that resumes the submit.
    ///
    /// # Errors
    ///
    /// As [`run`](Self::run), such as when `new` has a step that is not marked as
    /// [`added`](crate::Step::added), or lacks one that it does not [`retire`](crate::Steps::retire).
    pub async fn run_across_deploy<Old: Future, New: Future>(
        &self,
        old: impl FnOnce(Attempt) -> Old,
        new: impl FnOnce(Attempt) -> New,
    ) -> Result<New::Output, TestError> {
        let submit = self.crash(old).await?;
        self.resume(&submit, new).await
    }

    async fn crash<F: Future>(
        &self,
        handler: impl FnOnce(Attempt) -> F,
    ) -> Result<TestSubmit, TestError> {
        let key = hex::encode(rand::random::<[u8; 16]>());
        let submit = TestSubmit::new(Arc::clone(&self.store), Some(key), Mode::Steps);
        let run = submit.claim().await?;
        let (wire, tripped) = Tripwire::set(submit.id(), self.places_to_pass);
        let place = tokio::select! {
            biased;
            Ok(place) = tripped => CrashPlace::InSteps(place),
            _ = run.call(handler) => CrashPlace::End,
        };
        self.place.get_or_init(|| place);
        drop((run, wire));
        submit.lapse().await?;
        Ok(submit)
    }

    async fn resume<F: Future>(
        &self,
        submit: &TestSubmit,
        handler: impl FnOnce(Attempt) -> F,
    ) -> Result<F::Output, TestError> {
        let (run, (wire, _)) = (submit.claim().await?, Tripwire::set(submit.id(), usize::MAX));
        let output = run.call(handler).await;
        if run.may_finish() {
            return Ok(output);
        }
        let reason = wire.first_error().unwrap_or_else(|| match run.unmet_step() {
            Some(step) => format!("it returned without meeting the recorded step {step:?}"),
            None => "it returned with a step under way".to_owned(),
        });
        Err(TestError::Unfinished { crash: self.to_string(), reason })
    }
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.place.get() {
            Some(CrashPlace::InSteps(place)) => write!(f, "a crash {place}"),
            Some(CrashPlace::End) => f.write_str("a crash before the answer was stored"),
            None => f.write_str("a crash that has not been run"),
        }
    }
}

impl fmt::Debug for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Crash").field("place", &self.place.get()).finish_non_exhaustive()
    }
}

impl fmt::Debug for Crashes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Crashes").field("given", &self.given).finish_non_exhaustive()
    }
}
