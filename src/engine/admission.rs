//! Keeping the backlog of a database's transactions short, and in front of the claims.
//!
//! Transactional requests wait at a gate before they claim. Nothing is promised to them yet, so a
//! client that leaves costs nothing. A request holds a pass while it claims, and again while its run
//! waits for the database. A handler that is busy elsewhere holds none, so the gate caps the backlog
//! and not the handlers.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::machine::Verdict;
use crate::store::transaction::Transactor;
use crate::store::{StoreError, StoreErrorKind};
use crate::sync::Mutex;

/// For each transaction that can be open, so that claims are made together and ahead of need.
const PASSES: usize = 2;
/// Those at the gate read their records one at a time and this far apart, to spare the database.
const BETWEEN_READS: Duration = Duration::from_millis(10);

/// The right to have a transaction open.
pub(super) type TransactionTurn = Option<OwnedSemaphorePermit>;

pub(super) struct Admission {
    pub(super) gate: Gate,
    /// Runs wait here and not in the store, since here they can still renew their leases.
    turns: Arc<Semaphore>,
    reading: tokio::sync::Mutex<()>,
    max_wait: Duration,
}

impl Admission {
    pub(super) fn new(transactor: &dyn Transactor) -> Self {
        let max_open = transactor.max_open();
        Self {
            gate: Gate::new(max_open * PASSES),
            turns: transactor.turns(),
            reading: tokio::sync::Mutex::new(()),
            max_wait: transactor.max_wait(),
        }
    }

    /// Waits for a pass to claim with. A duplicate needs none, if `read_verdict` shows it to be one.
    pub(super) async fn admit(
        &self,
        read_verdict: impl Future<Output = Option<Verdict>>,
    ) -> Result<Pass<'_>, Verdict> {
        let duplicate = async {
            let reading = self.reading.lock().await;
            sleep(BETWEEN_READS).await;
            let verdict = read_verdict.await;
            drop(reading);
            match verdict {
                Some(verdict) => verdict,
                None => pending().await,
            }
        };
        let message = tokio::select! {
            biased;
            pass = timeout(self.max_wait, self.gate.enter()) => match pass {
                Ok(Some(pass)) => return Ok(pass),
                Ok(None) => "too many requests are waiting for a transaction",
                Err(_) => NO_TURN,
            },
            verdict = duplicate => return Err(verdict),
        };
        Err(Verdict::Withheld(StoreError::new(StoreErrorKind::Refused, message)))
    }

    pub(super) async fn turn(&self) -> Result<TransactionTurn, StoreError> {
        let _backlog = self.gate.reenter();
        let turn = timeout(self.max_wait, Arc::clone(&self.turns).acquire_owned()).await;
        // The semaphore is never closed.
        turn.map(Result::ok)
            .map_err(|elapsed| StoreError::with_source(StoreErrorKind::Refused, NO_TURN, elapsed))
    }
}

const NO_TURN: &str = "no turn for a transaction came within the pool's `acquire_timeout`";

const MAX_WAITING: usize = 16_384;
/// When the longest waiter gives up, those behind it are about to. To admit them would be to work
/// only for clients that are leaving, so for this long the newest go first.
const NEWEST_FIRST_FOR: Duration = Duration::from_secs(1);

pub(super) struct Gate {
    size: usize,
    state: Mutex<GateState>,
}

#[derive(Default)]
struct GateState {
    held: usize,
    /// In order of arrival. Dropping a sender admits its request.
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
    arrivals: u64,
    newest_first_until: Option<Instant>,
}

/// A place in the queue, and then inside the gate.
pub(super) struct Pass<'a> {
    gate: &'a Gate,
    /// `None` if it never waited.
    arrival: Option<u64>,
}

impl Gate {
    pub(super) fn new(size: usize) -> Self {
        Self { size, state: Mutex::default() }
    }

    /// Waits for a pass. `None` if the queue is full.
    pub(super) async fn enter(&self) -> Option<Pass<'_>> {
        let (pass, admitted) = {
            let mut state = self.state.lock();
            if state.held < self.size && state.waiting.is_empty() {
                state.held += 1;
                return Some(Pass { gate: self, arrival: None });
            }
            if state.waiting.len() >= MAX_WAITING {
                return None;
            }
            state.arrivals += 1;
            let (arrival, (admit, admitted)) = (state.arrivals, oneshot::channel());
            state.waiting.insert(arrival, admit);
            (Pass { gate: self, arrival: Some(arrival) }, admitted)
        };
        let _ = admitted.await;
        Some(pass)
    }

    /// Counts a run that has claimed already, even if the gate is full.
    pub(super) fn reenter(&self) -> Pass<'_> {
        self.state.lock().held += 1;
        Pass { gate: self, arrival: None }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let mut state = self.gate.state.lock();
        if let Some(arrival) = self.arrival
            && state.waiting.remove(&arrival).is_some()
        {
            if state.waiting.first_key_value().is_some_and(|(next, _)| arrival < *next) {
                state.newest_first_until = Some(Instant::now() + NEWEST_FIRST_FOR);
            }
            return;
        }
        state.held -= 1;
        // Those who wait enter in groups, so that their claims share a statement.
        if state.held > self.gate.size / 2 {
            return;
        }
        while state.held < self.gate.size && !state.waiting.is_empty() {
            let newest_first = state.newest_first_until.is_some_and(|end| Instant::now() < end);
            drop(if newest_first { state.waiting.pop_last() } else { state.waiting.pop_first() });
            state.held += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::BoxFuture;

    use super::*;

    fn queued(gate: &Gate) -> BoxFuture<'_, Option<Pass<'_>>> {
        let mut entering = gate.enter().boxed();
        assert!((&mut entering).now_or_never().is_none());
        entering
    }

    fn admitted<'a>(entering: BoxFuture<'a, Option<Pass<'a>>>) -> Pass<'a> {
        entering.now_or_never().expect("it is admitted").expect("the queue has room")
    }

    #[tokio::test(start_paused = true)]
    async fn the_newest_go_first_only_while_the_oldest_give_up() {
        let gate = Gate::new(1);
        let pass = admitted(gate.enter().boxed());
        let [first, second, third, fourth, fifth, sixth] = [(); 6].map(|()| queued(&gate));
        drop((third, pass));
        let pass = admitted(first);
        drop((second, pass));
        let pass = admitted(sixth);
        tokio::time::advance(NEWEST_FIRST_FOR).await;
        drop(pass);
        drop(admitted(fourth));
        admitted(fifth);
    }

    #[test]
    fn a_pass_that_nobody_collects_goes_to_the_next() {
        let gate = Gate::new(1);
        let (pass, overdrawn) = (gate.reenter(), gate.reenter());
        let [mut first, second] = [(); 2].map(|()| queued(&gate));
        drop(pass);
        assert!((&mut first).now_or_never().is_none());
        drop((overdrawn, first));
        drop(admitted(second));
        assert_eq!(gate.state.lock().held, 0);
    }

    #[test]
    fn those_who_wait_enter_together_once_half_the_passes_are_back() {
        let gate = Gate::new(4);
        let [first, second, _third, _fourth] = [(); 4].map(|()| gate.reenter());
        let mut early = queued(&gate);
        drop(first);
        assert!((&mut early).now_or_never().is_none());
        let [late, mut last] = [(); 2].map(|()| queued(&gate));
        drop(second);
        let _group = [early, late].map(admitted);
        assert!((&mut last).now_or_never().is_none());
    }

    #[test]
    fn a_full_queue_refuses() {
        let gate = Gate::new(0);
        let _waiting = Vec::from_iter((0..MAX_WAITING).map(|_| queued(&gate)));
        assert!(matches!(gate.enter().now_or_never(), Some(None)));
    }
}
