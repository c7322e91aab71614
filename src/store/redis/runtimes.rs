//! Connections for each Tokio runtime that uses a store.
//!
//! A connection makes progress only while its runtime runs. So none is shared between runtimes, and
//! one that is idle or gone holds up no other.

use std::error::Error;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::runtime::{Handle, Id};
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::sleep;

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

type Connect<T> = dyn Fn() -> BoxFuture<'static, Result<T, StoreError>> + Send + Sync;

pub(super) struct PerRuntime<T> {
    connect: Arc<Connect<T>>,
    locals: RwLock<Vec<RuntimeSlot<T>>>,
}

struct RuntimeSlot<T> {
    runtime: Id,
    progress: Arc<ConnectProgress<T>>,
    /// Lasts for as long as its runtime.
    task: OwnedTask,
}

struct ConnectProgress<T> {
    connected: OnceLock<Arc<T>>,
    attempt: watch::Receiver<ConnectAttempt<T>>,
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
            self.progress(runtime.id());
        }
    }

    /// This runtime's connections. It waits for the first attempt, and for no later one.
    pub(super) async fn get(&self) -> Result<Arc<T>, StoreError> {
        let runtime = Handle::try_current().map(|runtime| runtime.id());
        let runtime =
            runtime.map_err(|error| refused_by("a Redis store needs a Tokio runtime", error))?;
        let connected =
            find(&self.locals.read(), runtime).and_then(|known| known.connected.get().cloned());
        match connected {
            Some(connected) => Ok(connected),
            None => Box::pin(self.attempted(runtime)).await,
        }
    }

    /// The connections of some runtime, to describe the store by.
    pub(super) fn any(&self) -> Option<Arc<T>> {
        self.locals.read().iter().find_map(|local| local.progress.connected.get().cloned())
    }

    async fn attempted(&self, runtime: Id) -> Result<Arc<T>, StoreError> {
        let mut attempts = self.progress(runtime).attempt.clone();
        let attempt = attempts.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        attempt
            .unwrap_or_else(|| Err(refused("the Tokio runtime is ending, or has no timers or I/O")))
    }

    fn progress(&self, runtime: Id) -> Arc<ConnectProgress<T>> {
        let mut locals = self.locals.write();
        if let Some(known) = find(&locals, runtime) {
            return Arc::clone(known);
        }
        locals.retain(|local| !local.task.has_ended());
        let (attempts, attempt) = watch::channel(None);
        let progress = Arc::new(ConnectProgress { connected: OnceLock::new(), attempt });
        let connect = Arc::clone(&self.connect);
        let task = OwnedTask::spawn(keep_trying(connect, attempts, Arc::clone(&progress)));
        locals.push(RuntimeSlot { runtime, progress: Arc::clone(&progress), task });
        progress
    }
}

/// Tokio can give a new runtime the id of one that has ended.
fn find<T>(locals: &[RuntimeSlot<T>], runtime: Id) -> Option<&Arc<ConnectProgress<T>>> {
    let local = locals.iter().find(|local| local.runtime == runtime && !local.task.has_ended());
    local.map(|local| &local.progress)
}

async fn keep_trying<T>(
    connect: Arc<Connect<T>>,
    attempts: watch::Sender<ConnectAttempt<T>>,
    progress: Arc<ConnectProgress<T>>,
) {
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
    progress.connected.get_or_init(|| Arc::clone(&connected));
    attempts.send_replace(Some(Ok(connected)));
    // The connections then end with the store, and not only at the next turn of this task.
    drop((attempts, progress));
    std::future::pending().await
}
