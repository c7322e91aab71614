//! The layer itself.

use std::fmt;
use std::sync::Arc;

use tower_layer::Layer;

use super::options::Options;
use super::{OnceBuilder, OnceService};
use crate::Scope;
use crate::engine::{Engine, Kind, Reconciler, Shared};
use crate::store::Store;

/// Runs the handler once for each submit, and answers its duplicates.
///
/// Put it inside authentication, which its [`Scope`] needs. It is cheap to clone.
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
pub struct OnceLayer(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) options: Options,
    pub(super) shared: Arc<Shared>,
    pub(super) reconciler: Option<Arc<Reconciler>>,
    keys: Arc<Engine>,
    contents: Arc<Engine>,
    tokens: Arc<Engine>,
}

impl OnceLayer {
    /// Starts with the default settings.
    pub fn builder<S: Store>(store: S, scope: Scope) -> OnceBuilder<S> {
        let store: Arc<dyn Store> = Arc::new(store);
        OnceBuilder::new(Shared::new(Arc::clone(&store)), Options::new(store, scope))
    }

    /// Starts from this layer's settings and store, for another route. The two share `drain`.
    ///
    /// The transactional mode carries over too, and in it a crash frees the key. Call
    /// `non_transactional` for a route whose effect is outside the database. The reconciler and
    /// `resumable` do not carry over, since they speak of this layer's own routes.
    pub fn to_builder(&self) -> OnceBuilder {
        let options = &self.0.options;
        let options = Options { recovery: options.recovery.for_another_route(), ..options.clone() };
        OnceBuilder::new(Arc::clone(&self.0.shared), options)
    }

    /// Waits until every run has ended and its record is written, also where the client has left.
    ///
    /// Call it after the server's graceful shutdown. It can take `max_run` and, if the store is
    /// down, five minutes more, so give it a timeout.
    pub async fn drain(&self) {
        self.0.shared.tasks.drain().await;
    }

    /// The same layer with axum's `Body` on both sides, which `from_fn` in a `ServiceBuilder` and
    /// `option_layer` need.
    ///
    /// Needs the feature `axum`.
    #[cfg(feature = "axum")]
    pub fn axum(&self) -> crate::AxumLayer<Self> {
        crate::guard::axum::AxumLayer(self.clone())
    }

    pub(super) fn new(shared: Arc<Shared>, options: Options) -> Self {
        let [keys, contents, tokens] = [Kind::Key, Kind::Content, Kind::Token]
            .map(|kind| Engine::new(Arc::clone(&shared), options.terms(kind)));
        let reconciler = options.recovery.reconciler(options.keep());
        Self(Arc::new(Inner { options, shared, reconciler, keys, contents, tokens }))
    }
}

impl Inner {
    pub(super) fn engine(&self, kind: Kind) -> &Arc<Engine> {
        match kind {
            Kind::Content => &self.contents,
            Kind::Token => &self.tokens,
            Kind::Key | Kind::Lock => &self.keys,
        }
    }
}

impl<S> Layer<S> for OnceLayer {
    type Service = OnceService<S>;

    fn layer(&self, inner: S) -> OnceService<S> {
        OnceService { layer: self.clone(), inner }
    }
}

impl fmt::Debug for OnceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.0.options;
        f.debug_struct("OnceLayer")
            .field("namespace", &options.settings.namespace)
            .field("scope", &options.settings.scope)
            .field("identity", &options.identity)
            .finish_non_exhaustive()
    }
}
