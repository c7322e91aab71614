//! A bound on the memory that request bodies take together.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Rejection, RejectionKind};

/// A body up to this size is not counted, so that large uploads cannot crowd small requests out.
/// Its connection takes about as much anyway.
const UNCOUNTED: usize = 16 << 10;

/// The bytes that a layer, and those built from it, hold now.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

/// One body's part of the budget, until this is dropped.
pub(super) struct Share {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// Refuses early a body that would not fit now. It takes nothing, or a client could use the
    /// budget up by only declaring lengths.
    pub(super) fn expect(&self, bytes: usize, limit: usize) -> Result<(), Rejection> {
        let fits = bytes <= UNCOUNTED || bytes <= limit.saturating_sub(self.0.load(Relaxed));
        if fits { Ok(()) } else { Err(spent()) }
    }

    /// Makes `share` cover `bytes`.
    pub(super) fn cover(
        &self,
        share: &mut Option<Share>,
        bytes: usize,
        limit: usize,
    ) -> Result<(), Rejection> {
        if bytes <= UNCOUNTED {
            return Ok(());
        }
        let share = share.get_or_insert_with(|| Share { budget: self.clone(), bytes: 0 });
        let more = bytes.saturating_sub(share.bytes);
        let add = |used: usize| used.checked_add(more).filter(|used| *used <= limit);
        self.0.fetch_update(Relaxed, Relaxed, add).map_err(|_| spent())?;
        share.bytes += more;
        Ok(())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}

/// Its code is one that every client of the layer already retries.
fn spent() -> Rejection {
    tracing::warn!("refused a request, since the bodies being read fill `max_buffered_bodies`");
    let detail = "The server is receiving too many large requests. Send this one again shortly.";
    Rejection::new(RejectionKind::StoreUnavailable, detail)
}
