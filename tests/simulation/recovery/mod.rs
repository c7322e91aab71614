//! Schedules with a reconciler, sweeps and steps. No doubt gets an operator.
//!
//! A transaction step needs a database, so the machine's own search has those.

mod instance;
pub mod program;
pub mod provider;

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::{join, join_all};
use http::Request;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower_once::RecordState;

use self::instance::{Instance, Site};
use self::program::{Program, RECEIPT};
use self::provider::{Effect, Provider};
use crate::instance::Answer;
use crate::world::{COOLDOWN, History, MAX_RUN, Mode, STORMY_MS, World};

const INSTANCES: usize = 3;
const SUBMITS: usize = 2;
const CLIENTS_PER_SUBMIT: usize = 2;
/// A client that goes on retrying has its answer by then.
const DEADLINE: Duration = Duration::from_secs(40);

pub const MUST_OCCUR: &[&str] = &[
    "crash",
    "pause",
    "cut off",
    "client leaves",
    "client never pauses",
    "effect lands late",
    "id known again",
    "lookup is slow",
    "lookup fails",
    "reconciler panics",
    "found done",
    "found no effect",
    "reconciler finishes the steps",
    "resumed",
    "handler ignores a step's error",
    "step renamed",
    "busy",
    "in-flight",
    "in-doubt",
];

struct Schedule {
    world: Arc<World>,
    site: Arc<Site>,
    has_steps: bool,
    has_sweeps: bool,
    /// The first instance has another name for a step.
    has_renamed: bool,
    fault_rate: u64,
    instances: Mutex<Vec<Instance>>,
}

pub fn play(seed: u64) -> History {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(async {
        let mode = [Mode::Key, Mode::Token, Mode::LockInsideKey][(seed % 3) as usize];
        let (world, has_steps) = (World::in_mode(seed, mode), seed % 2 == 1);
        let site = Site {
            provider: Provider::new(&world),
            records: Arc::default(),
            ids: Mutex::default(),
        };
        let schedule = Schedule {
            site: Arc::new(site),
            has_steps,
            has_sweeps: has_steps || world.chance(60),
            has_renamed: has_steps && world.chance(30),
            fault_rate: [3, 15, 35, 60][world.roll(0..4) as usize],
            instances: Mutex::default(),
            world: Arc::clone(&world),
        };
        *schedule.instances.lock() = (0..INSTANCES).map(|n| schedule.start(n, n)).collect();
        schedule.play().await;
        std::mem::take(&mut *world.history.lock())
    })
}

impl Schedule {
    async fn play(&self) {
        let console = Instance::start(&self.site, 0, None, self.program(1));
        let keys = join_all((0..SUBMITS).map(|submit| self.key(submit, &console))).await;
        let clients = (0..SUBMITS * CLIENTS_PER_SUBMIT).map(|n| n % SUBMITS);
        let clients = join_all(clients.map(|n| self.client(n, &keys[n], &console)));
        let storm_and_calm = async {
            join(clients, self.break_processes()).await;
            // Long enough for every run to end, and for the slowest lookup to come round.
            sleep(MAX_RUN * 3).await;
        };
        tokio::select! {
            biased;
            () = storm_and_calm => {}
            () = self.sweep(), if self.has_sweeps => {}
        }

        let doubts: Vec<_> = console.once.doubts().try_collect().await.unwrap();
        // With no sweep, a doubt that arose after the clients had stopped waits for a retry.
        let is_settled = doubts.is_empty() || !self.has_sweeps;
        self.world.require(is_settled, "no doubt is left for a person", doubts.len());
        for (submit, key) in keys.iter().enumerate() {
            let booked = self.site.provider.effects_of(submit).len();
            let is_whole = booked == 0 || booked == self.effects().len();
            self.world.require(is_whole, "no submit stays half done", submit);
            let answer = console.send(submit, key).await;
            self.judge(submit, &answer);
            let succeeds = matches!(answer, Answer::Success { .. });
            self.world.require(succeeds, "nothing stays refused once the faults stop", submit);
            sleep(COOLDOWN * 2).await;
        }
    }

    fn effects(&self) -> &'static [Effect] {
        if self.has_steps {
            &[Effect::Quote, Effect::Charge, Effect::Notice]
        } else {
            &[Effect::Charge]
        }
    }

    fn program(&self, place: usize) -> Program {
        if !self.has_steps {
            return Program::Plain(self.effects());
        }
        if self.has_renamed && place == 0 {
            self.world.note("step renamed", place);
            return Program::Steps("pay");
        }
        Program::Steps("charge")
    }

    fn start(&self, place: usize, number: usize) -> Instance {
        Instance::start(&self.site, number, Some(self.fault_rate), self.program(place))
    }

    fn any_instance(&self) -> Instance {
        self.instances.lock()[self.world.roll(0..INSTANCES as u64) as usize].clone()
    }

    async fn key(&self, submit: usize, console: &Instance) -> String {
        if self.world.mode != Mode::Token {
            return format!("key-{submit}");
        }
        let (head, ()) = Request::new(()).into_parts();
        console.once.issue_token(&head).await.unwrap().to_string()
    }

    async fn break_processes(&self) {
        let world = &self.world;
        for life in 0..world.roll(0..5) as usize {
            sleep(world.millis(0..STORMY_MS / 4)).await;
            let (mut instances, place) =
                (self.instances.lock(), world.roll(0..INSTANCES as u64) as usize);
            let process = Arc::clone(&instances[place].process);
            let what = ["crash", "pause", "cut off"][world.roll(0..3) as usize];
            world.note(what, process.number);
            match what {
                "pause" => process.pause(world.millis(50..1500)),
                "cut off" => process.cut_off(world.millis(500..2000)),
                _ => {
                    process.crash();
                    instances[place] = self.start(place, INSTANCES + life);
                }
            }
        }
    }

    async fn sweep(&self) {
        loop {
            sleep(self.world.millis(50..700)).await;
            let Instance { once, refunds, .. } = self.any_instance();
            let layer =
                if self.world.is_stormy() && self.world.chance(30) { refunds } else { once };
            tokio::spawn(async move { layer.sweep().await });
        }
    }

    async fn client(&self, submit: usize, key: &str, console: &Instance) {
        let (world, started) = (&self.world, Instant::now());
        let (leaves, is_eager) = (self.has_sweeps && world.chance(40), world.chance(10));
        if is_eager {
            world.note("client never pauses", submit);
        }
        while started.elapsed() < DEADLINE {
            sleep(world.millis(if is_eager { 0..2 } else { 0..600 })).await;
            let is_impatient = world.is_stormy() && world.chance(15);
            let patience = if is_impatient { world.millis(0..100) } else { MAX_RUN * 2 };
            let instance = self.any_instance();
            let has_begun = self.has_steps && !self.site.provider.effects_of(submit).is_empty();
            let answer = timeout(patience, instance.send(submit, key)).await.ok();
            answer.iter().for_each(|answer| self.judge(submit, answer));
            match answer {
                Some(Answer::Success { .. }) if self.has_steps => {
                    let id = self.site.ids.lock()[submit].expect("a success had a run");
                    let is_stored =
                        console.once.inspect(&id).await.unwrap().state == RecordState::Done;
                    return world.require(is_stored, "steps succeed only once stored", submit);
                }
                Some(Answer::Success { .. }) => return,
                Some(Answer::InDoubt(_)) => {
                    return world.require(false, "a retry is asked for", submit);
                }
                Some(Answer::Error) => {
                    world.require(!has_begun, "no client hears of failure after a step", submit);
                }
                _ => {}
            }
            if leaves {
                return world.note("client leaves", submit);
            }
        }
        world.require(false, "a client that retries gets its answer", submit);
    }

    fn judge(&self, submit: usize, answer: &Answer) {
        let world = &self.world;
        match answer {
            Answer::Success { receipt, .. } => {
                world.note("success", submit);
                let is_whole = self.site.provider.effects_of(submit) == self.effects();
                world.require(is_whole && receipt == RECEIPT, "a success has its effects", submit);
            }
            Answer::Refused(code) => {
                world.note(code, submit);
                let passing =
                    ["in-flight", "in-doubt", "busy", "cooling-down", "store-unavailable"];
                world.require(passing.contains(code), "a sound request is not at fault", submit);
            }
            Answer::InDoubt(_) => world.note("in-doubt for good", submit),
            Answer::Error => world.note("error", submit),
        }
    }
}
