//! How a store that can lose records tells the journals above it.

use std::fmt;
use std::sync::{Arc, Weak};

use crate::sync::Mutex;

/// Connects a store that can lose records to the journals of the layers that use it.
///
/// The store only reports that records may be gone, and holds new claims for a moment. The
/// journals write the records back.
pub struct Losses {
    journal_bytes: usize,
    journals: Mutex<Vec<Weak<dyn Restorer>>>,
}

/// A journal, as the store sees it.
pub(crate) trait Restorer: Send + Sync {
    /// Starts to write every record back, on the current runtime.
    fn restore_all(self: Arc<Self>);

    fn is_restoring(&self) -> bool;
}

impl Losses {
    /// Each journal may use this much memory.
    pub fn new(journal_bytes: usize) -> Arc<Self> {
        Arc::new(Self { journal_bytes, journals: Mutex::default() })
    }

    /// Says that records may have been lost. It must be called on a Tokio runtime.
    pub fn report(&self) {
        self.journals().into_iter().for_each(Restorer::restore_all);
    }

    /// Whether a journal still has records to write back.
    pub fn is_being_restored(&self) -> bool {
        self.journals().iter().any(|journal| journal.is_restoring())
    }

    pub(crate) fn journal_bytes(&self) -> usize {
        self.journal_bytes
    }

    pub(crate) fn subscribe(&self, journal: Weak<dyn Restorer>) {
        let mut journals = self.journals.lock();
        journals.retain(|journal| journal.strong_count() > 0);
        journals.push(journal);
    }

    fn journals(&self) -> Vec<Arc<dyn Restorer>> {
        self.journals.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl fmt::Debug for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Losses").field("journal_bytes", &self.journal_bytes).finish_non_exhaustive()
    }
}
