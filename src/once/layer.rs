//! The layer itself, and what can be done with its records.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use http::request::Parts;

use super::options::Options;
use super::token::Token;
use crate::engine::{Engine, Kind, machine};
use crate::records::Records;
use crate::request::key;
use crate::store::StoreError;
use crate::{
    Doubt, Doubts, EraseError, Inspection, RecordId, Rejection, Resolution, ResolveError, Sweep,
};

/// Runs the handler once for each submit, and answers its duplicates.
///
/// Authentication must run before this layer, so that its [`Scope`](crate::Scope) can find the
/// user. It is cheap to clone.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_once::{OnceLayer, Scope, store::MemoryStore};
///
/// # #[derive(Clone)] struct User(u64);
/// let user = Scope::extension(|user: &User| user.0);
/// let once = OnceLayer::builder(MemoryStore::new(), user).build()?;
/// let app: Router = Router::new().route("/orders", post(|| async { "ordered" })).layer(once);
/// # Ok::<(), tower_once::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct OnceLayer(pub(super) Arc<OnceInner>);

pub(super) struct OnceInner {
    pub(super) options: Options,
    /// Its engine is the one for requests with a key.
    pub(super) records: Records,
    pub(super) contents: Arc<Engine>,
    pub(super) tokens: Arc<Engine>,
}

impl OnceInner {
    pub(super) fn engine(&self, kind: Kind) -> &Arc<Engine> {
        match kind {
            Kind::Content => &self.contents,
            Kind::Token => &self.tokens,
            _ => &self.records.engine,
        }
    }
}

impl OnceLayer {
    /// The same layer, but with axum's `Body` as the type of both requests and responses. Use it
    /// with `option_layer`, or beside `from_fn` in a `ServiceBuilder`.
    ///
    /// Needs the feature `axum`.
    #[cfg(feature = "axum")]
    pub fn axum(&self) -> crate::AxumLayer<Self> {
        crate::guard::axum::AxumLayer(self.clone())
    }

    /// Stores a new token for the user that the layer's scope finds in `head`.
    ///
    /// It lets one submit through a layer with [`Identity::Token`](crate::Identity::Token) and the
    /// same store, namespace and scope. A user can hold many, one for each tab.
    ///
    /// # Errors
    ///
    /// `scope-missing` or `store-unavailable`. With axum the rejection is a response.
    pub async fn issue_token(&self, head: &Parts) -> Result<Token, Rejection> {
        let (options, token) = (&self.0.options, Token::random());
        let user = options.http.scope.find(head)?;
        let id =
            user.record_id(&options.setup.namespace, Kind::Token, &[token.as_str().as_bytes()]);
        // The id is new and random, so whatever is found is a copy of this very write.
        let issued =
            self.0.tokens.write(machine::issue(id, rand::random(), options.token_lifetime));
        issued.await.map(|_| token).map_err(Rejection::unavailable)
    }

    /// A readiness check: `Ok` only if a new submit could be claimed now.
    ///
    /// It makes a claim of its own and deletes it. That claim has a random id, so on a Redis
    /// Cluster each call tries one primary.
    ///
    /// ```
    /// use http::StatusCode;
    ///
    /// async fn ready(once: &tower_once::OnceLayer) -> StatusCode {
    ///     once.check().await.map_or(StatusCode::SERVICE_UNAVAILABLE, |()| StatusCode::OK)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the store is down, slow, full or read-only, or the layer is at `max_detached`.
    pub async fn check(&self) -> Result<(), StoreError> {
        self.0.records.engine.check().await
    }

    /// Waits until every run has ended and its record is written, including runs whose clients have
    /// left. It cancels any reconciler lookup that is still waiting.
    ///
    /// Call it after the server's graceful shutdown. It can take as long as `max_run`, plus five
    /// minutes if the store is down, so give it a timeout.
    pub async fn drain(&self) {
        self.0.records.engine.shared.tasks.drain().await;
    }

    /// The record of the request that `user` sent with this method, path and key, for
    /// [`inspect`](Self::inspect) and [`resolve`](Self::resolve). It does not call the store.
    ///
    /// `user` lists one id for each part of the [`Scope`](crate::Scope), in order, and ends with
    /// the part that found the user. Write `""` for a part that found nobody. Leave out
    /// `Scope::shared()`.
    ///
    /// | Scope | `user` |
    /// |---|---|
    /// | `user` | `&["42"]` |
    /// | `Scope::host().and(user)` | `&["a.example", "42"]` |
    /// | `user.or(cookie)` | `&["42"]`, or `&["", "a1b2"]` for a visitor |
    /// | `Scope::shared()` | `&[]` |
    ///
    /// `path` is the whole path as it was sent, and a query after it is ignored. With
    /// [`Identity::Token`](crate::Identity::Token) the key is the token.
    ///
    /// ```
    /// # use tower_once::{BoxError, OnceLayer};
    /// # async fn support(once: OnceLayer) -> Result<(), BoxError> {
    /// let id = once.record_id(&["42"], &http::Method::POST, "/payments", "5f0c2a9e")?;
    /// println!("{:?}", once.inspect(&id).await?.state);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `scope-missing` if `user` does not fit the scope, and `key-invalid` for a malformed key.
    pub fn record_id(
        &self,
        user: &[&str],
        method: &Method,
        path: &str,
        key: &str,
    ) -> Result<RecordId, Rejection> {
        let options = &self.0.options;
        let user = options.http.scope.named(user)?;
        let key = match options.key_from {
            Some(_) => key::check(key.into())?,
            None => key::from_text(key)?,
        };
        Ok(options.record_id(&user, method, path, key.as_bytes()))
    }

    /// Looks at a record, such as one that an `in-doubt` refusal names.
    ///
    /// # Errors
    ///
    /// If the store fails.
    pub async fn inspect(&self, id: &RecordId) -> Result<Inspection, StoreError> {
        self.0.records.inspect(*id).await
    }

    /// Lists the doubts in this layer's namespace, in no particular order. That includes doubts
    /// left by crashes. A record that cannot be read has no known namespace, so it is listed in all
    /// of them.
    ///
    /// It reads the whole store, a page at a time, and may give a doubt twice. A store with no
    /// [`scan`](crate::store::Store::scan) gives an error of the kind `Unsupported`.
    ///
    /// ```
    /// # async fn list(once: tower_once::OnceLayer) -> Result<(), tower_once::BoxError> {
    /// use futures_util::TryStreamExt;
    ///
    /// let mut doubts = once.doubts();
    /// while let Some(doubt) = doubts.try_next().await? {
    ///     println!("{}", serde_json::to_string(&doubt)?);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn doubts(&self) -> Doubts {
        self.0.records.doubts()
    }

    /// Settles the doubt that a record holds now. Prefer [`resolve_doubt`](Self::resolve_doubt),
    /// which also checks that no other run has begun since you read the doubt.
    ///
    /// # Errors
    ///
    /// If the record is not in doubt, the response is larger than `max_response_body`, the
    /// resolution would change nothing, or the store fails. `NoEffect` is also refused within the
    /// [`grace`](crate::OnceBuilder::grace), and for a record that cannot be read here. `Done` is
    /// refused for a job's record, which takes a value through [`Jobs`](crate::Jobs).
    pub async fn resolve(&self, id: &RecordId, resolution: Resolution) -> Result<(), ResolveError> {
        self.0.records.resolve(*id, None, resolution).await
    }

    /// Settles a doubt, provided that no other run has begun since it was read.
    ///
    /// # Errors
    ///
    /// As [`resolve`](Self::resolve), and if another run has begun.
    pub async fn resolve_doubt(
        &self,
        doubt: &Doubt,
        resolution: Resolution,
    ) -> Result<(), ResolveError> {
        self.0.records.resolve(doubt.record_id(), Some(doubt), resolution).await
    }

    /// Drops a record's stored response, and keeps the fact that it ran: its status, its payload's
    /// digest and its expiry. Duplicates then get the `duplicate` refusal.
    ///
    /// Returns whether there was a response to drop. An absent, free or already erased record has
    /// none.
    ///
    /// ```
    /// # use tower_once::{BoxError, OnceLayer};
    /// # async fn forget(once: OnceLayer) -> Result<(), BoxError> {
    /// let id = once.record_id(&["42"], &http::Method::POST, "/cards", "5f0c2a9e")?;
    /// once.erase(&id).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// If the record is pending, is in doubt or cannot be read, or if the store fails.
    pub async fn erase(&self, id: &RecordId) -> Result<bool, EraseError> {
        self.0.records.erase(*id).await
    }

    /// Goes through the namespace's doubts once, and hands this layer's to its reconciler, 16 at a
    /// time. It also warns of doubts that need an operator or are about to expire, and sets the
    /// metrics for doubts.
    ///
    /// # Errors
    ///
    /// If the store cannot be read to its end. What was settled until then stays settled.
    pub async fn sweep(&self) -> Result<Sweep, StoreError> {
        self.0.records.sweep().await
    }

    /// Sweeps forever, with this pause between sweeps. Spawn it on every instance: they take turns.
    ///
    /// ```
    /// # fn start(once: tower_once::OnceLayer) {
    /// tokio::spawn(once.sweep_every(std::time::Duration::from_secs(60)));
    /// # }
    /// ```
    pub fn sweep_every(&self, pause: Duration) -> impl Future<Output = ()> + Send + use<> {
        self.0.records.clone().sweep_every(pause)
    }
}

impl fmt::Debug for OnceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.0.options;
        f.debug_struct("OnceLayer")
            .field("namespace", &options.setup.namespace)
            .field("scope", &options.http.scope)
            .field("identity", &options.identity)
            .finish_non_exhaustive()
    }
}
