//! Finding out whether a claim could be made now.

use std::time::Duration;

use super::machine::Swap;
use super::record::{Record, State};
use super::shared::Engine;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind, Write, Written};

/// Makes the probe as large as a claim with its description, so that it finds no room either.
const PADDING: [u8; 512] = [0; 512];

impl Engine {
    /// Claims a random record and deletes it. It is done, so no scan lists it, and if the
    /// deletion is lost it expires within seconds.
    pub(crate) async fn check(&self) -> Result<(), StoreError> {
        if self.shared.tasks.detached() >= self.terms.limits.max_detached {
            let message = "the background work has reached `max_detached`";
            return Err(StoreError::new(StoreErrorKind::Refused, message));
        }
        let id = RecordId::from_bytes(rand::random());
        let record = Record { owner: rand::random(), state: State::Done { payload: None } };
        let value = record.encode(&PADDING);
        let lifetime = self.terms.limits.store_timeout + Duration::from_secs(1);
        let write = Write::claim(id, value.clone(), lifetime);
        match self.write(Swap { expected: None, write }).await? {
            Written::Applied => {}
            // A store that resends can find this very write.
            Written::Found(found) if found == value => {}
            _ => {
                let message = "the store did not take a new record";
                return Err(StoreError::new(StoreErrorKind::Refused, message));
            }
        }
        let write = Write::new(id, record.encode(&[]), Duration::ZERO);
        self.write(Swap { expected: Some(value), write }).await.map(drop)
    }
}
