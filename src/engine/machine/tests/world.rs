//! The store, the effects and the time, with what must always hold of them.

use std::hash::{BuildHasher, Hash, Hasher};
use std::time::Duration;

use bytes::Bytes;
use foldhash::quality::FixedState;

use super::super::{Found, Hold, Next, Swap, Verdict, Wish, issue, meet};
use super::claims::WISH;
use super::runs::ModelRun;
use super::scenarios::{Effects, Op, Scenario, TICK};
use super::turn::{Actor, Turn};
use crate::RecordId;
use crate::engine::Recovery;
use crate::engine::terms::{Kind, OnDoubt};
use crate::format::{Notes, StepState};
use crate::format::{Owner, Record, State};
use crate::store::{Write, Written};

pub(super) const SUBMIT: RecordId = RecordId::from_bytes([0; 32]);
pub(super) const LOCK: RecordId = RecordId::from_bytes([1; 32]);

#[derive(Clone, Hash)]
pub(super) struct Row {
    pub(super) value: Bytes,
    pub(super) ttl: Duration,
    pub(super) age: Duration,
}

#[derive(Clone, Default)]
pub(super) struct World {
    pub(super) submit: Option<Row>,
    pub(super) lock: Option<Row>,
    /// Each can land at any time, or never.
    pub(super) late_writes: Vec<Swap>,
    pub(super) landed: Effects,
    /// Each can land within this many ticks, or never.
    pub(super) late_effects: Vec<(Effects, u8)>,
    pub(super) actors: Vec<Actor>,
    pub(super) owners: u8,
    pub(super) runs: u8,
    pub(super) has_operated: bool,
    pub(super) may_be_in_doubt: bool,
    /// The record as a restart of the store would bring it back.
    pub(super) snapshot: Option<Row>,
    /// The record has lost a step, so only the steps' checks know what has happened.
    pub(super) has_forgotten: bool,
}

impl Hash for Swap {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.expected, &self.write.value, self.write.ttl).hash(state);
    }
}

impl Hash for Hold {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.id, self.owner, self.submit, self.reason, self.renewals, &self.value).hash(state);
        (self.notes(), self.conduct, self.inherits_grace, &self.progress).hash(state);
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

pub(super) fn notes_in(value: &[u8]) -> Option<Notes<'static>> {
    let (record, rest) = Record::decode(value)?;
    record.submit().and(Notes::decode(rest))
}

impl World {
    pub(super) fn new(scenario: &Scenario) -> Self {
        let mut world = Self::default();
        if scenario.instances[0].terms.kind == Kind::Token {
            world.put(&issue(SUBMIT, [0; 16], Duration::from_hours(1)).write);
        }
        world
    }

    /// The order of the actors makes no difference.
    pub(super) fn fingerprint(&self) -> u64 {
        let actors = self.actors.iter().map(hash).fold(0, u64::wrapping_add);
        let counts = [self.landed, self.owners, self.runs];
        let flags = (self.has_operated, self.may_be_in_doubt, self.has_forgotten, &self.snapshot);
        hash((
            &self.submit,
            &self.lock,
            &self.late_writes,
            &self.late_effects,
            actors,
            counts,
            flags,
        ))
    }

    pub(super) fn new_owner(&mut self) -> Owner {
        self.owners += 1;
        [self.owners; 16]
    }

    fn row(&self, id: RecordId) -> Option<&Row> {
        if id == LOCK { self.lock.as_ref() } else { self.submit.as_ref() }
    }

    pub(super) fn value(&self, id: RecordId) -> Option<&Bytes> {
        self.row(id).map(|row| &row.value)
    }

    pub(super) fn state(&self, id: RecordId) -> Option<State> {
        Some(Record::decode(self.value(id)?)?.0.state)
    }

    pub(super) fn is_in_transaction(&self, id: RecordId) -> bool {
        id == SUBMIT && self.running().any(|run| run.is_in_transaction())
    }

    pub(super) fn running(&self) -> impl Iterator<Item = &ModelRun> {
        self.actors.iter().filter_map(|actor| match actor {
            Actor::Running(run) => Some(run),
            _ => None,
        })
    }

    pub(super) fn read(&self, id: RecordId) -> Option<Found> {
        self.row(id).map(|row| Found {
            value: row.value.clone(),
            time_left: Some(row.ttl - row.age),
            in_transaction: Some(self.is_in_transaction(id)),
        })
    }

    fn put(&mut self, write: &Write) {
        let row = Row { value: write.value.clone(), ttl: write.ttl, age: Duration::ZERO };
        let place = if write.id == LOCK { &mut self.lock } else { &mut self.submit };
        *place = (!write.ttl.is_zero()).then_some(row);
    }

    /// The effects that have landed, or still can.
    pub(super) fn possible(&self) -> Effects {
        self.late_effects.iter().fold(self.landed, |all, (effects, _)| all | effects)
    }

    pub(super) fn pass(&mut self, time: Duration) {
        for row in [&mut self.submit, &mut self.lock].into_iter().flatten() {
            row.age += time;
        }
        self.lock.take_if(|row| row.age >= row.ttl);
    }

    /// No owner writes a submit's value twice, so one that has been replaced never comes back.
    pub(super) fn forget_doomed_writes(&mut self) {
        let writes = self.late_writes.clone();
        let current = self.value(SUBMIT).cloned();
        self.late_writes.retain(|swap| {
            let follows = |other: &Swap| swap.expected.as_ref() == Some(&other.write.value);
            swap.write.id == LOCK || swap.expected == current || writes.iter().any(follows)
        });
    }
}

impl Turn<'_> {
    /// `None` is an error, after which the write can still land.
    pub(super) fn write(&mut self, swap: &Swap) -> Option<Written> {
        if self.fault("write late, lost or unanswered") {
            self.world.late_writes.push(swap.clone());
            return None;
        }
        let written = self.apply(swap);
        if written == Written::Applied && self.fault("write repeated") {
            if self.maybe("the copy is answered") {
                return Some(self.apply(swap));
            }
            self.world.late_writes.push(swap.clone());
        }
        Some(written)
    }

    pub(super) fn apply(&mut self, swap: &Swap) -> Written {
        self.is_void |= self.world.is_in_transaction(swap.write.id);
        let found = self.world.value(swap.write.id);
        if found != swap.expected.as_ref() {
            return found.cloned().map_or(Written::Absent, Written::Found);
        }
        self.overwrite(&swap.write);
        Written::Applied
    }

    pub(super) fn overwrite(&mut self, write: &Write) {
        let was_done = matches!(self.world.state(write.id), Some(State::Done { .. }));
        self.require(!was_done, "a done record stays");
        let before = self.world.value(write.id).cloned().unwrap_or_default();
        self.require(write.id == LOCK || before != write.value, "every value is new");
        self.world.put(write);

        let Some(before) = notes_in(&before).filter(|notes| notes.has_begun) else { return };
        let other = Wish { payload: Some([2; 32]), ..WISH };
        let met = meet(&self.scenario.instances[0].terms, other, self.world.read(SUBMIT).as_ref());
        self.require(matches!(met, Next::Refuse(Verdict::Reused)), "a step fixes the payload");
        if !matches!(self.world.state(SUBMIT), Some(State::Done { .. })) {
            let after = notes_in(&write.value).unwrap_or_default();
            let mut finished = before.steps.iter().filter(|step| step.state != StepState::Open);
            let are_kept = finished.all(|step| after.steps.contains(step));
            self.require(are_kept, "a finished step is never dropped");
            let dropped = before.open_steps().filter(|name| after.step(name).is_none()).count();
            self.require(dropped <= 1, "undoing one step touches no other");
            if after.open_steps().count() > 1 {
                self.note("two open steps");
            }
        }
    }

    /// The store restarts from its snapshot, and the instances with it, so nobody remembers more.
    /// An effect that is on its way lands before the snapshot's lease has lapsed, or never.
    pub(super) fn restore_snapshot(&mut self) {
        self.note("snapshot restored");
        let world = &mut self.world;
        self.is_void |= !world.late_effects.is_empty();
        (world.submit, world.has_forgotten, world.may_be_in_doubt) =
            (world.snapshot.take(), true, true);
        world.actors.clear();
        world.late_writes.clear();
    }

    pub(super) fn land(&mut self, effects: Effects) {
        let instance = &self.scenario.instances[0];
        let is_repeatable =
            |op: &Op| matches!(*op, Op::Step(_, e, Recovery::Repeat) if e == effects);
        let may_repeat =
            instance.terms.on_doubt == OnDoubt::Rerun || instance.handler.iter().any(is_repeatable);
        self.require(may_repeat || self.world.landed & effects == 0, "no effect happens twice");
        self.world.landed |= effects;
    }

    /// It counts as a fault if it overtakes someone who is at work.
    pub(super) fn tick(&mut self) {
        let mut overtakes = false;
        for actor in &mut self.world.actors {
            let has_lapsed = match actor {
                Actor::Running(run) => &mut run.has_lapsed,
                Actor::Settling(settling) => &mut settling.has_lapsed,
                Actor::Claiming(_) | Actor::Operating(_) => continue,
            };
            overtakes |= !std::mem::replace(has_lapsed, true);
        }
        if overtakes {
            self.spend_fault();
            self.world.may_be_in_doubt = true;
        }
        self.pass_tick();
    }

    pub(super) fn pass_tick(&mut self) {
        let world = &mut self.world;
        world.pass(TICK);
        world.late_effects.iter_mut().for_each(|(_, ticks)| *ticks -= 1);
        world.late_effects.retain(|(_, ticks)| *ticks > 0);
        // More time changes nothing, and would make the states endless.
        let longest = match world.state(SUBMIT) {
            Some(State::Pending { .. }) => 2 * TICK,
            Some(State::InDoubt { .. }) => TICK,
            _ => Duration::ZERO,
        };
        world.submit.iter_mut().for_each(|row| row.age = row.age.min(longest));
    }

    /// An answer is the set of effects that it tells of.
    pub(super) fn check_record(&mut self) {
        let world = &self.world;
        let (holds, promise) = match world.state(SUBMIT) {
            None | Some(State::Free { .. }) => {
                (world.possible() == 0 || world.has_forgotten, "a free key had no effect")
            }
            Some(State::Done { .. }) => {
                let matters = |effects: Effects| effects & !self.scenario.retired;
                let told = world.value(SUBMIT).and_then(|value| value.last().copied()).map(matters);
                let is_true = [world.landed, world.possible()].map(matters).map(Some) == [told; 2];
                (is_true, "an answer has its effects, and no others")
            }
            Some(State::Pending { .. } | State::InDoubt { .. }) => (
                world.may_be_in_doubt || !world.actors.is_empty(),
                "only a crash, a lapse or an unknown ending leaves doubt",
            ),
        };
        self.require(holds, promise);
    }
}
