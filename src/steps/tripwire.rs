//! Halts a run at a chosen place in its steps. A run with no tripwire passes them all.

use std::collections::BTreeMap;
use std::error::Error;
use std::future::pending;
use std::iter;
use std::sync::Arc;

use tokio::sync::Notify;

use super::error::StepError;
use crate::RecordId;
use crate::sync::{Mutex, RwLock};

/// By record, so that steps are found in whichever task they run.
static WIRES: RwLock<BTreeMap<[u8; 32], Arc<Wire>>> = RwLock::new(BTreeMap::new());

#[derive(Clone, Copy)]
pub(crate) enum Moment {
    BeforeEffect,
    AfterEffect,
    #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
    BeforeCommit,
    AfterRecord,
}

#[derive(Default)]
struct Wire {
    state: Mutex<WireState>,
    tripped: Notify,
}

#[derive(Default)]
struct WireState {
    /// `None` lets the run pass every place.
    places_to_pass: Option<usize>,
    halted_at: String,
    first_error: Option<String>,
}

/// Watches one record's run until it is dropped.
pub(crate) struct Tripwire(RecordId, Arc<Wire>);

impl Tripwire {
    pub(crate) fn set(id: RecordId, places_to_pass: Option<usize>) -> Self {
        let wire = Arc::<Wire>::default();
        wire.state.lock().places_to_pass = places_to_pass;
        WIRES.write().insert(*id.as_bytes(), Arc::clone(&wire));
        Self(id, wire)
    }

    /// Waits until the run has halted, and says where.
    pub(crate) async fn tripped(&self) -> String {
        self.1.tripped.notified().await;
        self.1.state.lock().halted_at.clone()
    }

    pub(crate) fn first_error(&self) -> Option<String> {
        self.1.state.lock().first_error.clone()
    }
}

impl Drop for Tripwire {
    fn drop(&mut self) {
        WIRES.write().remove(self.0.as_bytes());
    }
}

fn wire(id: RecordId) -> Option<Arc<Wire>> {
    WIRES.read().get(id.as_bytes()).cloned()
}

/// Never returns if this is where the run is to crash.
pub(crate) async fn crash_point(id: RecordId, step: &str, moment: Moment) {
    let Some(wire) = wire(id) else { return };
    {
        let mut state = wire.state.lock();
        match &mut state.places_to_pass {
            None => return,
            Some(0) => {}
            Some(places) => return *places -= 1,
        }
        state.halted_at = match moment {
            Moment::BeforeEffect => format!("before the effect of the step {step:?}"),
            Moment::AfterEffect => format!("after the effect of the step {step:?}"),
            #[cfg(any(feature = "mysql", feature = "postgres", feature = "sqlite"))]
            Moment::BeforeCommit => format!("before the commit of the step {step:?}"),
            Moment::AfterRecord => format!("after the step {step:?} was recorded"),
        };
    }
    wire.tripped.notify_one();
    pending().await
}

/// Keeps the first error that a handler may not go on from, since later ones follow from it.
pub(crate) fn note_error(id: RecordId, error: &StepError) {
    if let Some(wire) = wire(id).filter(|_| !error.had_no_effect()) {
        let causes = iter::successors(Some(error as &dyn Error), |&error| error.source());
        let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        wire.state.lock().first_error.get_or_insert(text);
    }
}
