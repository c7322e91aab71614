//! The readiness check.

use super::OnceLayer;
use crate::engine::Kind;
use crate::store::StoreError;

impl OnceLayer {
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
        self.0.engine(Kind::Key).check().await
    }
}
