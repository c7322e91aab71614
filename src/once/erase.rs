//! Dropping a stored response.

use super::{Jobs, OnceLayer};
use crate::engine::Kind;
pub use crate::response::stored::DoNotStore;
use crate::response::stored::Stored;
use crate::store::StoreError;
use crate::{RecordId, RecordState};

/// A record's response could not be erased.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EraseError {
    /// The record is pending or in doubt, and is unchanged. It may yet get a response, and its
    /// steps and description are needed to finish it. Erase it once it has ended or is resolved.
    #[error("the record cannot be erased while it is {0:?}")]
    Unsettled(RecordState),
    /// The store failed. The response may have been erased all the same.
    #[error("the store failed")]
    Store(#[from] StoreError),
}

impl OnceLayer {
    /// Drops a record's stored response, and keeps the fact that it ran: its status, its payload's
    /// digest and its expiry. Duplicates then get the `duplicate` refusal.
    ///
    /// Returns whether it dropped one. A record that is absent, free or erased already has none.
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
    /// If the record is pending or in doubt, as is one that this layer cannot read, or the store
    /// fails.
    pub async fn erase(&self, id: &RecordId) -> Result<bool, EraseError> {
        let erased = self.0.engine(Kind::Key).erase(*id, Stored::status_length).await?;
        erased.map_err(EraseError::Unsettled)
    }
}

impl Jobs {
    /// Drops a job's stored value, and keeps the fact that it ran. Later deliveries get
    /// [`JobError::Duplicate`](crate::JobError::Duplicate). See [`OnceLayer::erase`].
    ///
    /// # Errors
    ///
    /// If the record is pending or in doubt, or the store fails.
    pub async fn erase(&self, id: &RecordId) -> Result<bool, EraseError> {
        self.once.erase(id).await
    }
}
