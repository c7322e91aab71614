//! Listing the records that may be in doubt, a page at a time.

use std::fmt;

use bytes::Bytes;

use super::Entry;
use crate::RecordId;

/// A request for one page of [`Store::scan`](super::Store::scan).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Scan {
    /// The [`next`](Page::next) of the page before, or `None` for the first page.
    pub cursor: Option<Bytes>,
}

impl Scan {
    /// The first byte of every value that this release can read.
    pub(crate) const VERSION: u8 = 1;
    /// Where a value has its state, counted from zero.
    pub(crate) const STATE_AT: usize = 18;
    /// Done and free, which nearly all records are.
    pub(crate) const SETTLED: [u8; 2] = [1, 2];

    /// Asks for the page that follows `cursor`.
    pub fn new(cursor: Option<Bytes>) -> Self {
        Self { cursor }
    }

    /// Whether a record with this value belongs in the page. Its first 32 bytes are enough to tell.
    pub fn wants(&self, value: &[u8]) -> bool {
        let is_settled = value.first() == Some(&Self::VERSION)
            && value.get(Self::STATE_AT).is_some_and(|state| Self::SETTLED.contains(state));
        !is_settled
    }
}

/// One page of [`Store::scan`](super::Store::scan). It can be empty without being the last.
#[derive(Clone)]
#[non_exhaustive]
pub struct Page {
    /// Live records, each with its whole value.
    pub records: Vec<(RecordId, Entry)>,
    /// Where the next page starts, in a form of the store's own. `None` on the last page.
    pub next: Option<Bytes>,
}

impl Page {
    /// A page of `records`, which is the last if `next` is `None`.
    pub fn new(records: Vec<(RecordId, Entry)>, next: Option<Bytes>) -> Self {
        Self { records, next }
    }
}

impl fmt::Debug for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Page({} records, last: {})", self.records.len(), self.next.is_none())
    }
}
