//! Another service, which books what it is asked to, and judges each booking.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::world::{MAX_RUN, Process, World};

pub const GRACE_MS: u64 = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    /// The only one whose id the provider knows again.
    Quote,
    Charge,
    Notice,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("the call had no effect")]
    Refused,
    #[error("the call may have had an effect")]
    Unanswered,
}

struct Booking {
    submit: usize,
    effect: Effect,
    id: String,
}

pub struct Provider {
    pub world: Arc<World>,
    bookings: Mutex<Vec<Booking>>,
}

/// One process's way to the provider, for one submit.
#[derive(Clone)]
pub struct Line {
    pub provider: Arc<Provider>,
    pub process: Arc<Process>,
    pub submit: usize,
}

impl Provider {
    pub fn new(world: &Arc<World>) -> Arc<Self> {
        Arc::new(Self { world: Arc::clone(world), bookings: Mutex::default() })
    }

    pub fn effects_of(&self, submit: usize) -> Vec<Effect> {
        let bookings = self.bookings.lock();
        let own = bookings.iter().filter(|booking| booking.submit == submit);
        own.map(|booking| booking.effect).collect()
    }

    fn has_booked(&self, id: &str) -> bool {
        self.bookings.lock().iter().any(|booking| booking.id == id)
    }

    fn book(&self, submit: usize, effect: Effect, id: &str) {
        if effect == Effect::Quote && self.has_booked(id) {
            return self.world.note("id known again", submit);
        }
        self.world.note("effect", submit);
        let is_first = !self.effects_of(submit).contains(&effect);
        self.world.require(is_first, "no effect happens twice", submit);
        self.bookings.lock().push(Booking { submit, effect, id: id.to_owned() });
    }
}

impl Line {
    /// Whether to have this trouble now.
    pub fn meets(&self, trouble: &'static str, percent: u64) -> bool {
        let world = &self.provider.world;
        let happens = world.is_stormy() && world.chance(percent);
        if happens {
            world.note(trouble, self.submit);
        }
        happens
    }

    /// The effects land together, and at most the grace after they were sent.
    pub async fn call(&self, effects: &'static [Effect], id: String) -> Result<(), Failure> {
        let (world, submit) = (&self.provider.world, self.submit);
        let is_slow = self.meets("slow before the call", 20);
        self.process.work_for(world.millis(if is_slow { 300..1500 } else { 0..10 })).await;
        if self.meets("provider refuses", 15) {
            return Err(Failure::Refused);
        }
        if self.meets("provider never gets the call", 15) {
            return Err(Failure::Unanswered);
        }
        let is_late = self.meets("effect lands late", 25);
        let delay = world.millis(if is_late { GRACE_MS / 2..GRACE_MS - 5 } else { 0..20 });
        let provider = Arc::clone(&self.provider);
        tokio::spawn(async move {
            sleep(delay).await;
            effects.iter().for_each(|&effect| provider.book(submit, effect, &id));
        });
        if is_late {
            return Err(Failure::Unanswered);
        }
        let hangs = self.meets("provider hangs", 3);
        self.process
            .work_for(if hangs { MAX_RUN * 2 } else { delay + Duration::from_millis(1) })
            .await;
        Ok(())
    }

    /// What it says was true when it was asked, however late the answer.
    pub async fn find(&self, id: String) -> Result<Option<()>, Failure> {
        let world = &self.provider.world;
        self.process.work_for(world.millis(0..5)).await;
        let is_booked = self.provider.has_booked(&id);
        let is_slow = self.meets("lookup is slow", 25);
        self.process.work_for(world.millis(if is_slow { 200..700 } else { 0..20 })).await;
        if self.meets("lookup fails", 15) {
            Err(Failure::Unanswered)
        } else {
            Ok(is_booked.then_some(()))
        }
    }
}
