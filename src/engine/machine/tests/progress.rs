//! Once the faults stop, the submit ends.

use std::time::Duration;

use super::scenarios::{Scenario, TICK};
use super::turn::{Actor, Move, Turn};
use super::world::{LOCK, SUBMIT, World, hash, notes_in};
use crate::format::State;

/// Several rounds make a grace, so that it has to be carried from each to the next.
const ROUND: Duration = Duration::from_millis(400);
const MAX_ROUNDS: usize = 40;

/// Who goes on trying. The client makes no pause: time passes while its run holds the record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Rescue {
    Retries,
    Sweeps,
    RetriesAndSweeps,
    /// This client pauses, since the operator waits for the grace.
    RetriesAndOperator,
}

/// What is left of a world at rest, without the names of its owners.
pub(super) fn essence(world: &World) -> u64 {
    let submit = world.submit.as_ref().map(|row| {
        let mut notes = notes_in(&row.value).unwrap_or_default();
        notes.lookups.iter_mut().for_each(|lookups| lookups.run = [0; 16]);
        let mut bytes = Vec::new();
        notes.append_to(&mut bytes);
        (bytes, row.age)
    });
    let [submit_state, lock_state] = [SUBMIT, LOCK].map(|id| {
        world.state(id).map(|state| match state {
            State::Pending { submit, .. } => (0, submit.doubtful),
            State::InDoubt { submit } => (1, submit.doubtful),
            State::Done { .. } => (2, false),
            State::Free { .. } => (3, false),
        })
    });
    hash((submit, submit_state, lock_state, world.landed))
}

/// # Errors
///
/// With the promise that is broken.
pub(super) fn rescue(scenario: &Scenario, world: &World, rescue: Rescue) -> Result<(), String> {
    let world = World { late_writes: Vec::new(), late_effects: Vec::new(), ..world.clone() };
    let mut turn = Turn::new(scenario, world, 0);
    let clients =
        (0..scenario.instances.len()).filter(|&n| !scenario.instances[n].handler.is_empty());
    for client in clients.cycle().take(MAX_ROUNDS) {
        if turn.broken.is_some() || turn.has_ended(rescue) {
            break;
        }
        if rescue != Rescue::Sweeps {
            turn.make(Move::Request(client));
        }
        turn.play_out(ROUND);
        match rescue {
            Rescue::Retries => {}
            Rescue::Sweeps | Rescue::RetriesAndSweeps => turn.make(Move::Sweep(0)),
            Rescue::RetriesAndOperator => {
                turn.world.pass(TICK);
                turn.make(Move::Operate);
            }
        }
        turn.play_out(Duration::ZERO);
    }
    turn.require(turn.has_ended(rescue), "the submit ends once the faults stop");
    turn.broken.map_or(Ok(()), |promise| Err(format!("{promise}, by {rescue:?}")))
}

impl Turn<'_> {
    fn has_ended(&self, rescue: Rescue) -> bool {
        match self.world.state(if self.scenario.effects == 0 { LOCK } else { SUBMIT }) {
            Some(State::Done { .. }) => true,
            None | Some(State::Free { .. }) => rescue == Rescue::Sweeps,
            Some(State::Pending { .. } | State::InDoubt { .. }) => false,
        }
    }

    /// Lets everyone finish. `time` passes after the claim, if there is one.
    fn play_out(&mut self, time: Duration) {
        if matches!(self.world.actors[..], [Actor::Claiming(_)]) {
            self.make(Move::Advance(0));
        }
        self.world.pass(time);
        while !self.world.actors.is_empty() && self.broken.is_none() {
            self.make(Move::Advance(0));
        }
    }
}
