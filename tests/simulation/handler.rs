//! A handler that ends in every way, and the ledger that judges each start of it.

use std::panic::resume_unwind;
use std::sync::Arc;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower_once::{Attempt, BoxError};

use crate::store::Records;
use crate::world::{COOLDOWN, MAX_RUN, Mode, Process, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Succeeded,
    /// It said that it had no effect, or an operator found so.
    Harmless,
    Unknown,
}

#[derive(Clone)]
pub struct Run {
    pub submit: usize,
    pub took_effect: bool,
    pub ending: Ending,
    started: Instant,
    ended: Option<Instant>,
    process: Arc<Process>,
    /// Held only while it runs, since it leads back to the ledger.
    attempt: Option<Attempt>,
}

impl Run {
    fn is_under_way(&self) -> bool {
        self.ended.is_none() && !self.process.is_dead()
    }
}

pub struct Ledger {
    pub world: Arc<World>,
    pub records: Arc<Mutex<Records>>,
    pub runs: Mutex<Vec<Run>>,
}

/// The body of the success that this run gives.
pub fn receipt(run: usize) -> String {
    format!("receipt {run}")
}

/// Marks the end of a run, however that comes.
struct Running(Arc<Ledger>, usize);

impl Running {
    fn update(&self, change: impl FnOnce(&mut Run)) {
        change(&mut self.0.runs.lock()[self.1]);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.update(|run| (run.ended, run.attempt) = (Some(Instant::now()), None));
    }
}

impl Ledger {
    pub fn is_running(&self, submit: usize) -> bool {
        self.runs.lock().iter().any(|run| run.submit == submit && run.is_under_way())
    }

    fn start(self: &Arc<Self>, submit: usize, process: &Arc<Process>, attempt: Attempt) -> Running {
        self.world.note("run", submit);
        let mut runs = self.runs.lock();
        for earlier in runs.iter() {
            if earlier.submit == submit && self.world.mode != Mode::Lock {
                self.judge_repeat(earlier, &attempt);
            }
            if self.world.mode.has_lock() {
                self.judge_lock(earlier);
            }
        }
        runs.push(Run {
            submit,
            took_effect: false,
            ending: Ending::Unknown,
            started: Instant::now(),
            ended: None,
            process: Arc::clone(process),
            attempt: Some(attempt),
        });
        Running(Arc::clone(self), runs.len() - 1)
    }

    fn judge_repeat(&self, earlier: &Run, attempt: &Attempt) {
        let (world, submit) = (&self.world, earlier.submit);
        if earlier.ending == Ending::Harmless {
            world.note("run after a harmless one", submit);
        } else if world.mode == Mode::Rerun {
            world.note("takeover", submit);
            world.require(attempt.earlier_run_in_doubt(), "a rerun is told of the doubt", submit);
            self.require_signal(earlier);
        } else {
            world.require(false, "a submit that may have taken effect never runs again", submit);
        }
    }

    fn judge_lock(&self, earlier: &Run) {
        self.require_signal(earlier);
        let is_recent = earlier.ended.is_some_and(|ended| ended.elapsed() < COOLDOWN);
        if is_recent && earlier.ending != Ending::Harmless {
            let lapsed = self.records.lock().lock_lapsed.is_some_and(|at| at > earlier.started);
            self.world.require(lapsed, "only a lapsed lease skips the cooldown", earlier.submit);
        }
    }

    fn require_signal(&self, earlier: &Run) {
        if earlier.is_under_way() {
            self.world.note("overlap with a lost lease", earlier.submit);
            let knows = earlier.attempt.as_ref().is_some_and(Attempt::is_lease_lost);
            self.world.require(knows, "a run is overlapped only after its signal", earlier.submit);
        }
    }

    pub async fn handle(
        self: Arc<Self>,
        submit: usize,
        process: Arc<Process>,
        attempt: Attempt,
    ) -> Result<Response<Body>, BoxError> {
        let world = &self.world;
        let running = self.start(submit, &process, attempt);
        let is_slow = world.is_stormy() && world.chance(25);
        process.work_for(world.millis(if is_slow { 300..900 } else { 0..40 })).await;
        if is_slow {
            world.note("handler outlasts a lease", submit);
        }

        let status = |status| Ok(Response::builder().status(status).body(Body::empty())?);
        let fate = if world.is_stormy() { world.roll(0..20) } else { 19 };
        if fate < 8 {
            world.note("handler fails", submit);
            running.update(|run| run.ending = Ending::Harmless);
            return status(StatusCode::BAD_REQUEST);
        }
        let took_effect = fate > 11 || world.chance(50);
        running.update(|run| run.took_effect = took_effect);
        process.work_for(world.millis(0..20)).await;
        let receipt = receipt(running.1);
        match fate {
            8 => {
                world.note("handler answers 500", submit);
                status(StatusCode::INTERNAL_SERVER_ERROR)
            }
            9 => {
                world.note("handler panics", submit);
                resume_unwind(Box::new(()))
            }
            10 => {
                world.note("handler errs", submit);
                Err("the handler broke".into())
            }
            11 => {
                world.note("handler hangs", submit);
                process.work_for(MAX_RUN * 2).await;
                Err("the handler outlived `max_run`".into())
            }
            12..15 => {
                world.note("handler streams", submit);
                running.update(|run| run.ending = Ending::Succeeded);
                let (pause, (first, rest)) = (world.millis(1..500), receipt.split_at(4));
                let (first, rest) = (first.to_owned(), rest.to_owned());
                let chunks = stream::iter([first]).chain(stream::once(async move {
                    process.work_for(pause).await;
                    drop(running);
                    rest
                }));
                Ok(Response::new(Body::from_stream(chunks.map(Ok::<_, BoxError>))))
            }
            _ => {
                running.update(|run| run.ending = Ending::Succeeded);
                Ok(Response::new(receipt.into()))
            }
        }
    }
}
