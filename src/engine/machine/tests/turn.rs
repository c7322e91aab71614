//! One move, and the choices that are made during it.

use super::claims::{Claiming, Settling};
use super::outsiders::Operator;
use super::runs::ModelRun;
use super::scenarios::Scenario;
use super::world::World;

#[derive(Clone, Hash)]
pub(super) enum Actor {
    Claiming(Claiming),
    Running(ModelRun),
    Settling(Settling),
    Operating(Operator),
}

/// With the number of an instance, an actor, a write or an effect.
#[derive(Clone, Copy, Debug)]
pub(super) enum Move {
    Request(usize),
    Sweep(usize),
    Snapshot,
    Restore,
    Operate,
    Advance(usize),
    Renew(usize),
    Crash(usize),
    LandWrite(usize),
    LandEffect(usize),
    Tick,
}

pub(super) struct Turn<'a> {
    pub(super) scenario: &'a Scenario,
    pub(super) world: World,
    pub(super) faults_left: u8,
    /// The answers to give, after which every answer is no.
    pub(super) choices: Vec<bool>,
    asked: usize,
    pub(super) events: Vec<&'static str>,
    pub(super) broken: Option<&'static str>,
    /// The move cannot be made: it waits for a row, or there is no fault left for it.
    pub(super) is_void: bool,
}

impl<'a> Turn<'a> {
    pub(super) fn new(scenario: &'a Scenario, world: World, faults_left: u8) -> Self {
        let (choices, events) = (Vec::new(), Vec::new());
        Self {
            scenario,
            world,
            faults_left,
            choices,
            asked: 0,
            events,
            broken: None,
            is_void: false,
        }
    }

    pub(super) fn make(&mut self, next: Move) {
        match next {
            Move::Request(instance) => self.meet_record(instance, false),
            Move::Sweep(instance) => self.meet_record(instance, true),
            Move::Snapshot => self.world.snapshot = self.world.submit.clone(),
            Move::Restore => self.restore_snapshot(),
            Move::Operate => self.look_as_operator(),
            Move::Advance(actor) => match self.world.actors.remove(actor) {
                Actor::Claiming(claiming) => self.start_run(claiming),
                Actor::Running(run) => self.advance(run),
                Actor::Settling(settling) => self.settle(settling),
                Actor::Operating(operator) => self.resolve(&operator),
            },
            Move::Renew(actor) => {
                self.spend_fault();
                if let Actor::Running(run) = self.world.actors.remove(actor) {
                    self.renew(run);
                }
            }
            Move::Crash(actor) => {
                self.spend_fault();
                self.world.may_be_in_doubt = true;
                self.world.actors.remove(actor);
            }
            Move::LandWrite(write) => {
                let swap = self.world.late_writes.remove(write);
                self.apply(&swap);
            }
            Move::LandEffect(effect) => {
                let (effects, _) = self.world.late_effects.remove(effect);
                self.note("late effect");
                self.land(effects);
            }
            Move::Tick => self.tick(),
        }
        self.world.forget_doomed_writes();
        self.check_record();
    }

    /// Both answers are tried.
    pub(super) fn maybe(&mut self, event: &'static str) -> bool {
        if self.asked == self.choices.len() {
            self.choices.push(false);
        }
        let happens = self.choices[self.asked];
        self.asked += 1;
        self.events.extend(happens.then_some(event));
        happens
    }

    /// A fault that gives no reason for doubt.
    pub(super) fn fault(&mut self, event: &'static str) -> bool {
        let happens = self.faults_left > 0 && self.maybe(event);
        self.faults_left -= u8::from(happens);
        happens
    }

    /// A fault that can leave the submit in doubt.
    pub(super) fn mishap(&mut self, event: &'static str) -> bool {
        let happens = self.fault(event);
        self.world.may_be_in_doubt |= happens;
        happens
    }

    pub(super) fn spend_fault(&mut self) {
        self.is_void |= self.faults_left == 0;
        self.faults_left = self.faults_left.saturating_sub(1);
    }

    pub(super) fn note(&mut self, event: &'static str) {
        self.events.push(event);
    }

    pub(super) fn require(&mut self, holds: bool, promise: &'static str) {
        if !holds {
            self.broken.get_or_insert(promise);
        }
    }
}
