//! Setting a [`OnceLayer`] up.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;

use super::layer::{OnceInner, OnceLayer};
use super::options::{Identity, OnDuplicate, OnStoreError, Options};
use crate::engine::{Kind, limit_settings};
use crate::guard::http_settings;
use crate::records::record_settings;
use crate::store::Store;
use crate::{BoxError, ConfigError, Doubt, Payload, Resolution, Scope};

/// The settings of a [`OnceLayer`] on a store of type `S`.
#[must_use]
pub struct OnceBuilder<S = ()> {
    store: PhantomData<fn() -> S>,
    options: Options,
    mistake: Option<ConfigError>,
}

impl OnceLayer {
    /// Starts with the default settings.
    pub fn builder<S: Store>(store: S, scope: Scope) -> OnceBuilder<S> {
        let options = Options::new(Arc::new(store), scope);
        OnceBuilder { store: PhantomData, options, mistake: None }
    }

    /// Starts from this layer's settings and store, for another route. Calling `drain` on either
    /// layer waits for both.
    ///
    /// The transactional mode carries over too, so call `non_transactional` for a route whose
    /// effect is outside the database. The reconciler, `resumable`, `skip` and `skip_path` do not
    /// carry over, because they apply only to this layer's own routes.
    pub fn to_builder(&self) -> OnceBuilder {
        let options = self.0.options.for_another_route();
        OnceBuilder { store: PhantomData, options, mistake: None }
    }
}

impl<S> OnceBuilder<S> {
    /// How a submit is recognised. The default is [`Identity::KeyOrContent`].
    pub fn identity(mut self, identity: Identity) -> Self {
        self.options.identity = identity;
        self
    }

    /// The one header that carries the key.
    ///
    /// The default is `Idempotency-Key`. A request without that header may use `X-Idempotency-Key`,
    /// except under [`Identity::KeyIfPresent`].
    pub fn key_header(mut self, name: impl TryInto<HeaderName, Error: Into<http::Error>>) -> Self {
        self.options.key_header = self.header_name("key_header", name);
        self.options.key_from = None;
        self
    }

    /// Finds the key in the head or the body, instead of in the header.
    ///
    /// ```
    /// # use tower_once::{OnceLayer, Scope, store::MemoryStore};
    /// # let builder = OnceLayer::builder(MemoryStore::new(), Scope::shared());
    /// let builder = builder.key_from(|_head, body| {
    ///     let order: serde_json::Value = serde_json::from_slice(body).ok()?;
    ///     Some(order["reference"].as_str()?.to_owned())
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

    /// Makes a header part of the payload, such as one that names the target account or the API
    /// version. Call it once for each header.
    ///
    /// A key that comes again with another value is `key-reused`, and a request with no key is a
    /// new one. With [`Payload::Ignore`] only these headers are compared.
    pub fn compare_header(
        mut self,
        name: impl TryInto<HeaderName, Error: Into<http::Error>>,
    ) -> Self {
        let name = self.header_name("compare_header", name);
        let headers = &mut self.options.compared_headers;
        headers.extend(name);
        headers.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        headers.dedup();
        self
    }

    /// Lets a submit be replayed or resumed under any host name. Use it for one service that has
    /// several names.
    ///
    /// By default, a repeat under another name than the first request's is refused, since it may be
    /// another tenant's. If the names are tenants, use [`Scope::host`] instead.
    pub fn any_host(mut self) -> Self {
        self.options.is_host_bound = false;
        self
    }

    /// How long a key's or token's record is kept once it is settled. The default is 24 hours.
    pub fn retention(mut self, retention: Duration) -> Self {
        self.options.setup.retention = retention;
        self
    }

    /// How long a request with no key is remembered. The default is 10 seconds.
    pub fn window(mut self, window: Duration) -> Self {
        self.options.window = window;
        self
    }

    /// How long an issued token stays valid. The default is 30 minutes.
    pub fn token_lifetime(mut self, lifetime: Duration) -> Self {
        self.options.token_lifetime = lifetime;
        self
    }

    /// How long a duplicate waits for the first to finish before it is refused as `in-flight`.
    /// The default is 10 seconds, and zero with a key or [`OnDuplicate::Reject`].
    pub fn wait(mut self, wait: Duration) -> Self {
        self.options.setup.wait = Some(wait);
        self
    }

    /// What a duplicate of a finished submit gets. The default is [`OnDuplicate::Replay`].
    pub fn on_duplicate(mut self, on_duplicate: OnDuplicate) -> Self {
        self.options.on_duplicate = on_duplicate;
        self
    }

    /// The error statuses that are stored and replayed for an idempotency key, as a success is. The
    /// default is 402, 409, 410 and 422. After any other 4xx that had no effect, a retry runs the
    /// handler.
    ///
    /// axum's `Json` rejects a body with 422. With `.final_refusals([402, 409, 410])` the client
    /// can correct that body and keep its key. It does not apply to gRPC statuses.
    pub fn final_refusals(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.options.http.final_refusals = statuses.into_iter().collect();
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

    /// The total size of the request bodies that may wait in memory for their handlers. Layers made
    /// with `to_builder` share this total. The default is 256 MiB, or 16 times `max_request_body`
    /// if that is more.
    ///
    /// Above it, a request is refused at once as `store-unavailable`, which clients retry. Bodies
    /// of up to 16 KiB are not counted, and always pass.
    pub fn max_buffered_bodies(mut self, bytes: usize) -> Self {
        self.options.max_buffered_bodies = Some(bytes);
        self
    }

    /// How long a gRPC call with a key may send nothing before it is refused as `body-unreadable`.
    /// The default is 10 seconds.
    ///
    /// The layer reads the whole request first, so a client that waits for a reply before its next
    /// message would wait forever. Raise this for a slow client stream.
    pub fn max_stream_pause(mut self, pause: Duration) -> Self {
        self.options.max_stream_pause = pause;
        self
    }

    /// The largest response body that is stored. A larger one reaches its client, and duplicates
    /// get the `duplicate` refusal. The default is 1 MiB.
    pub fn max_response_body(mut self, bytes: usize) -> Self {
        self.options.setup.max_answer = bytes;
        self
    }

    /// Stores `Set-Cookie` with the response, so that every replay has it.
    ///
    /// It is off by default, since cookies are often credentials. The second request of a double
    /// click gets the cookies all the same.
    pub fn replay_set_cookie(mut self, allow: bool) -> Self {
        self.options.replay_set_cookie = allow;
        self
    }

    /// Says how to look an effect up, so that a doubt settles itself: on the client's retry, or in
    /// a [`sweep`](crate::OnceLayer::sweep).
    ///
    /// An error means "cannot tell", and the doubt stays. Return an error for any route that your
    /// function does not handle. For example, finding no charge does not prove that a refund had no
    /// effect. Each record stores the reconciler's `name`, and its doubt goes only to a reconciler
    /// with that name. [`to_builder`](crate::OnceLayer::to_builder) does not copy the reconciler.
    ///
    /// `Done` is trusted at once, and `NoEffect` only from a call that began after the
    /// [`grace`](Self::grace). With a reconciler, a run is cancelled when its lease lapses. A
    /// request with no key is never reconciled.
    ///
    /// ```
    /// # use tower_once::{BoxError, Doubt, OnceBuilder, Resolution};
    /// # async fn find_charge(_: &str) -> Result<Option<String>, BoxError> { Ok(None) }
    /// # fn set_up(builder: OnceBuilder) -> OnceBuilder {
    /// builder.reconcile("charges", |doubt: Doubt| async move {
    ///     let (Some("/charges"), Some(id)) = (doubt.path(), doubt.downstream_id()) else {
    ///         return Err("not a charge".into());
    ///     };
    ///     Ok(match find_charge(&id).await? {
    ///         Some(receipt) => Resolution::Done(http::Response::new(receipt.into())),
    ///         None => Resolution::NoEffect,
    ///     })
    /// })
    /// # }
    /// ```
    pub fn reconcile<F>(
        mut self,
        name: &str,
        find: impl Fn(Doubt) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Resolution, BoxError>> + Send + 'static,
    {
        self.options.setup.reconcile(name, find);
        self
    }

    /// Finds what an operator should see beside a doubt, such as a customer number. The label is
    /// cut at 256 bytes and stored with the claim, so keep secrets out of it.
    pub fn label(
        mut self,
        find: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.label = Some(Arc::new(find));
        self
    }

    /// Says that every effect of the handler is inside one of its [`Steps`](crate::Steps), so that
    /// a retry may run it again and carry on where it stopped.
    ///
    /// Each request then needs a key or a token. A handler that succeeds without taking its `Steps`
    /// is in doubt. [`to_builder`](OnceLayer::to_builder) drops this setting.
    pub fn resumable(mut self) -> Self {
        self.options.setup.is_resumable = true;
        self
    }

    /// Undoes `transactional`, which [`to_builder`](OnceLayer::to_builder) carries over. Use it for
    /// a route whose effect is outside the database.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub fn non_transactional(mut self) -> Self {
        self.options.setup.is_transactional = false;
        self
    }

    record_settings!(options.setup);
    limit_settings!(options.setup);
    http_settings!(options.http);

    /// Makes the layer.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, or two contradict each other. The error names the setting.
    pub fn build(self) -> Result<OnceLayer, ConfigError> {
        let Self { options, mistake, .. } = self;
        mistake.map_or_else(|| options.check(), Err)?;
        let records = options.setup.records(Kind::Key, options.keep())?;
        let [contents, tokens] =
            [Kind::Content, Kind::Token].map(|kind| options.keyless_engine(kind));
        Ok(OnceLayer(Arc::new(OnceInner { options, records, contents, tokens })))
    }

    fn header_name(
        &mut self,
        setting: &'static str,
        name: impl TryInto<HeaderName, Error: Into<http::Error>>,
    ) -> Option<HeaderName> {
        let mistake =
            |error: http::Error| ConfigError::new(setting, "is not a header name").caused_by(error);
        name.try_into().map_err(|error| self.mistake = Some(mistake(error.into()))).ok()
    }
}

macro_rules! transactional {
    ($($feature:literal $store:ident),+) => {$(
        #[cfg(feature = $feature)]
        impl OnceBuilder<crate::store::$store> {
            /// Commits each record in the same transaction as the handler's rows, so that a submit
            /// takes effect exactly once and a retry is always safe.
            ///
            /// Needs the store's feature.
            ///
            /// The client gets a success only after the commit. If the handler fails, its rows are
            /// rolled back. A handler that succeeds without taking its transaction is in doubt.
            /// Effects outside the database are not covered, so use [`resumable`](Self::resumable)
            /// for a handler that has both.
            pub fn transactional(mut self) -> Self {
                self.options.setup.is_transactional = true;
                self
            }
        }
    )+};
}

transactional!("mysql" MySqlStore, "postgres" PostgresStore, "sqlite" SqliteStore);

impl<S> fmt::Debug for OnceBuilder<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnceBuilder").finish_non_exhaustive()
    }
}
