//! A login that the application supplies, and can change while the store runs.

use std::fmt;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::Cmd;
use tokio::time::timeout;

use super::failure::{refused, refused_by};
use crate::BoxError;
use crate::store::StoreError;
use crate::sync::Mutex;

/// How long one answer serves every connection, so that an outage does not flood a token service.
const REUSE: Duration = Duration::from_secs(1);
/// The time allowed for the application's function.
const PATIENCE: Duration = Duration::from_secs(10);

/// A user and a password or token, for [`credentials`](super::RedisStoreBuilder::credentials).
///
/// Needs the feature `redis`. `Debug` leaves the password out.
#[derive(Clone)]
#[must_use]
pub struct RedisCredentials {
    pub(super) user: Option<String>,
    pub(super) password: String,
    pub(super) refresh_after: Duration,
}

impl RedisCredentials {
    /// Logs in as this user.
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..Self::password(password) }
    }

    /// Logs in as the server's default user.
    pub fn password(password: impl Into<String>) -> Self {
        Self { user: None, password: password.into(), refresh_after: Duration::from_secs(60) }
    }

    /// Sets how soon the store asks for credentials again. The default is a minute, and the
    /// minimum is a second.
    pub fn refresh_after(self, time: Duration) -> Self {
        Self { refresh_after: time.max(REUSE), ..self }
    }

    pub(super) fn is_same_login(&self, other: &Self) -> bool {
        (&self.user, &self.password) == (&other.user, &other.password)
    }

    pub(super) fn auth(&self) -> Cmd {
        redis::cmd("AUTH").arg(&self.user).arg(&self.password).take()
    }
}

impl fmt::Debug for RedisCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisCredentials").field("user", &self.user).finish_non_exhaustive()
    }
}

type Function = dyn Fn() -> BoxFuture<'static, Result<RedisCredentials, BoxError>> + Send + Sync;

/// The application's function, and its last answer.
pub(super) struct CredentialSource {
    function: Box<Function>,
    last: Mutex<Option<(Instant, Result<RedisCredentials, StoreError>)>>,
}

impl CredentialSource {
    pub(super) fn new<F>(function: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCredentials, BoxError>> + Send + 'static,
    {
        Self { function: Box::new(move || function().boxed()), last: Mutex::new(None) }
    }

    /// If the function fails, its last credentials may well still be good, and are given instead.
    pub(super) async fn get(&self) -> Result<RedisCredentials, StoreError> {
        if let Some((_, answer)) = self.last.lock().clone().filter(|(at, _)| at.elapsed() < REUSE) {
            return answer;
        }
        let fresh = self.call().await;
        let mut last = self.last.lock();
        let answer = match (fresh, last.take()) {
            (Err(error), Some((_, Ok(earlier)))) => {
                let error = &error as &dyn std::error::Error;
                tracing::warn!(error, "the previous Redis credentials stay in use");
                Ok(earlier)
            }
            (fresh, _) => fresh,
        };
        *last = Some((Instant::now(), answer.clone()));
        answer
    }

    /// A panic would otherwise end the task that keeps the connection.
    async fn call(&self) -> Result<RedisCredentials, StoreError> {
        let call = std::panic::AssertUnwindSafe(async { (self.function)().await }).catch_unwind();
        match timeout(PATIENCE, call).await {
            Ok(Ok(Ok(credentials))) => Ok(credentials),
            Ok(Ok(Err(error))) => Err(refused_by("the Redis credentials function failed", error)),
            Ok(Err(_)) => Err(refused("the Redis credentials function panicked")),
            Err(_) => Err(refused("the Redis credentials function took too long")),
        }
    }
}
