//! An operator, who settles a doubt by what the books say.

use bytes::Bytes;

use super::super::resolve::grace_left;
use super::super::{Finding, RecordState, ResolveError, resolve, state_of};
use super::runs::answer;
use super::scenarios::Op;
use super::turn::{Actor, Turn};
use super::world::{SUBMIT, notes_in};
use crate::format::Notes;

/// It has looked a doubt up, and has yet to say what it found.
#[derive(Clone, Hash)]
pub(super) struct Operator {
    seen: Bytes,
    books: Books,
}

/// What the provider's books show to have landed.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum Books {
    Everything,
    /// The open step has taken these effects.
    OpenStep(&'static str, u8),
    /// It speaks of the open step, if there are steps.
    Nothing,
}

impl Turn<'_> {
    pub(super) fn look_up(&self, notes: &Notes<'_>) -> Books {
        let (landed, open) = (self.world.landed, notes.open_steps().last());
        let landed_step = |op: &Op| match *op {
            Op::Step(name, effects, _) if Some(name) == open && landed & effects != 0 => {
                Some(Books::OpenStep(name, effects))
            }
            _ => None,
        };
        if landed == self.scenario.effects {
            return Books::Everything;
        }
        let mut ops = self.scenario.instances.iter().flat_map(|instance| instance.handler);
        ops.find_map(landed_step).unwrap_or(Books::Nothing)
    }

    /// Does as the manual says: makes sure that the run is over, waits for the grace, and looks.
    pub(super) fn look_as_operator(&mut self) {
        let terms = &self.scenario.instances[0].terms;
        let is_under_way = |actor: &Actor| matches!(actor, Actor::Running(_)) && !terms.recovers();
        let Some(found) = self.world.read(SUBMIT) else { return };
        if state_of(&found) != Some(RecordState::InDoubt)
            || !grace_left(terms, &found).is_zero()
            || self.world.actors.iter().any(is_under_way)
            // A run that is not dropped at its lapse can make its call after the grace.
            || (!terms.recovers() && !self.world.late_effects.is_empty())
        {
            return;
        }
        let mut books = self.look_up(&notes_in(&found.value).unwrap_or_default());
        if self.scenario.is_operator_wrong && books != Books::Nothing {
            self.note("wrongly resolved");
            (books, self.world.has_forgotten) = (Books::Nothing, true);
        }
        self.world.has_operated = true;
        self.world.actors.push(Actor::Operating(Operator { seen: found.value, books }));
    }

    pub(super) fn resolve(&mut self, operator: &Operator) {
        let terms = &self.scenario.instances[0].terms;
        let Some(found) = self.world.read(SUBMIT) else { return };
        if state_of(&found) != Some(RecordState::InDoubt) {
            return self.note("finding out of date");
        }
        let (finding, event) = match operator.books {
            Books::Everything => (Finding::Done(answer(self.scenario.effects)), "resolved as done"),
            Books::OpenStep(name, effects) => {
                (Finding::StepDone(name.to_owned(), vec![effects]), "step resolved as done")
            }
            Books::Nothing => (Finding::NoEffect, "resolved as no effect"),
        };
        let owner = [self.world.owners + 1; 16];
        match resolve(terms, SUBMIT, &found, &operator.seen, owner, finding) {
            Ok(swap) => {
                self.world.owners += 1;
                self.note(event);
                self.write(&swap);
            }
            Err(ResolveError::Changed) => self.note("finding out of date"),
            Err(ResolveError::WithinGrace { .. } | ResolveError::NoOpenStep) => {}
            Err(_) => self.require(false, "a finding from the books is taken"),
        }
    }
}
