//! What all parts of one schedule share: its dice, its history, and the state of its processes.

use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, sleep_until};

pub const LEASE: Duration = Duration::from_millis(300);
pub const COOLDOWN: Duration = Duration::from_millis(450);
pub const MAX_RUN: Duration = Duration::from_secs(4);
pub const STORE_TIMEOUT: Duration = Duration::from_millis(100);
/// Faults begin only within this many milliseconds of the start.
pub const STORMY_MS: u64 = 2500;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Key,
    Content,
    Token,
    Rerun,
    Lock,
    LockInsideKey,
}

impl Mode {
    pub fn has_lock(self) -> bool {
        matches!(self, Self::Lock | Self::LockInsideKey)
    }
}

/// What happened, at which millisecond, and to which submit or process.
pub type Event = (u128, &'static str, usize);

#[derive(Debug, Default, PartialEq)]
pub struct History {
    pub events: Vec<Event>,
    pub violations: Vec<String>,
}

pub struct World {
    pub mode: Mode,
    pub history: Mutex<History>,
    dice: Mutex<StdRng>,
    began: Instant,
}

impl World {
    pub fn new(seed: u64) -> Arc<Self> {
        use Mode::*;
        Self::in_mode(seed, [Key, Content, Token, Rerun, Lock, LockInsideKey][(seed % 6) as usize])
    }

    pub fn in_mode(seed: u64, mode: Mode) -> Arc<Self> {
        Arc::new(Self {
            mode,
            history: Mutex::default(),
            dice: Mutex::new(StdRng::seed_from_u64(seed)),
            began: Instant::now(),
        })
    }

    pub fn roll(&self, range: Range<u64>) -> u64 {
        self.dice.lock().random_range(range)
    }

    pub fn chance(&self, percent: u64) -> bool {
        self.roll(0..100) < percent
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.roll(range))
    }

    pub fn is_stormy(&self) -> bool {
        self.began.elapsed() < Duration::from_millis(STORMY_MS)
    }

    pub fn note(&self, what: &'static str, who: usize) {
        self.history.lock().events.push((self.began.elapsed().as_millis(), what, who));
    }

    /// Records a broken promise. A panic would not do, since the layers catch a handler's.
    pub fn require(&self, holds: bool, promise: &str, submit: usize) {
        if !holds {
            let violation = format!("at {:?}, submit {submit}: {promise}", self.began.elapsed());
            self.history.lock().violations.push(violation);
        }
    }
}

/// One life of an instance.
///
/// Tasks that the layers spawn cannot be stopped from outside. So they are stopped wherever they
/// could be observed: at the store, and in the handler.
pub struct Process {
    pub number: usize,
    dead: AtomicBool,
    paused_until: Mutex<Instant>,
    cut_off_until: Mutex<Instant>,
}

impl Process {
    pub fn new(number: usize) -> Arc<Self> {
        let now = || Mutex::new(Instant::now());
        Arc::new(Self { number, dead: false.into(), paused_until: now(), cut_off_until: now() })
    }

    pub fn crash(&self) {
        self.dead.store(true, Relaxed);
    }

    pub fn is_dead(&self) -> bool {
        self.dead.load(Relaxed)
    }

    pub fn pause(&self, time: Duration) {
        *self.paused_until.lock() = Instant::now() + time;
    }

    /// It runs on, but cannot reach the store.
    pub fn cut_off(&self, time: Duration) {
        *self.cut_off_until.lock() = Instant::now() + time;
    }

    pub fn is_cut_off(&self) -> bool {
        Instant::now() < *self.cut_off_until.lock()
    }

    /// Polls `work` only while the process is running.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut resumed) = (pin!(work), pin!(sleep_until(Instant::now())));
        poll_fn(|cx| {
            let until = *self.paused_until.lock();
            if Instant::now() < until {
                resumed.as_mut().reset(until);
                ready!(resumed.as_mut().poll(cx));
            }
            if self.is_dead() { Poll::Pending } else { work.as_mut().poll(cx) }
        })
        .await
    }

    pub async fn work_for(&self, time: Duration) {
        self.run(sleep(time)).await;
    }
}
