//! Runs in a chosen state, for a user's own tests.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::attempt::Attempt;
use super::claim::{Recoverable, Subject};
use super::lease::Lease;
use super::machine::{Ending, Hold, Swap, Verdict, Wish};
use super::notes::Description;
use super::run::Run;
use super::shared::{Engine, Shared};
use super::tasks::Detachable;
use super::terms::{Kind, Limits, Terms};
use crate::store::{Store, StoreError, StoreErrorKind, Write, Written};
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

/// One submit of a test, under a resumable layer with no grace.
pub(crate) struct TestSubmit {
    engine: Arc<Engine>,
    id: RecordId,
    key: Option<String>,
}

impl TestSubmit {
    pub(crate) fn new(store: Arc<dyn Store>, key: Option<String>) -> Self {
        let store_timeout = Duration::from_mins(1);
        let limits = Limits { lease: DAY, max_run: DAY, store_timeout, ..Limits::default() };
        let terms = Terms {
            namespace: "testing".to_owned(),
            resumable: true,
            max_steps: 64,
            max_step_values: 64 << 10,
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

    fn hold(&self) -> Hold {
        let wish = Wish { payload: None, is_sweep: false, covers_other_routes: false };
        Hold::claim(&self.engine.terms, self.id, wish, Description::default(), rand::random(), None)
            .0
    }

    /// A run that comes after `past`, in place of whatever the record holds. Nothing settles it.
    pub(crate) async fn attempt(&self, past: Past, is_lost: bool) -> Result<Attempt, StoreError> {
        let (terms, mut hold) = (&self.engine.terms, self.hold());
        hold.submit.doubtful = past.is_in_doubt;
        for (name, value) in past.finished {
            hold.open_step(terms, &name);
            hold.finish_step(terms, &name, Some(value));
        }
        if let Some(name) = past.open {
            hold.open_step(terms, &name);
        }
        let write = hold.renew(terms).write;
        hold.value = write.value.clone();
        self.overwrite(|_| write.clone()).await?;

        // An attempt is made from a run, and a run would settle its record when it is dropped.
        let lease = || Lease::new(&self.engine, hold.clone(), Instant::now(), None);
        let mut run = Run::new(lease());
        let mut attempt = self.attempt_of(&run);
        run.end(&Ending::Failed);
        let lease = attempt.lease.insert(lease());
        if is_lost {
            lease.lose();
        }
        Ok(attempt)
    }

    /// Claims the record as a request does.
    pub(crate) async fn claim(&self) -> Result<TestRun, StoreError> {
        let (engine, subject) =
            (Arc::clone(&self.engine), Subject { id: self.id, payload: None, outer: None });
        let claim = Detachable::new("testing", &self.engine.shared.tasks, |caller| async move {
            engine.claim(&subject, &Recoverable::default(), &caller, &mut || {}).await
        });
        match claim.await {
            Ok(run) => Ok(TestRun { attempt: self.attempt_of(&run), run }),
            Err(Verdict::Unavailable(error) | Verdict::Withheld(error)) => Err(error),
            Err(_) => Err(refused("the crashed run still holds its record: await every step")),
        }
    }

    /// Lets the lease of a crashed run lapse, without waiting for that.
    pub(crate) async fn lapse(&self) -> Result<(), StoreError> {
        self.overwrite(|value| Write::new(self.id, value, DAY / 2)).await
    }

    /// Writes what `next` makes of the record's value, which is empty if there is none.
    async fn overwrite(&self, next: impl Fn(bytes::Bytes) -> Write) -> Result<(), StoreError> {
        for _ in 0..MAX_TRIES {
            // A database may still be rolling back the crashed run's transaction.
            if !self.engine.probe(self.id).await? {
                let expected = self.engine.read(self.id).await?.map(|found| found.value);
                let write = next(expected.clone().unwrap_or_default());
                if self.engine.write(Swap { expected, write }).await? == Written::Applied {
                    return Ok(());
                }
            }
            sleep(PAUSE).await;
        }
        Err(refused("a transaction still holds the record"))
    }

    fn attempt_of(&self, run: &Run) -> Attempt {
        Attempt::new(Kind::Key, self.id, None, self.key.as_deref(), Some(run))
    }

    /// A transaction that begins by asking the store, and that nothing commits.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn transaction(&self) -> Arc<super::RunTransaction> {
        super::RunTransaction::new(&Lease::new(&self.engine, self.hold(), Instant::now(), None))
    }
}

/// A run that ends as in a crash when it is dropped: with no further write.
pub(crate) struct TestRun {
    run: Run,
    pub(crate) attempt: Attempt,
}

impl TestRun {
    /// Whether the handler's answer would end the submit.
    pub(crate) fn may_finish(&self) -> bool {
        self.run.lease.hold.lock().may_finish()
    }
}

impl Drop for TestRun {
    fn drop(&mut self) {
        self.run.end(&Ending::Failed);
    }
}

fn refused(message: &'static str) -> StoreError {
    StoreError::new(StoreErrorKind::Refused, message)
}
