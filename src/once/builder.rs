//! Setting a [`OnceLayer`] up.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;

use super::options::Options;
use super::{Identity, OnDuplicate, OnStoreError, OnceLayer};
use crate::engine::{FOREVER, Shared};
use crate::guard::{http_settings, limit_settings};
use crate::{ConfigError, OnDoubt, Payload};

/// The settings of a [`OnceLayer`] on a store of type `S`.
#[must_use]
pub struct OnceBuilder<S = ()> {
    store: PhantomData<fn() -> S>,
    pub(super) shared: Arc<Shared>,
    pub(super) options: Options,
    bad_header: Option<http::Error>,
}

impl<S> OnceBuilder<S> {
    pub(super) fn new(shared: Arc<Shared>, mut options: Options) -> Self {
        // A layer for one route is often built from the layer that skips that route.
        options.settings.skipped_paths.clear();
        Self { store: PhantomData, shared, options, bad_header: None }
    }

    /// How a submit is recognised. The default is [`Identity::KeyOrContent`].
    pub fn identity(mut self, identity: Identity) -> Self {
        self.options.identity = identity;
        self
    }

    /// The header that carries the key. The default is `Idempotency-Key`.
    pub fn key_header(mut self, name: impl TryInto<HeaderName, Error: Into<http::Error>>) -> Self {
        match name.try_into() {
            Ok(name) => self.options.key_header = name,
            Err(error) => self.bad_header = Some(error.into()),
        }
        self.options.key_from = None;
        self
    }

    /// Finds the key in the head or the body, instead of in the header.
    ///
    /// ```
    /// # use tower_once::{OnceLayer, Scope, store::MemoryStore};
    /// # let builder = OnceLayer::builder(MemoryStore::new(), Scope::shared());
    /// let builder = builder.key_from(|_head, body| {
    ///     let event: serde_json::Value = serde_json::from_slice(body).ok()?;
    ///     Some(event["id"].as_str()?.to_owned())
    /// });
    /// ```
    pub fn key_from(
        mut self,
        find: impl Fn(&Parts, &[u8]) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.key_from = Some(Arc::new(find));
        self
    }

    /// How payloads are compared. The default is [`Payload::Canonical`].
    pub fn payload(mut self, payload: Payload) -> Self {
        self.options.payload = payload;
        self
    }

    /// How long a key's or token's record is kept once settled. The default is 24 h.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.options.retention = retention;
        self.options.recovery.is_retention_set = true;
        self
    }

    /// Keeps keys for good (1,000 years). Meant for the SQL stores, which grow on disk.
    pub fn retain_forever(self) -> Self {
        self.retention(FOREVER)
    }

    /// How long a request known only by its content is remembered. The default is 10 s.
    pub fn window(mut self, window: Duration) -> Self {
        self.options.window = window;
        self
    }

    /// How long an issued token stays valid. The default is 30 min.
    pub fn token_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.token_lifetime = lifetime;
        self
    }

    /// How long a duplicate waits for the first to finish before it is refused as `in-flight`.
    /// The default is 10 s, and zero with a key or [`OnDuplicate::Reject`].
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.wait = Some(wait);
        self
    }

    /// What a duplicate of a finished submit gets. The default is [`OnDuplicate::Replay`].
    pub fn on_duplicate(mut self, on_duplicate: OnDuplicate) -> Self {
        self.options.on_duplicate = on_duplicate;
        self
    }

    /// What a retry gets after a run that may have taken effect. The default is
    /// [`OnDoubt::Refuse`].
    pub fn on_doubt(mut self, on_doubt: OnDoubt) -> Self {
        self.options.on_doubt = on_doubt;
        self
    }

    /// The statuses by which a handler refuses a key for good, so that its retries get the same
    /// refusal. The default is 402, 409, 410 and 422. After another refusal the key can run again.
    ///
    /// axum's `Json` rejects a body with 422. With `.final_refusals([402, 409, 410])` the client
    /// can correct that body and keep its key. It does not apply to gRPC statuses.
    pub fn final_refusals(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.options.settings.final_refusals = statuses.into_iter().collect();
        self
    }

    /// What a request gets when the store fails. The default is [`OnStoreError::Refuse`].
    pub fn on_store_error(mut self, on_store_error: OnStoreError) -> Self {
        self.options.on_store_error = on_store_error;
        self
    }

    /// The largest request body that is buffered; larger ones are refused. The default is 2 MiB.
    pub fn max_request_body(mut self, bytes: usize) -> Self {
        self.options.max_request_body = bytes;
        self
    }

    /// The largest response body that is stored. A larger one reaches its client, and duplicates
    /// get the `duplicate` refusal. The default is 1 MiB.
    pub fn max_response_body(mut self, bytes: usize) -> Self {
        self.options.max_response_body = bytes;
        self
    }

    /// Stores and replays `Set-Cookie`. It is off by default, since cookies are often credentials.
    pub fn replay_set_cookie(mut self, allow: bool) -> Self {
        self.options.replay_set_cookie = allow;
        self
    }

    limit_settings!(options.settings);
    http_settings!(options.settings);

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or two contradict each other. The error names the setting.
    pub fn build(self) -> Result<OnceLayer, ConfigError> {
        if let Some(error) = self.bad_header {
            return Err(ConfigError::new("key_header", "is not a header name").caused_by(error));
        }
        self.options.check()?;
        Ok(OnceLayer::new(self.shared, self.options))
    }
}

impl<S> fmt::Debug for OnceBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnceBuilder").finish_non_exhaustive()
    }
}
