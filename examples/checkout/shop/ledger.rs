//! What the handlers really did.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::session::Session;

/// The ledger forgets all but this many runs, over all visitors.
const CAPACITY: usize = 1000;

/// The route that a run came through.
#[derive(Clone, Copy, PartialEq)]
pub enum Counter {
    Unprotected,
    Protected,
    Wallet,
}

#[derive(Clone)]
pub struct Run {
    pub number: u64,
    pub summary: String,
    session: Session,
    counter: Counter,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<VecDeque<Run>>>);

impl Ledger {
    pub fn record(&self, session: Session, counter: Counter, summary: String) -> Run {
        let mut runs = self.0.lock();
        let number = runs.back().map_or(1, |last| last.number + 1);
        let run = Run { number, summary, session, counter };
        if runs.len() == CAPACITY {
            runs.pop_front();
        }
        runs.push_back(run.clone());
        run
    }

    /// One visitor's runs at one counter, oldest first.
    pub fn runs(&self, session: Session, counter: Counter) -> Vec<Run> {
        let runs = self.0.lock();
        runs.iter()
            .filter(|run| run.session == session && run.counter == counter)
            .cloned()
            .collect()
    }
}
