//! Connections for each Tokio runtime that uses a store.
//!
//! A connection makes progress only while its runtime runs. So none is shared between runtimes, and
//! one that is idle or gone holds up no other.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::{Handle, Id};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout_at};

use super::failure::{refused, refused_by};
use crate::store::StoreError;
use crate::sync::RwLock;

/// The pause after a failed attempt to connect.
const RETRY: Duration = Duration::from_millis(250);

/// A background task that ends with its handle.
pub(super) struct OwnedTask(AbortHandle);

impl OwnedTask {
    pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work).abort_handle())
    }

    /// It ends with its runtime, too.
    fn has_ended(&self) -> bool {
        self.0.is_finished()
    }
}

impl Drop for OwnedTask {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The next item of a stream or a channel, unless the deadline comes first.
pub(super) async fn until<T>(
    deadline: Option<Instant>,
    next: impl Future<Output = Option<T>>,
) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, next).await.ok()?,
        None => next.await,
    }
}

type Connect<T> = dyn Fn() -> BoxFuture<'static, Result<T, StoreError>> + Send + Sync;

pub(super) struct PerRuntime<T> {
    connect: Arc<Connect<T>>,
    locals: RwLock<Vec<RuntimeSlot<T>>>,
}

struct RuntimeSlot<T> {
    runtime: Id,
    attempt: watch::Receiver<ConnectAttempt<T>>,
    /// Lasts for as long as its runtime.
    task: OwnedTask,
}

/// How the latest attempt to connect ended, if one has.
type ConnectAttempt<T> = Option<Result<Arc<T>, StoreError>>;

impl<T: Send + Sync + 'static> PerRuntime<T> {
    /// On each runtime, `connect` is tried until it succeeds.
    pub(super) fn new<F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        Self { connect: Arc::new(move || connect().boxed()), locals: RwLock::default() }
    }

    /// Starts to connect, if a runtime is there.
    pub(super) fn start(&self) {
        if let Ok(runtime) = Handle::try_current() {
            self.attempts(runtime.id());
        }
    }

    /// This runtime's connections. It waits for the first attempt, and for no later one.
    pub(super) async fn get(&self) -> Result<Arc<T>, StoreError> {
        let runtime = Handle::try_current().map(|runtime| runtime.id());
        let runtime =
            runtime.map_err(|error| refused_by("a Redis store needs a Tokio runtime", error))?;
        let latest = find(&self.locals.read(), runtime).and_then(|it| it.attempt.borrow().clone());
        match latest {
            Some(attempt) => attempt,
            None => Box::pin(self.first_attempt(runtime)).await,
        }
    }

    /// The connections of some runtime, to describe the store by.
    pub(super) fn any(&self) -> Option<Arc<T>> {
        self.locals.read().iter().find_map(|local| local.attempt.borrow().clone()?.ok())
    }

    async fn first_attempt(&self, runtime: Id) -> Result<Arc<T>, StoreError> {
        let mut attempts = self.attempts(runtime);
        let attempt = attempts.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        attempt
            .unwrap_or_else(|| Err(refused("the Tokio runtime is ending, or has no timers or I/O")))
    }

    /// Starts to connect on this runtime, unless that has begun.
    fn attempts(&self, runtime: Id) -> watch::Receiver<ConnectAttempt<T>> {
        let mut locals = self.locals.write();
        if let Some(known) = find(&locals, runtime) {
            return known.attempt.clone();
        }
        locals.retain(|local| !local.task.has_ended());
        let (attempts, attempt) = watch::channel(None);
        let task = OwnedTask::spawn(keep_trying(Arc::clone(&self.connect), attempts));
        locals.push(RuntimeSlot { runtime, attempt: attempt.clone(), task });
        attempt
    }
}

/// Tokio can give a new runtime the id of one that has ended.
fn find<T>(locals: &[RuntimeSlot<T>], runtime: Id) -> Option<&RuntimeSlot<T>> {
    locals.iter().find(|local| local.runtime == runtime && !local.task.has_ended())
}

async fn keep_trying<T>(connect: Arc<Connect<T>>, attempts: watch::Sender<ConnectAttempt<T>>) {
    let mut logged = None;
    let connected = loop {
        let error = match connect().await {
            Ok(connected) => break Arc::new(connected),
            Err(error) => error,
        };
        attempts.send_replace(Some(Err(error.clone())));
        // A caller that is given this error and drops the store ends the task here, with no warning.
        sleep(RETRY).await;
        if logged.replace(error.to_string()) != Some(error.to_string()) {
            tracing::warn!(
                error = &error as &dyn Error,
                "cannot use Redis yet, and will try again"
            );
        }
    };
    attempts.send_replace(Some(Ok(connected)));
    // The connections then end with the store, and not only at the next turn of this task.
    drop(attempts);
    std::future::pending().await
}
