//! An owner's first write and its last, as `engine::claim` and `engine::lease` make them.

use std::time::Duration;

use super::super::meet::Reason;
use super::super::{
    Claimed, Ending, Hold, Next, Prior, Purpose, RecordState, Settled, Settlement, Wish, meet,
    state_of,
};
use super::runs::ModelRun;
use super::scenarios::terms;
use super::turn::{Actor, Turn};
use super::world::{LOCK, SUBMIT, World};
use crate::RecordId;
use crate::engine::terms::{Kind, Terms};
use crate::format::Description;
use crate::format::{Origin, State};

pub(super) const WISH: Wish =
    Wish { payload: Some([1; 32]), origin: Origin { host: None, order: None }, is_sweep: false };

pub(super) fn description() -> Description<'static> {
    Description { method: Some("POST".into()), ..Description::default() }
}

/// It has seen that it may claim.
#[derive(Clone, Hash)]
pub(super) struct Claiming {
    id: RecordId,
    instance: usize,
    wish: Wish,
    prior: Option<Box<Prior>>,
}

#[derive(Clone, Hash)]
pub(super) struct Settling {
    instance: usize,
    hold: Hold,
    settlement: Settlement,
    pub(super) has_lapsed: bool,
}

impl Claiming {
    /// Waiting longer cannot change what becomes of it.
    pub(super) fn is_doomed(&self, world: &World) -> bool {
        world.value(self.id) != self.prior.as_ref().map(|prior| &prior.value)
    }
}

impl Turn<'_> {
    pub(super) fn terms(&self, instance: usize, id: RecordId) -> Terms {
        if id == LOCK { terms(Kind::Lock) } else { self.scenario.instances[instance].terms.clone() }
    }

    pub(super) fn meet_record(&mut self, instance: usize, is_sweep: bool) {
        let terms = &self.scenario.instances[instance].terms;
        let id = if terms.kind == Kind::Lock { LOCK } else { SUBMIT };
        let found = self.world.read(id);
        let wish = if is_sweep { Wish { payload: None, is_sweep, ..WISH } } else { WISH };
        if (!is_sweep || found.as_ref().and_then(state_of) == Some(RecordState::InDoubt))
            && let Next::Claim(prior) = meet(terms, wish, found.as_ref())
            && (!is_sweep || prior.as_ref().is_some_and(|prior| prior.is_for_lookup()))
        {
            self.world.runs += 1;
            self.world.actors.push(Actor::Claiming(Claiming { id, instance, wish, prior }));
        }
    }

    pub(super) fn start_run(&mut self, claiming: Claiming) {
        if let Some(hold) = self.claim(&claiming) {
            self.world.actors.push(Actor::Running(ModelRun::new(claiming.instance, hold)));
        }
    }

    pub(super) fn take_lock(&mut self, instance: usize) -> Option<Hold> {
        match meet(&terms(Kind::Lock), WISH, self.world.read(LOCK).as_ref()) {
            Next::Claim(prior) => self.claim(&Claiming { id: LOCK, instance, wish: WISH, prior }),
            _ => None,
        }
    }

    fn claim(&mut self, claiming: &Claiming) -> Option<Hold> {
        let (&Claiming { id, instance, wish, .. }, prior) = (claiming, claiming.prior.as_deref());
        let (terms, owner) = (self.terms(instance, id), self.world.new_owner());
        let (mut hold, swap) = Hold::claim(&terms, id, wish, &description(), owner, prior);
        if let Reason::Lookup { time_left, .. } = hold.reason {
            self.require(hold.submit.retention() == time_left, "a lookup keeps the expiry");
        }
        let claimed = self.write(&swap).map(|written| {
            // Others at work would have to lapse too, and the search has that as a move.
            let is_slow = self.world.actors.is_empty() && self.mishap("the reply takes a lease");
            if is_slow {
                self.pass_tick();
            }
            hold.after_claim(written, || is_slow)
        });
        match claimed {
            Some(Claimed::Won) => {
                if id == LOCK {
                    self.check_lock();
                }
                return Some(hold);
            }
            // It has changed nothing, so it is as if it had never come.
            Some(Claimed::Lost(_)) => {
                self.world.owners -= 1;
                self.world.runs -= 1;
            }
            Some(Claimed::TooLate) | None => {
                self.note("withdrawal");
                let settlement = hold.withdraw(&terms, prior, Duration::ZERO);
                let settling = Settling { instance, hold, settlement, has_lapsed: false };
                self.world.actors.push(Actor::Settling(settling));
            }
        }
        None
    }

    fn check_lock(&mut self) {
        let holders = || self.world.running().filter(|run| run.holds_lock());
        let (is_held, have_lapsed) = (holders().count() > 0, holders().all(|run| run.has_lapsed));
        self.require(have_lapsed, "a lock has one holder until its lease lapses");
        if is_held {
            self.note("overlap with a lapsed lock");
        }
    }

    pub(super) fn end(
        &mut self,
        instance: usize,
        mut hold: Hold,
        ending: &Ending,
        has_lapsed: bool,
    ) {
        let terms = self.terms(instance, hold.id);
        if terms.recovers()
            && !matches!(ending, Ending::Done(_))
            && hold.is_serving_grace()
            && let Some(found) = self.world.read(hold.id)
        {
            hold.serve_grace(&found);
        }
        let settlement = hold.settle(&terms, ending, Duration::ZERO);
        self.world.actors.push(Actor::Settling(Settling {
            instance,
            hold,
            settlement,
            has_lapsed,
        }));
    }

    pub(super) fn settle(&mut self, mut settling: Settling) {
        let Settling { instance, hold, settlement, .. } = &mut settling;
        let terms = self.terms(*instance, hold.id);
        let written = self.write(&settlement.swap);
        let Some(settled) = written.and_then(|written| settlement.after(&terms, hold, written))
        else {
            return self.world.actors.push(Actor::Settling(settling));
        };
        let own = self.world.value(hold.id).and_then(|value| hold.own_state(value));
        let is_done = matches!(own, Some(State::Done { .. }));
        let is_stored = matches!(settled, Settled::AsAsked | Settled::DoneEarlier);
        if settlement.purpose == Purpose::Effect {
            self.require(is_stored == is_done, "a success is known to be stored only if it is");
        } else if is_done && self.world.value(hold.id) != Some(&settlement.swap.write.value) {
            self.note("commit found by its undo");
            self.require(settled == Settled::DoneEarlier, "a commit that landed is a success");
        }
        if settled == Settled::Marked {
            self.note("marker found");
        }
    }
}
