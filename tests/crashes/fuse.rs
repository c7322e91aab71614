//! What ends an instance: once its fuse has blown, it reaches neither its store nor any service.

use std::future::pending;
use std::panic::resume_unwind;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tower_once::RecordId;
use tower_once::store::{StoreFuture, Written};

use crate::hooked::{Call, Hooks};

#[derive(Default)]
pub struct Fuse {
    blows_at: Option<usize>,
    pub state: Mutex<State>,
    blown: Notify,
}

/// How far the instance came.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub is_blown: bool,
    pub places: Vec<&'static str>,
    pub record: Option<RecordId>,
    pub writes: usize,
    /// The step that it last entered, and how many writes had landed by then.
    pub step: Option<(usize, usize)>,
}

impl Fuse {
    pub fn at(place: usize) -> Arc<Self> {
        Arc::new(Self { blows_at: Some(place), ..Self::default() })
    }

    pub fn blow(&self) {
        self.state.lock().is_blown = true;
        self.blown.notify_one();
    }

    pub async fn blown(&self) {
        self.blown.notified().await;
    }

    pub fn enter(&self, step: usize) {
        let mut state = self.state.lock();
        state.step = Some((step, state.writes));
    }

    /// A place in the handler. Unwinding drops an open transaction, as a dead process does.
    pub fn pass(&self, place: &'static str) {
        if !self.holds(place) {
            resume_unwind(Box::new(place));
        }
    }

    fn holds(&self, place: &'static str) -> bool {
        let mut state = self.state.lock();
        if !state.is_blown {
            state.is_blown = self.blows_at == Some(state.places.len());
            state.places.push(place);
            if state.is_blown {
                self.blown.notify_one();
            }
        }
        !state.is_blown
    }
}

impl Hooks for Fuse {
    fn write(&self, id: RecordId, call: Call<Written>) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            self.state.lock().record = Some(id);
            if !self.holds("before a write") {
                return pending().await;
            }
            let written = call.await;
            self.state.lock().writes += 1;
            if self.holds("after a write") { written } else { pending().await }
        })
    }
}
