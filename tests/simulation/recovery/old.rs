//! The store as version 0.1 has it: nothing follows the head of a record that is not done.
//!
//! A layer with no reconciler and no steps on this store stands in for that version.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::TryFutureExt;
use parking_lot::Mutex;
use tower_once::RecordId;
use tower_once::store::{Entry, Store, StoreFuture, Write, Written};

use crate::store::Link;

/// The payload, the series, the retention, and two flags.
type Submit<'a> = (Option<&'a [u8]>, &'a [u8], u64, bool, bool);

fn head(value: &Bytes) -> Bytes {
    use postcard::take_from_bytes as take;

    let ((_version, _owner, state), rest) = take::<(u8, &[u8], u8)>(value).unwrap();
    let notes = match state {
        0 => take::<(Submit<'_>, u32)>(rest).unwrap().1,
        1 => &[],
        2 => take::<&[u8]>(rest).unwrap().1,
        _ => take::<Submit<'_>>(rest).unwrap().1,
    };
    value.slice(..value.len() - notes.len())
}

pub struct HeadsOnly {
    link: Link,
    /// By their heads, since a swap compares the whole of what is stored.
    stored: Mutex<HashMap<Bytes, Bytes>>,
    /// By their heads, since the layer knows its own claim by the whole of what it sent.
    sent: Mutex<HashMap<Bytes, Bytes>>,
}

impl HeadsOnly {
    pub fn new(link: Link) -> Self {
        Self { link, stored: Mutex::default(), sent: Mutex::default() }
    }

    fn going_out(&self, mut write: Write) -> Write {
        let sent = write.value;
        write.value = head(&sent);
        self.sent.lock().insert(write.value.clone(), sent);
        write
    }

    fn coming_in(&self, stored: Bytes) -> Bytes {
        let head = head(&stored);
        self.stored.lock().insert(head.clone(), stored);
        self.sent.lock().get(&head).cloned().unwrap_or(head)
    }

    fn reply(&self, written: Written) -> Written {
        match written {
            Written::Found(stored) => Written::Found(self.coming_in(stored)),
            written => written,
        }
    }
}

impl Store for HeadsOnly {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(self.link.insert(self.going_out(write)).map_ok(|written| self.reply(written)))
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        let seen = |entry: Entry| Entry::new(self.coming_in(entry.value), entry.ttl);
        Box::pin(self.link.read(id).map_ok(move |entry| entry.map(seen)))
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        let expected = head(&expected);
        let expected = self.stored.lock().get(&expected).cloned().unwrap_or(expected);
        let swapped = self.link.swap(expected, self.going_out(write));
        Box::pin(swapped.map_ok(|written| self.reply(written)))
    }
}
