//! A search of every state, breadth first, and with fewer faults before more.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::time::Instant;

use super::progress::{essence, rescue};
use super::scenarios::Scenario;
use super::turn::{Actor, Move, Turn};
use super::world::{SUBMIT, World};
use crate::format::State;

/// How a state was first reached: from which, by which move, and what happened.
type Arrival = (usize, Move, Vec<&'static str>);

/// # Panics
///
/// With the moves that lead to a broken promise.
pub(super) fn explore(scenario: &Scenario) {
    let started = Instant::now();
    let (mut seen, mut rescued, mut occurred) = (HashSet::new(), HashSet::new(), BTreeSet::new());
    let mut origins: Vec<Arrival> = Vec::new();
    // By the faults that are left. A state that comes again with fewer has nothing new to show.
    let mut queues = vec![VecDeque::new(); usize::from(scenario.faults) + 1];
    let first = World::new(scenario);
    queues[usize::from(scenario.faults)].push_back((first, (0, Move::Tick, Vec::new())));

    for faults_left in (0..=scenario.faults).rev() {
        while let Some((world, origin)) = queues[usize::from(faults_left)].pop_front() {
            if !seen.insert(world.fingerprint()) {
                continue;
            }
            let here = origins.len();
            origins.push(origin);
            if world.actors.is_empty() && rescued.insert(essence(&world)) {
                for &by in scenario.rescues {
                    if let Err(broken) = rescue(scenario, &world, by) {
                        fail(&origins, &broken);
                    }
                }
            }
            for next in moves(scenario, &world, faults_left > 0) {
                for turn in outcomes(scenario, &world, faults_left, next) {
                    occurred.extend(turn.events.iter().copied());
                    if let Some(promise) = turn.broken {
                        origins.push((here, next, turn.events));
                        fail(&origins, promise);
                    }
                    let queue = &mut queues[usize::from(turn.faults_left)];
                    queue.push_back((turn.world, (here, next, turn.events)));
                }
            }
        }
    }
    println!("{} states, {} at rest, in {:.1?}", seen.len(), rescued.len(), started.elapsed());
    for event in scenario.must_occur {
        assert!(occurred.contains(event), "this never happened: {event}");
    }
}

fn moves(scenario: &Scenario, world: &World, may_fail: bool) -> Vec<Move> {
    let is_doomed =
        |actor: &Actor| matches!(actor, Actor::Claiming(claim) if claim.is_doomed(world));
    if let Some(doomed) = world.actors.iter().position(is_doomed) {
        return vec![Move::Advance(doomed)];
    }
    let mut moves = vec![Move::Tick];
    if world.runs < scenario.runs {
        for (n, instance) in scenario.instances.iter().enumerate() {
            moves.extend((!instance.handler.is_empty()).then_some(Move::Request(n)));
            moves.extend(instance.terms.reconciler.is_some().then_some(Move::Sweep(n)));
        }
    }
    if scenario.forgets_steps && !world.has_forgotten {
        let is_unsettled = matches!(world.state(SUBMIT), Some(State::Pending { .. }));
        moves.extend((is_unsettled && world.snapshot.is_none()).then_some(Move::Snapshot));
        moves.extend(world.snapshot.is_some().then_some(Move::Restore));
    }
    moves.extend((scenario.has_operator && !world.has_operated).then_some(Move::Operate));
    for (n, actor) in world.actors.iter().enumerate() {
        moves.push(Move::Advance(n));
        match actor {
            Actor::Running(_) if may_fail => moves.extend([Move::Renew(n), Move::Crash(n)]),
            Actor::Settling(_) if may_fail => moves.push(Move::Crash(n)),
            _ => {}
        }
    }
    moves.extend((0..world.late_writes.len()).map(Move::LandWrite));
    moves.extend((0..world.late_effects.len()).map(Move::LandEffect));
    moves
}

/// Makes the move once for each way in which its choices can fall.
fn outcomes<'a>(scenario: &'a Scenario, world: &World, faults: u8, next: Move) -> Vec<Turn<'a>> {
    let (mut turns, mut choices) = (Vec::new(), Vec::new());
    loop {
        let mut turn = Turn::new(scenario, world.clone(), faults);
        turn.choices = choices;
        turn.make(next);
        choices = std::mem::take(&mut turn.choices);
        turns.extend((!turn.is_void).then_some(turn));
        let Some(last_no) = choices.iter().rposition(|happens| !happens) else { return turns };
        choices.truncate(last_no);
        choices.push(true);
    }
}

/// Tells the way to the last of `origins`.
fn fail(origins: &[Arrival], broken: &str) -> ! {
    let (mut at, mut story) = (origins.len() - 1, String::new());
    while at > 0 {
        let (before, made, events) = &origins[at];
        story.insert_str(0, &format!("\n  {made:?} {events:?}"));
        at = *before;
    }
    panic!("broken: {broken}{story}");
}
