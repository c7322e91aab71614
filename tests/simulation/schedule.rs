//! One schedule: clients, faults and an operator, then calm, then the final questions.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tower_once::{RecordId, RecordState, Resolution, ResolveError};

use crate::handler::{Ending, Ledger, Run, receipt};
use crate::instance::{Answer, Instance};
use crate::world::{COOLDOWN, History, MAX_RUN, Mode, STORMY_MS, World};

const INSTANCES: usize = 3;
const SUBMITS: usize = 2;
const CLIENTS_PER_SUBMIT: usize = 3;

struct Schedule {
    world: Arc<World>,
    ledger: Arc<Ledger>,
    fault_rate: u64,
    instances: Mutex<Vec<Instance>>,
    /// The operator's own process, which meets no fault.
    console: Instance,
    receipts: Mutex<[Option<Bytes>; SUBMITS]>,
}

pub fn play(seed: u64) -> History {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let world = World::new(seed);
        let ledger = Arc::new(Ledger {
            world: Arc::clone(&world),
            records: Arc::default(),
            runs: Mutex::default(),
        });
        let fault_rate = [3, 15, 35, 60][world.roll(0..4) as usize];
        let instances = (0..INSTANCES).map(|n| Instance::start(&ledger, n, Some(fault_rate)));
        let schedule = Schedule {
            instances: Mutex::new(instances.collect()),
            console: Instance::start(&ledger, INSTANCES, None),
            receipts: Mutex::default(),
            world: Arc::clone(&world),
            ledger,
            fault_rate,
        };
        schedule.play().await;
        std::mem::take(&mut *world.history.lock())
    })
}

impl Schedule {
    async fn play(&self) {
        let keys = join_all((0..SUBMITS).map(|submit| self.key(submit))).await;
        let clients = (0..SUBMITS * CLIENTS_PER_SUBMIT).map(|n| n % SUBMITS);
        let clients = join_all(clients.map(|submit| self.client(submit, &keys[submit])));
        futures_util::future::join(clients, self.break_processes()).await;
        // Long enough for every run to end, and every late or retried write to land.
        sleep(MAX_RUN + Duration::from_secs(3)).await;
        for (submit, key) in keys.iter().enumerate() {
            self.ask_at_last(submit, key).await;
            sleep(COOLDOWN * 2).await;
        }
    }

    fn any_instance(&self) -> Instance {
        self.instances.lock()[self.world.roll(0..INSTANCES as u64) as usize].clone()
    }

    async fn key(&self, submit: usize) -> String {
        if self.world.mode != Mode::Token {
            return format!("key-{submit}");
        }
        loop {
            let (head, ()) = Request::new(()).into_parts();
            if let Ok(token) = self.any_instance().once.issue_token(&head).await {
                return token.to_string();
            }
        }
    }

    async fn break_processes(&self) {
        let world = &self.world;
        for life in 1..=world.roll(0..4) as usize {
            sleep(world.millis(0..STORMY_MS / 3)).await;
            let mut instances = self.instances.lock();
            let victim = &mut instances[world.roll(0..INSTANCES as u64) as usize];
            if world.chance(40) {
                world.note("crash", victim.process.number);
                victim.process.crash();
                *victim = Instance::start(&self.ledger, INSTANCES + life, Some(self.fault_rate));
            } else {
                world.note("pause", victim.process.number);
                victim.process.pause(world.millis(50..800));
            }
        }
    }

    async fn client(&self, submit: usize, key: &str) {
        let world = &self.world;
        while world.is_stormy() {
            let is_double_click = world.chance(30);
            sleep(world.millis(if is_double_click { 0..10 } else { 10..1000 })).await;
            let patience = if world.chance(20) { world.millis(0..100) } else { MAX_RUN * 2 };
            let was_running = self.ledger.is_running(submit);
            let Ok(answer) = timeout(patience, self.any_instance().send(submit, key)).await else {
                world.note("disconnect", submit);
                continue;
            };
            self.judge(submit, &answer);
            if was_running && matches!(answer, Answer::Success { replayed: true, .. }) {
                world.note("replay after waiting", submit);
            }
            match answer {
                Answer::Success { .. } | Answer::Refused("duplicate")
                    if world.mode != Mode::Lock =>
                {
                    return;
                }
                // A request that waits for the inner lock is under way, and no operator sees it.
                Answer::InDoubt(id) if !world.mode.has_lock() && world.chance(40) => {
                    self.operate(submit, id).await;
                }
                _ => {}
            }
        }
    }

    fn judge(&self, submit: usize, answer: &Answer) {
        let world = &self.world;
        match answer {
            Answer::Success { receipt: heard, replayed } => {
                world.note(if *replayed { "replay" } else { "success" }, submit);
                let is_booked = self.ledger.runs.lock().iter().enumerate().any(|(n, run)| {
                    run.submit == submit && run.took_effect && *heard == receipt(n)
                });
                world.require(is_booked, "a success has its effect", submit);
                let first = self.receipts.lock()[submit].get_or_insert(heard.clone()).clone();
                let may_differ = matches!(world.mode, Mode::Lock | Mode::Rerun);
                world.require(may_differ || first == heard, "all successes are the same", submit);
            }
            // A late repeat with no key hears only that the first request succeeded.
            Answer::Refused("duplicate") if matches!(world.mode, Mode::Content | Mode::Token) => {
                world.note("duplicate", submit);
                let runs = self.ledger.runs.lock();
                let is_booked = runs.iter().any(|run| run.submit == submit && run.took_effect);
                world.require(is_booked, "a success has its effect", submit);
            }
            Answer::Refused(code) => {
                world.note(code, submit);
                let is_passing = ["in-flight", "busy", "cooling-down", "store-unavailable"];
                world.require(is_passing.contains(code), "a sound request is not at fault", submit);
            }
            Answer::InDoubt(_) => world.note("in-doubt", submit),
            Answer::Error => world.note("error", submit),
        }
    }

    /// Does as the manual says: makes sure that the run is over, looks for the effect, resolves.
    async fn operate(&self, submit: usize, id: RecordId) {
        let once = &self.console.once;
        let state = once.inspect(&id).await.unwrap().state;
        if state != RecordState::InDoubt || self.ledger.is_running(submit) {
            return;
        }
        let has_effect = |run: &Run| run.submit == submit && run.took_effect;
        let effect = self.ledger.runs.lock().iter().position(has_effect);
        let done = |run| Resolution::Done(Response::new(receipt(run).into()));
        let resolved = once.resolve(&id, effect.map_or(Resolution::NoEffect, done)).await;
        if effect.is_none() && matches!(resolved, Err(ResolveError::WithinGrace { .. })) {
            return self.world.note("too early to free", submit);
        }
        for run in self.ledger.runs.lock().iter_mut().filter(|run| run.submit == submit) {
            run.ending = if run.took_effect { Ending::Succeeded } else { Ending::Harmless };
        }
        let what = if effect.is_some() { "resolved as done" } else { "resolved as harmless" };
        self.world.note(what, submit);
        self.world.require(resolved.is_ok(), "an operator can settle a doubt", submit);
    }

    /// With the faults over, a submit succeeds unless there is a true reason for doubt.
    async fn ask_at_last(&self, submit: usize, key: &str) {
        let world = &self.world;
        let is_unknown = (self.ledger.runs.lock().iter())
            .any(|run| run.submit == submit && run.ending == Ending::Unknown);
        let mut answer = self.any_instance().send(submit, key).await;
        if let Answer::InDoubt(id) = answer {
            let has_crashed = self.ledger.records.lock().writer_has_crashed(id);
            world.note(if is_unknown { "left in doubt" } else { "doubt from a crash" }, submit);
            world.require(is_unknown || has_crashed, "only a run or a crash leaves doubt", submit);
            self.operate(submit, id).await;
            answer = self.any_instance().send(submit, key).await;
        } else if !matches!(world.mode, Mode::Lock | Mode::Rerun) {
            world.require(!is_unknown, "the client is told of a doubt", submit);
        }
        self.judge(submit, &answer);
        let succeeds = matches!(answer, Answer::Success { .. } | Answer::Refused("duplicate"));
        world.require(succeeds, "nothing stays refused once the faults stop", submit);
    }
}
