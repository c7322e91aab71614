//! An operator, and an instance of version 0.1.0, which reads and writes only a value's head.

use bytes::Bytes;

use super::super::{Finding, RecordState, Swap, grace_left, is_same_run, resolve, state_of};
use super::claims::WISH;
use super::runs::answer;
use super::scenarios::Op;
use super::turn::{Actor, Turn};
use super::world::{SUBMIT, notes_in};
use crate::engine::notes::{Notes, StepState};
use crate::engine::record::{FREE_LIFETIME, Record, State, Submit};
use crate::store::{Write, millis};

/// It has looked a doubt up, and has yet to say what it found.
#[derive(Clone, Hash)]
pub(super) struct Operator {
    seen: Bytes,
    is_done: bool,
}

#[derive(Clone, Hash)]
pub(super) struct OldRun {
    claim: Record,
    pub(super) has_lapsed: bool,
}

impl Turn<'_> {
    /// What the books say of a doubt. "No effect" speaks of the open step, if there are steps.
    pub(super) fn look_up(&self, notes: &Notes<'_>) -> Finding {
        let (landed, all) = (self.world.landed, self.scenario.effects);
        let is_open = |name| notes.step(name) == Some(&StepState::Open);
        let has_landed = |op: &Op| match *op {
            Op::Step(name, effects, _) => is_open(name) && landed & effects != 0,
            _ => false,
        };
        if landed == all {
            Finding::Done(answer(all))
        } else if self.scenario.instances[0].handler.iter().any(has_landed) {
            Finding::CannotTell
        } else {
            Finding::NoEffect
        }
    }

    /// Does as the manual says: makes sure that the run is over, waits for the grace, and looks.
    pub(super) fn look_as_operator(&mut self) {
        let terms = &self.scenario.instances[0].terms;
        let is_under_way = |actor: &Actor| match actor {
            Actor::Running(_) => !terms.recovers(),
            actor => matches!(actor, Actor::Old(_)),
        };
        let Some(found) = self.world.read(SUBMIT) else { return };
        if state_of(&found) != Some(RecordState::InDoubt)
            || !grace_left(terms, &found).is_zero()
            || self.world.actors.iter().any(is_under_way)
            // A run that is not dropped at its lapse can make its call after the grace.
            || (!terms.recovers() && !self.world.late_effects.is_empty())
        {
            return;
        }
        let is_done = match self.look_up(&notes_in(&found.value).unwrap_or_default()) {
            Finding::CannotTell => return,
            finding => matches!(finding, Finding::Done(_)),
        };
        self.world.has_operated = true;
        self.world.actors.push(Actor::Operating(Operator { seen: found.value, is_done }));
    }

    pub(super) fn resolve(&mut self, operator: &Operator) {
        let terms = &self.scenario.instances[0].terms;
        let Some(found) = self.world.read(SUBMIT) else { return };
        if state_of(&found) != Some(RecordState::InDoubt)
            || !is_same_run(&operator.seen, &found.value)
        {
            return self.note("finding out of date");
        }
        if operator.is_done || grace_left(terms, &found).is_zero() {
            self.note(if operator.is_done { "resolved as done" } else { "resolved as no effect" });
            let answer = operator.is_done.then(|| answer(self.scenario.effects));
            let swap = resolve(terms, SUBMIT, &found, self.world.new_owner(), answer.as_ref());
            self.write(&swap);
        }
    }

    pub(super) fn old_request(&mut self) {
        let found = self.world.read(SUBMIT);
        let series = match (self.world.state(SUBMIT), found.as_ref().and_then(|f| f.time_left)) {
            (None, _) => None,
            (Some(State::Free { series }), _) => Some(series),
            (Some(State::Pending { submit, .. }), Some(left))
                if submit.has_lapsed(left) && submit.transactional && !submit.doubtful =>
            {
                Some(submit.series)
            }
            _ => return,
        };
        let (terms, owner) = (&self.scenario.instances[0].terms, self.world.new_owner());
        let submit = Submit {
            payload: WISH.payload,
            series: series.unwrap_or(owner),
            retention_ms: millis(terms.retention),
            transactional: false,
            doubtful: false,
        };
        let claim = Record { owner, state: State::Pending { submit, renewals: 0 } };
        let write = Write::claim(SUBMIT, claim.encode(&[]), terms.limits.lease + terms.retention);
        self.apply(&Swap { expected: found.map(|found| found.value), write });
        self.note("old instance runs");
        self.world.runs += 1;
        self.world.actors.push(Actor::Old(OldRun { claim, has_lapsed: false }));
    }

    /// Its lease does not stop it, however long ago that lapsed.
    pub(super) fn end_old_run(&mut self, run: &OldRun) {
        let Some(submit) = run.claim.submit() else { return };
        let all = self.scenario.effects;
        let (state, rest, ttl) = if self.fault("call fails with no effect") {
            (State::Free { series: submit.series }, &[][..], FREE_LIFETIME)
        } else if self.mishap("call goes unanswered") {
            self.world.late_effects.push((all, 1));
            (State::InDoubt { submit }, &[][..], submit.retention())
        } else {
            self.land(all);
            (State::Done { payload: submit.payload }, &[all][..], submit.retention())
        };
        let write = Write::new(SUBMIT, Record { state, ..run.claim }.encode(rest), ttl);
        self.apply(&Swap { expected: Some(run.claim.encode(&[])), write });
    }
}
