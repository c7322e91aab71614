//! Steps and transactions, as `engine::steps` and `engine::run` drive them.

use std::time::Duration;

use super::super::{Ending, Event, Plan, Recovery, Renewed, StepSpec, Swap};
use super::runs::{ModelRun, OpStage, Stop, answer};
use super::scenarios::{Effects, Op};
use super::turn::Turn;
use super::world::{SUBMIT, notes_in};
use crate::engine::terms::Terms;
use crate::format::StepState;

impl Turn<'_> {
    pub(super) fn send(&mut self, run: &mut ModelRun, swap: Swap) -> Option<Renewed> {
        self.write(&swap).map(|written| run.hold.after_renewal(swap, written))
    }

    pub(super) fn plan(
        &mut self,
        run: &mut ModelRun,
        terms: &Terms,
        name: &str,
        effects: Effects,
        recovery: Recovery,
    ) -> Result<(), Stop> {
        if run.at == 0 && run.hold.submit.doubtful && !run.is_lookup() && self.fault("early 4xx") {
            return Err(Stop::Answers);
        }
        run.hold.note(Event::TookCover);
        let is_added = name == self.scenario.instances[run.instance].added;
        match run.hold.plan_step(terms, StepSpec { name, recovery, is_added }) {
            Err(_) => {
                self.note("step refused");
                return Err(Stop::Answers);
            }
            Ok(Plan::Replay(value)) => {
                self.note("step replayed");
                run.next_op(value[0]);
            }
            Ok(Plan::Check) if self.mishap("check fails") => {
                run.hold.fail_check();
                return Err(Stop::Breaks);
            }
            Ok(Plan::Check) if self.world.landed & effects != 0 => {
                let is_open = run.hold.notes().step(name).is_some();
                self.note(if is_open {
                    "check finds it"
                } else {
                    "check finds an unrecorded step"
                });
                Self::keep_value(run, terms, name, effects);
            }
            Ok(Plan::Check) if run.hold.after_empty_check().is_err() => {
                self.note("check within the grace");
                return Err(Stop::Answers);
            }
            Ok(_) if run.hold.begin_step(terms).is_err() => return Err(Stop::Answers),
            Ok(_) if recovery == Recovery::Transaction => {
                run.hold.start_effect();
                run.stage = OpStage::Begin;
            }
            Ok(_) => return self.open(run, terms, name),
        }
        Ok(())
    }

    pub(super) fn open(
        &mut self,
        run: &mut ModelRun,
        terms: &Terms,
        name: &str,
    ) -> Result<(), Stop> {
        let swap = run.hold.open_step(terms, name);
        self.require(swap.write.is_claim, "a step's write is as durable as a claim");
        match self.send(run, swap) {
            Some(Renewed::Again) => run.stage = OpStage::Open,
            Some(Renewed::Landed) => {
                let notes = self.world.value(SUBMIT).and_then(|value| notes_in(value));
                let notes = notes.unwrap_or_default();
                let asked_for = &run.hold.progress.as_ref().unwrap().asked_for;
                let is_stored = |asked: &String| {
                    notes
                        .step(asked)
                        .is_some_and(|state| (*state == StepState::Open) == (asked == name))
                };
                let is_recorded = asked_for.iter().all(is_stored)
                    && self.world.value(SUBMIT).is_some_and(|value| *value == run.hold.value);
                self.require(is_recorded, "a step starts only once it and those before are stored");
                run.hold.start_effect();
                run.stage = OpStage::Call;
            }
            Some(Renewed::Displaced) | None => {
                self.world.may_be_in_doubt = true;
                run.hold.fail_step();
                return Err(Stop::Answers);
            }
        }
        Ok(())
    }

    pub(super) fn keep_value(run: &mut ModelRun, terms: &Terms, name: &str, effects: Effects) {
        run.hold.finish_step(terms, name, Some(vec![effects]));
        run.stage = OpStage::Record;
    }

    pub(super) fn after_harmless_error(&mut self, run: &mut ModelRun) -> Stop {
        self.world.may_be_in_doubt = true;
        run.hold.undo_step();
        if self.maybe("the handler gives its own 4xx") { Stop::Answers } else { Stop::Fails }
    }

    /// Locks the row, if it holds this owner's value.
    pub(super) fn begin(&mut self, run: &mut ModelRun) -> Result<(), Stop> {
        self.is_void |= self.world.is_in_transaction(SUBMIT);
        run.hold.note(Event::TookCover);
        let found = self.world.value(SUBMIT).cloned().unwrap_or_default();
        if found != run.hold.value && !run.hold.adopt(&found) {
            return Err(Stop::Breaks);
        }
        run.stage = OpStage::Commit;
        Ok(())
    }

    pub(super) fn commit(
        &mut self,
        run: &mut ModelRun,
        terms: &Terms,
        op: Op,
        effects: Effects,
    ) -> Result<(), Stop> {
        let Op::Step(name, ..) = op else {
            return Err(self.commit_run(run, terms, effects));
        };
        if self.fault("rollback") {
            return Err(self.after_harmless_error(run));
        }
        // Only a person can clear what that leaves.
        if self.scenario.has_operator && self.mishap("the step commits by itself") {
            self.overwrite(&run.hold.marker(terms));
            self.land(effects);
            run.hold.escape_step(name);
            return Err(if self.maybe("crash") { Stop::Crashes } else { Stop::Answers });
        }
        let (write, _) = run.hold.transaction_step(terms, name, vec![effects]);
        let is_unanswered = self.mishap("commit unanswered");
        if !is_unanswered || self.maybe("it has landed") {
            self.overwrite(&write);
            self.land(effects);
        }
        if is_unanswered {
            run.hold.fail_step();
            return Err(Stop::Answers);
        }
        run.hold.adopt(&write.value);
        run.has_lapsed = false;
        run.next_op(effects);
        Ok(())
    }

    fn commit_run(&mut self, run: &mut ModelRun, terms: &Terms, effects: Effects) -> Stop {
        if self.fault("rollback") {
            return Stop::Fails;
        }
        if self.mishap("the handler commits by itself") {
            self.overwrite(&run.hold.marker(terms));
            self.land(effects);
            if self.maybe("the layer notices") {
                run.hold.note(Event::EffectBegins);
            }
            return if self.maybe("crash") { Stop::Crashes } else { Stop::Breaks };
        }
        let done = run.hold.settle(terms, &Ending::Done(answer(effects)), Duration::ZERO);
        let is_unanswered = self.fault("commit unanswered");
        if !is_unanswered || self.maybe("it has landed") {
            self.overwrite(&done.swap.write);
            self.land(effects);
        }
        if is_unanswered { Stop::Breaks } else { Stop::HasCommitted }
    }
}
