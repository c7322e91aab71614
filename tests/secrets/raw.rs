//! Records as the store holds them, read and written past the layer.

use std::sync::Arc;

use bytes::Bytes;
use tower_once::store::Entry;
use tower_once::{Jobs, JobsBuilder, RecordId};

use crate::kit::{SECOND, Stores};

pub const CARD: &str = "4111111111111111";

pub async fn entry(stores: &Stores, id: RecordId) -> Entry {
    stores.handles[0].read(id).await.unwrap().expect("the record is there")
}

pub async fn value(stores: &Stores, id: RecordId) -> Bytes {
    entry(stores, id).await.value
}

pub fn holds(value: &[u8], part: impl AsRef<[u8]>) -> bool {
    value.windows(part.as_ref().len()).any(|window| window == part.as_ref())
}

pub fn jobs(stores: &Stores) -> JobsBuilder {
    Jobs::builder(Arc::clone(&stores.handles[0])).store_timeout(20 * SECOND)
}

/// Gives the record this value for an hour. A claim has lapsed by then, as after a crash.
#[cfg(feature = "encryption")]
pub async fn put(stores: &Stores, id: RecordId, new: Bytes) {
    use tower_once::store::{Write, Written};

    let write = Write::new(id, new, 3600 * SECOND);
    let written = stores.handles[0].swap(value(stores, id).await, write).await;
    assert_eq!(written.unwrap(), Written::Applied);
}

/// The payload's digest in a pending, done or doubtful value that is not sealed.
#[cfg(feature = "encryption")]
pub fn digest(plain: &Bytes) -> Bytes {
    assert_eq!(plain[19..21], [1, 32]);
    plain.slice(21..53)
}
