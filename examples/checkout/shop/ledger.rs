//! What the handlers really did.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::http::request::Parts;
use parking_lot::Mutex;

use super::session::Session;
use super::tokens::Tokens;

/// The ledger forgets all but this many runs, over all visitors.
const CAPACITY: usize = 1000;

/// The form that a run came through.
#[derive(Clone, Copy, PartialEq)]
pub enum Counter {
    Unprotected,
    Protected,
    Wallet,
}

#[derive(Clone)]
pub enum Deed {
    /// `tea` is a place in the list of teas.
    Order {
        tea: usize,
        recipient: String,
    },
    Withdrawal,
}

#[derive(Clone)]
pub struct Run {
    pub number: u64,
    pub deed: Deed,
    session: Session,
    counter: Counter,
    token: Option<String>,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<VecDeque<Run>>>);

impl Ledger {
    pub fn record(&self, session: Session, counter: Counter, head: &Parts, deed: Deed) -> Run {
        let token = Tokens::in_address(head).and_then(|all| all.of(counter).map(str::to_owned));
        let mut runs = self.0.lock();
        let number = runs.back().map_or(1, |last| last.number + 1);
        let run = Run { number, deed, session, counter, token };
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

    /// The visitor's run that came from the form which the request's address names.
    pub fn run_of_form(&self, counter: Counter, head: &Parts) -> Option<Run> {
        let tokens = Tokens::in_address(head)?;
        let token = tokens.of(counter)?;
        let runs = self.runs(*head.extensions.get()?, counter);
        runs.into_iter().find(|run| run.token.as_deref() == Some(token))
    }
}
