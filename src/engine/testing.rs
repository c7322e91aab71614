//! Runs in a chosen state, for a user's own tests.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::attempt::Attempt;
use super::calls::{Engine, Shared};
use super::claim::{Claimant, Subject};
use super::context::{Context, Outer};
use super::downstream::Downstream;
use super::lease::Lease;
use super::machine::{Ending, Found, Hold, Swap, Verdict, Wish};
use super::run::Run;
use super::tasks::Detachable;
use super::terms::{Kind, Limits, Mode, Terms};
use crate::format::Description;
use crate::store::{Store, StoreError, StoreErrorKind, Write};
use crate::{RecordId, digest};

/// No test lasts this long, so no lease needs renewing and no record is left for good.
const DAY: Duration = Duration::from_hours(24);
/// Allows a database ten seconds to notice that a transaction was dropped.
const MAX_TRIES: u32 = 500;
const PAUSE: Duration = Duration::from_millis(20);

/// What earlier runs have left of a submit.
#[derive(Clone, Debug, Default)]
pub(crate) struct Past {
    pub(crate) is_in_doubt: bool,
    /// With their values as JSON.
    pub(crate) finished: Vec<(String, Vec<u8>)>,
    pub(crate) open: Option<String>,
}

/// One submit of a test, under a layer with no grace.
pub(crate) struct TestSubmit {
    engine: Arc<Engine>,
    id: RecordId,
    key: Option<String>,
}

impl TestSubmit {
    pub(crate) fn new(store: Arc<dyn Store>, key: Option<String>, mode: Mode) -> Self {
        let store_timeout = Duration::from_mins(1);
        let limits = Limits { lease: DAY, max_run: DAY, store_timeout, ..Limits::default() };
        let terms = Terms {
            namespace: "testing".to_owned(),
            mode,
            ..Terms::new(Kind::Key, DAY, Duration::ZERO, limits)
        };
        let id = match &key {
            Some(key) => digest::of_fields([b"testing", key.as_bytes()]),
            None => rand::random(),
        };
        Self { engine: Engine::new(Shared::new(store), terms), id: RecordId::from_bytes(id), key }
    }

    pub(crate) fn id(&self) -> RecordId {
        self.id
    }

    /// A run that comes after `past`, in place of whatever the record holds. Nothing settles it.
    /// Also gives the record.
    pub(crate) async fn run_after(
        &self,
        past: Past,
        description: &Description<'_>,
        is_lost: bool,
    ) -> Result<(Context, Found), StoreError> {
        let (terms, owner) = (&self.engine.terms, rand::random());
        let (mut hold, _) = Hold::claim(terms, self.id, Wish::default(), description, owner, None);
        let write = hold.pretend(terms, past.is_in_doubt, past.finished, past.open);
        self.overwrite(|_| write.clone()).await?;
        let downstream = Downstream::new(self.id, Kind::Key, hold.submit());
        let lease = Lease::new(&self.engine, hold, Instant::now(), downstream, self.key.as_deref());
        if is_lost {
            lease.lose();
        }
        let found = Found { time_left: Some(DAY), ..Found::by_write(write.value) };
        Ok((Context::new(lease, Vec::new()), found))
    }

    /// Claims the record as a request does.
    pub(crate) async fn claim(&self) -> Result<TestRun, StoreError> {
        let (engine, id, key) = (Arc::clone(&self.engine), self.id, self.key.clone());
        let claim = Detachable::new("testing", &self.engine.shared.tasks, |caller| async move {
            let (subject, outer) =
                (Subject { key: key.as_deref(), ..Subject::new(id) }, Outer::default());
            let mut claimant =
                Claimant { engine: &engine, subject, reconciler: None, caller: &caller, outer };
            claimant.claim(&mut || {}).await
        });
        match claim.await {
            Ok(run) => Ok(TestRun(run)),
            Err(Verdict::Unavailable(error) | Verdict::Withheld(error)) => Err(error),
            Err(_) => Err(refused("the crashed run still holds its record: await every step")),
        }
    }

    /// Lets the lease of a crashed run lapse, without waiting for that.
    pub(crate) async fn lapse(&self) -> Result<(), StoreError> {
        self.overwrite(|value| Write::new(self.id, value, DAY / 2)).await
    }

    /// Writes what `next` makes of the record's value, which is empty if there is none.
    async fn overwrite(&self, next: impl Fn(Bytes) -> Write) -> Result<(), StoreError> {
        for _ in 0..MAX_TRIES {
            // A database may still be rolling back the crashed run's transaction.
            if !self.engine.probe(self.id).await? {
                let expected = self.engine.read(self.id).await?.map(|found| found.value);
                let write = next(expected.clone().unwrap_or_default());
                if self.engine.try_write(Swap { expected, write }).await? {
                    return Ok(());
                }
            }
            sleep(PAUSE).await;
        }
        Err(refused("a transaction still holds the record"))
    }
}

/// A run that ends as in a crash when it is dropped: with no further write.
pub(crate) struct TestRun(Run);

impl TestRun {
    /// Calls the handler in the run's context. A panic is the test's own.
    pub(crate) async fn call<F: Future>(&self, handler: impl FnOnce(Attempt) -> F) -> F::Output {
        let context = self.0.context();
        context.clone().around(handler(Attempt(context.clone()))).await
    }

    /// Whether the handler's answer would end the submit.
    pub(crate) fn may_finish(&self) -> bool {
        self.0.lease().ask(|hold, _| hold.may_finish())
    }

    pub(crate) fn unmet_step(&self) -> Option<String> {
        self.0.lease().ask(|hold, _| hold.unmet_step().map(str::to_owned))
    }
}

impl Drop for TestRun {
    fn drop(&mut self) {
        self.0.lease().end(&Ending::Failed);
    }
}

fn refused(message: &'static str) -> StoreError {
    StoreError::new(StoreErrorKind::Refused, message)
}
