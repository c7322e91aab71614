//! The layer itself.

use std::fmt;
use std::sync::Arc;

use tower_layer::Layer;

use super::{LockBuilder, LockService};
use crate::Scope;
use crate::engine::{Engine, Shared};
use crate::guard::Settings;
use crate::store::{LockStore, StoreError};

/// Lets one request of a user at a time into the routes that share its name, whatever the payload.
///
/// Put it inside a [`OnceLayer`](crate::OnceLayer), so that a replay skips the lock. Safe methods
/// pass untouched. A holder that is paused past its lease can overlap the next, so guard balances
/// with a transaction or a version check as well.
///
/// ```
/// use std::time::Duration;
///
/// use axum::{Router, routing::post};
/// use tower_once::{LockLayer, Scope, store::MemoryStore};
///
/// /// Your authentication, outside the layer, puts this in the request's extensions.
/// #[derive(Clone)]
/// struct User(u64);
///
/// let lock = LockLayer::builder(MemoryStore::new(), Scope::extension(|user: &User| user.0))
///     .name("withdraw")
///     .by_user_id()
///     .cooldown(Duration::from_secs(30))
///     .build()?;
/// let app: Router = Router::new().route("/withdrawals", post(|| async { "paid" })).layer(lock);
/// # Ok::<(), tower_once::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct LockLayer(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) options: LockBuilder,
    pub(super) engine: Arc<Engine>,
}

impl LockLayer {
    /// Starts with the default settings: no waiting and no cooldown.
    pub fn builder(store: impl LockStore, scope: Scope) -> LockBuilder {
        LockBuilder::new(Shared::new(store.into_store()), Settings::new(scope))
    }

    /// Starts from this layer's settings and store, for another route. The two share `drain`.
    pub fn to_builder(&self) -> LockBuilder {
        let mut builder = self.0.options.clone();
        builder.settings.skipped_paths.clear();
        builder
    }

    /// Waits until every holder has ended and released its lock. See
    /// [`OnceLayer::drain`](crate::OnceLayer::drain).
    pub async fn drain(&self) {
        self.0.engine.shared.tasks.drain().await;
    }

    /// A readiness check: `Ok` only if a free lock could be taken now.
    ///
    /// # Errors
    ///
    /// As [`OnceLayer::check`](crate::OnceLayer::check).
    pub async fn check(&self) -> Result<(), StoreError> {
        self.0.engine.check().await
    }

    /// The same layer with axum's `Body` on both sides, which `from_fn` in a `ServiceBuilder` and
    /// `option_layer` need.
    ///
    /// Needs the feature `axum`.
    #[cfg(feature = "axum")]
    pub fn axum(&self) -> crate::AxumLayer<Self> {
        crate::guard::axum::AxumLayer(self.clone())
    }
}

impl<S> Layer<S> for LockLayer {
    type Service = LockService<S>;

    fn layer(&self, inner: S) -> LockService<S> {
        LockService { layer: self.clone(), inner }
    }
}

impl fmt::Debug for LockLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LockLayer").field("name", &self.0.options.name).finish_non_exhaustive()
    }
}
