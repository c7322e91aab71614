//! Halts a run at a chosen place in its steps. A run with no tripwire passes them all.

use std::collections::BTreeMap;
use std::error::Error;
use std::future::pending;
use std::iter;

use tokio::sync::oneshot;

use super::error::StepError;
use crate::RecordId;
use crate::engine::StepWriter;
use crate::sync::Mutex;

/// By record, so that steps are found in whichever task they run.
static WIRES: Mutex<BTreeMap<RecordId, Wire>> = Mutex::new(BTreeMap::new());

struct Wire {
    places_to_pass: usize,
    /// Is told where the run has halted.
    watcher: Option<oneshot::Sender<String>>,
    first_error: Option<String>,
}

/// Watches one record's run until it is dropped.
pub(crate) struct Tripwire(RecordId);

impl Tripwire {
    /// The receiver gets the place at which the run halts.
    pub(crate) fn set(id: RecordId, places_to_pass: usize) -> (Self, oneshot::Receiver<String>) {
        let (watcher, tripped) = oneshot::channel();
        WIRES.lock().insert(id, Wire { places_to_pass, watcher: Some(watcher), first_error: None });
        (Self(id), tripped)
    }

    pub(crate) fn first_error(&self) -> Option<String> {
        WIRES.lock().get(&self.0)?.first_error.clone()
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        WIRES.lock().remove(&self.0);
    }
}

/// Never returns if this is where the run is to crash.
pub(super) async fn crash_point(step: StepWriter<'_>, place: impl FnOnce() -> String) {
    let watcher = match WIRES.lock().get_mut(&step.context.lease.id) {
        None => return,
        Some(Wire { places_to_pass: 0, watcher, .. }) => watcher.take(),
        Some(wire) => return wire.places_to_pass -= 1,
    };
    if let Some(watcher) = watcher {
        let _ = watcher.send(place());
    }
    pending().await
}

/// Keeps the first error that a handler may not go on from, since later ones follow from it.
pub(super) fn note_error(id: RecordId, error: &StepError) {
    if let Some(wire) = WIRES.lock().get_mut(&id).filter(|_| !error.had_no_effect()) {
        let causes = iter::successors(Some(error as &dyn Error), |&error| error.source());
        let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        wire.first_error.get_or_insert(text);
    }
}
