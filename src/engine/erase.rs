//! Dropping the answer of a done record.

use bytes::Bytes;

use super::machine::RecordState;
use super::machine::erase::{Erasure, erase};
use super::shared::Engine;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind, Written};

/// A done record hardly ever changes, but it can expire and be run anew.
const MAX_TRIES: usize = 4;

impl Engine {
    /// Gives whether anything was dropped, or else the state of a record that is not settled.
    /// `brief` says how much of an answer stays, if the caller understands it.
    pub(crate) async fn erase(
        &self,
        id: RecordId,
        brief: fn(&Bytes) -> Option<usize>,
    ) -> Result<Result<bool, RecordState>, StoreError> {
        for _ in 0..MAX_TRIES {
            let Some(mut found) = self.read(id).await? else { return Ok(Ok(false)) };
            let state = self.state_of(id, &mut found).await?;
            let swap = match erase(id, &found, state, brief) {
                Erasure::Write(swap) => swap,
                Erasure::Needless => return Ok(Ok(false)),
                Erasure::Unsettled(state) => return Ok(Err(state)),
            };
            let sent = swap.write.value.clone();
            match self.write(swap).await? {
                Written::Applied => {}
                Written::Found(found) if found == sent => {}
                Written::Found(_) | Written::Absent => continue,
            }
            tracing::info!(record_id = %id, "the response was erased");
            return Ok(Ok(true));
        }
        Err(StoreError::new(StoreErrorKind::Uncertain, "the record kept changing"))
    }
}
