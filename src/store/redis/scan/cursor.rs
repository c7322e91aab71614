//! How far a scan has come, and what happens when the servers change under it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::store::StoreError;
use crate::store::redis::failure::refused;

/// How often one scan goes back before it gives up.
const RESTARTS: u8 = 3;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// Stands for the way in which the slots were shared out when the scan began.
    layout: Option<u64>,
    /// The primary being walked, by its place in the order of slots.
    pub(super) shard: usize,
    /// The server that gave `position`, which means nothing to any other.
    server: Option<String>,
    /// The cursor of `SCAN`.
    pub(super) position: u64,
    restarts: u8,
    /// Wanted records that the last page had no room for.
    pub(super) unread: Vec<[u8; 32]>,
    pub(super) is_walked: bool,
}

impl Cursor {
    pub(super) fn decode(bytes: Option<&[u8]>) -> Result<Self, StoreError> {
        match bytes.map(postcard::take_from_bytes) {
            None => Ok(Self::default()),
            Some(Ok((cursor, []))) => Ok(cursor),
            Some(_) => Err(foreign()),
        }
    }

    /// Gives `None` once nothing is left.
    pub(super) fn encode(&self) -> Result<Option<Bytes>, StoreError> {
        if self.is_walked && self.unread.is_empty() {
            return Ok(None);
        }
        postcard::to_stdvec(self).map(|bytes| Some(bytes.into())).map_err(|_| foreign())
    }

    /// Goes back to the first primary if slots have moved, since records can have moved behind it.
    pub(super) fn follow_layout(&mut self, layout: u64) -> Result<(), StoreError> {
        if self.layout.replace(layout).is_some_and(|earlier| earlier != layout) {
            self.shard = 0;
            self.restart()?;
        }
        Ok(())
    }

    /// Takes in that `server` answered with `next`. If another gave the position, it starts over.
    pub(super) fn advance(
        &mut self,
        server: String,
        next: u64,
        shards: usize,
    ) -> Result<(), StoreError> {
        if self.server.as_ref().is_some_and(|earlier| *earlier != server) {
            return self.restart();
        }
        (self.position, self.server) = (next, (next != 0).then_some(server));
        if next == 0 {
            self.shard += 1;
            self.is_walked = self.shard >= shards;
        }
        Ok(())
    }

    fn restart(&mut self) -> Result<(), StoreError> {
        if self.restarts >= RESTARTS {
            return Err(refused("the Redis servers keep changing under the scan; start it again"));
        }
        (self.position, self.server, self.restarts) = (0, None, self.restarts + 1);
        Ok(())
    }
}

pub(super) fn foreign() -> StoreError {
    refused("the cursor does not come from a scan of this Redis store")
}
