//! Where transactional requests wait before they claim. Nothing is promised to them yet, so a
//! client that leaves costs nothing.
//!
//! A request holds a pass while it claims, and again while its run waits for the database. A
//! handler that is busy elsewhere holds none, so the gate caps the backlog and not the handlers.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::sync::Mutex;

const MAX_WAITING: usize = 16_384;
/// When the longest waiter gives up, those behind it are about to. To admit them would be to work
/// only for clients that are leaving, so for this long the newest go first.
const NEWEST_FIRST_FOR: Duration = Duration::from_secs(1);

pub(super) struct Gate {
    size: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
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
            if state.held < self.size {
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
        if state.held < self.gate.size {
            let newest_first = state.newest_first_until.is_some_and(|end| Instant::now() < end);
            let next =
                if newest_first { state.waiting.pop_last() } else { state.waiting.pop_first() };
            state.held += usize::from(next.is_some());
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
    fn a_full_queue_refuses() {
        let gate = Gate::new(0);
        let _waiting = Vec::from_iter((0..MAX_WAITING).map(|_| queued(&gate)));
        assert!(matches!(gate.enter().now_or_never(), Some(None)));
    }
}
