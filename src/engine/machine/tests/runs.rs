//! A handler or a reconciler at work, as `engine::steps` and `engine::commit` drive it.

use std::time::Duration;

use super::super::meet::Reason;
use super::super::{
    Answer, Ending, Finding, Hold, Obstacle, Plan, Reconciled, Recovery, Renewed, Swap,
};
use super::scenarios::{Effects, Op};
use super::turn::{Actor, Turn};
use super::world::{LOCK, SUBMIT, notes_in};
use crate::engine::notes::StepState;
use crate::engine::terms::{OnDoubt, Terms};

#[derive(Clone, Hash)]
pub(super) struct Run {
    instance: usize,
    hold: Hold,
    lock: Option<Hold>,
    /// How many of its ops are behind it.
    at: usize,
    stage: Stage,
    /// The effects that it knows of.
    known: Effects,
    pub(super) has_lapsed: bool,
}

/// What a run does next within an op.
#[derive(Clone, Copy, PartialEq, Hash)]
enum Stage {
    Plan,
    Open,
    Call,
    Record,
    Begin,
    Commit,
}

/// Why a run goes no further.
enum Stop {
    /// With a success, or with a refusal of its own.
    Answers,
    /// With a status that says that nothing happened.
    Fails,
    Breaks,
    Crashes,
    HasCommitted,
}

pub(super) fn answer(effects: Effects) -> Answer {
    Answer { bytes: vec![effects], brief: 1 }
}

impl Run {
    pub(super) fn new(instance: usize, hold: Hold) -> Self {
        Self { instance, hold, lock: None, at: 0, stage: Stage::Plan, known: 0, has_lapsed: false }
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.stage == Stage::Commit
    }

    pub(super) fn holds_lock(&self) -> bool {
        self.lock.is_some() || self.hold.id == LOCK
    }

    /// A transaction stands in for the lease from the moment that it is asked for.
    pub(super) fn must_stop(&self, terms: &Terms) -> bool {
        terms.recovers() && self.has_lapsed && !matches!(self.stage, Stage::Begin | Stage::Commit)
    }

    fn is_lookup(&self) -> bool {
        matches!(self.hold.reason, Reason::Lookup { .. })
    }

    fn next_op(&mut self, effects: Effects) {
        (self.at, self.stage, self.known) = (self.at + 1, Stage::Plan, self.known | effects);
    }
}

impl Turn<'_> {
    pub(super) fn advance(&mut self, mut run: Run) {
        let instance = &self.scenario.instances[run.instance];
        let (terms, ops) = (&instance.terms, instance.handler);
        let ops = if run.is_lookup() { instance.reconciler } else { ops };
        let result = match ops.get(run.at) {
            // The write that opens a step may have been sent before the lapse.
            Some(&op @ Op::Step(..)) if run.stage == Stage::Plan => {
                self.perform(&mut run, terms, op)
            }
            _ if run.must_stop(terms) => Err(Stop::Breaks),
            None => Err(Stop::Answers),
            Some(&op) => self.perform(&mut run, terms, op),
        };
        match result {
            Ok(()) if run.at < ops.len() => self.world.actors.push(Actor::Running(run)),
            Ok(()) => self.finish(run, terms, &Stop::Answers),
            Err(stop) => self.finish(run, terms, &stop),
        }
    }

    pub(super) fn renew(&mut self, mut run: Run) {
        let terms = &self.scenario.instances[run.instance].terms;
        self.is_void |= run.must_stop(terms) || matches!(run.stage, Stage::Begin | Stage::Commit);
        let swap = run.hold.renew(terms);
        if self.maybe("renewal late, lost or unanswered") {
            self.world.late_writes.push(swap);
        } else {
            let written = self.apply(&swap);
            run.hold.after_renewal(swap, written);
        }
        self.world.actors.push(Actor::Running(run));
    }

    fn perform(&mut self, run: &mut Run, terms: &Terms, op: Op) -> Result<(), Stop> {
        match (op, run.stage) {
            (Op::Lock, _) => {
                run.lock = self.take_lock(run.instance);
                if run.lock.is_none() {
                    self.note("busy");
                    return Err(Stop::Fails);
                }
                run.next_op(0);
            }
            (Op::Effect(effects), _) => {
                if terms.on_doubt == OnDoubt::Rerun && self.world.possible() != 0 && !run.has_lapsed
                {
                    self.note("rerun");
                    let is_told = run.hold.submit.doubtful;
                    self.require(is_told, "a rerun is told of the doubt");
                }
                self.call(effects)?;
                run.next_op(effects);
            }
            (Op::Step(name, effects, recovery), Stage::Plan) => {
                self.plan(run, terms, name, effects, recovery)?;
            }
            (Op::Step(name, _, recovery), Stage::Open) => self.open(run, terms, name, recovery)?,
            (Op::Step(name, effects, recovery), Stage::Call) => match self.call(effects) {
                Ok(()) => Self::keep_value(run, terms, name, effects),
                Err(Stop::Crashes) => return Err(Stop::Crashes),
                Err(Stop::Fails) => return Err(self.after_harmless_error(run, recovery)),
                // This handler ignores the error, which must not matter.
                Err(_) => {
                    run.hold.fail_step();
                    return Err(Stop::Answers);
                }
            },
            (Op::Step(_, effects, _), Stage::Record) => {
                let swap = run.hold.renew(terms);
                match self.send(run, swap) {
                    Some(Renewed::Again) => {}
                    Some(Renewed::Displaced) => return Err(Stop::Breaks),
                    Some(Renewed::Landed) | None => run.next_op(effects),
                }
            }
            (Op::Step(_, effects, _) | Op::Transaction(effects), Stage::Commit) => {
                self.commit(run, terms, op, effects)?;
            }
            (Op::Step(..) | Op::Transaction(_), _) => self.begin(run)?,
        }
        Ok(())
    }

    /// A call to another service, whose effect can land until the grace is over.
    fn call(&mut self, effects: Effects) -> Result<(), Stop> {
        if self.fault("call fails with no effect") {
            return Err(Stop::Fails);
        }
        if self.mishap("call goes unanswered") {
            // After a crash the grace begins only when the lease lapses.
            let crashes = self.maybe("crash during the call");
            self.world.late_effects.push((effects, 1 + u8::from(crashes)));
            return Err(if crashes { Stop::Crashes } else { Stop::Breaks });
        }
        self.land(effects);
        Ok(())
    }

    fn send(&mut self, run: &mut Run, swap: Swap) -> Option<Renewed> {
        self.write(&swap).map(|written| run.hold.after_renewal(swap, written))
    }

    fn plan(
        &mut self,
        run: &mut Run,
        terms: &Terms,
        name: &str,
        effects: Effects,
        recovery: Recovery,
    ) -> Result<(), Stop> {
        if run.at == 0 && run.hold.submit.doubtful && !run.is_lookup() && self.fault("early 4xx") {
            return Err(Stop::Answers);
        }
        run.hold.is_covered = true;
        match run.hold.plan_step(terms, name, recovery) {
            Err(_) => {
                self.note("step refused");
                return Err(Stop::Answers);
            }
            Ok(Plan::Replay(value)) => {
                self.note("step replayed");
                run.next_op(value[0]);
            }
            Ok(Plan::Check) if self.world.landed & effects != 0 => {
                self.note("check finds it");
                Self::keep_value(run, terms, name, effects);
            }
            Ok(Plan::Check) if run.hold.after_empty_check().is_err() => {
                self.note("check within the grace");
                return Err(Stop::Answers);
            }
            Ok(_) if recovery == Recovery::Transaction => {
                run.hold.begin_step(terms);
                run.stage = Stage::Begin;
            }
            Ok(_) => return self.open(run, terms, name, recovery),
        }
        Ok(())
    }

    fn open(
        &mut self,
        run: &mut Run,
        terms: &Terms,
        name: &str,
        recovery: Recovery,
    ) -> Result<(), Stop> {
        let swap = run.hold.open_step(terms, name);
        self.require(swap.write.is_claim, "a step's write is as durable as a claim");
        match self.send(run, swap) {
            Some(Renewed::Again) => run.stage = Stage::Open,
            Some(Renewed::Landed) => {
                let notes = self.world.value(SUBMIT).and_then(|value| notes_in(value));
                let steps = notes.unwrap_or_default().steps;
                let finished = steps.iter().filter(|step| step.state != StepState::Open).count();
                let is_recorded = (finished, steps.len()) == (run.at, run.at + 1)
                    && self.world.value(SUBMIT).is_some_and(|value| *value == run.hold.value);
                self.require(is_recorded, "a step starts only once it and those before are stored");
                run.stage = Stage::Call;
            }
            Some(Renewed::Displaced) | None => {
                self.world.may_be_in_doubt = true;
                run.hold.undo_step(recovery);
                run.hold.obstruct(Obstacle::Passing);
                return Err(Stop::Answers);
            }
        }
        Ok(())
    }

    fn keep_value(run: &mut Run, terms: &Terms, name: &str, effects: Effects) {
        run.hold.finish_step(terms, name, Some(vec![effects]));
        run.stage = Stage::Record;
    }

    fn after_harmless_error(&mut self, run: &mut Run, recovery: Recovery) -> Stop {
        self.world.may_be_in_doubt = true;
        run.hold.undo_step(recovery);
        if self.maybe("the handler gives its own 4xx") { Stop::Answers } else { Stop::Fails }
    }

    /// Locks the row, if it holds this owner's value.
    fn begin(&mut self, run: &mut Run) -> Result<(), Stop> {
        self.is_void |= self.world.is_in_transaction(SUBMIT);
        run.hold.is_covered = true;
        let found = self.world.value(SUBMIT).cloned().unwrap_or_default();
        if found != run.hold.value && !run.hold.adopt(&found) {
            return Err(Stop::Breaks);
        }
        run.stage = Stage::Commit;
        Ok(())
    }

    fn commit(
        &mut self,
        run: &mut Run,
        terms: &Terms,
        op: Op,
        effects: Effects,
    ) -> Result<(), Stop> {
        let Op::Step(name, _, recovery) = op else {
            return Err(self.commit_run(run, terms, effects));
        };
        if self.fault("rollback") {
            return Err(self.after_harmless_error(run, recovery));
        }
        let (write, _) = run.hold.transaction_step(terms, name, Some(vec![effects]));
        let is_unanswered = self.mishap("commit unanswered");
        if !is_unanswered || self.maybe("it has landed") {
            self.overwrite(&write);
            self.land(effects);
        }
        if is_unanswered {
            run.hold.fail_step();
            return Err(Stop::Answers);
        }
        run.hold.after_transaction_step(&write);
        run.has_lapsed = false;
        run.next_op(effects);
        Ok(())
    }

    fn commit_run(&mut self, run: &mut Run, terms: &Terms, effects: Effects) -> Stop {
        if self.fault("rollback") {
            return Stop::Fails;
        }
        if self.mishap("the handler commits by itself") {
            self.overwrite(&run.hold.marker(terms));
            self.land(effects);
            run.hold.effect_began = self.maybe("the layer notices");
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

    fn finish(&mut self, mut run: Run, terms: &Terms, stop: &Stop) {
        let has_steps = run.hold.has_begun_steps(terms);
        let ending = match stop {
            Stop::Crashes | Stop::HasCommitted => return,
            _ if run.is_lookup() => self.conclude_lookup(&mut run, stop),
            Stop::Answers if !has_steps && terms.resumable => Ending::Failed,
            Stop::Answers if !has_steps || run.hold.may_finish() => Ending::Done(answer(run.known)),
            Stop::Fails if !has_steps => Ending::Failed,
            _ => Ending::Unknown,
        };
        if terms.resumable && !has_steps && !run.has_lapsed {
            let is_harmless = self.world.possible() == 0;
            self.require(is_harmless, "no client hears of failure once a step has begun");
        }
        if let Some(lock) = run.lock {
            self.end(run.instance, lock, &ending, run.has_lapsed);
        }
        self.end(run.instance, run.hold, &ending, run.has_lapsed);
    }

    fn conclude_lookup(&mut self, run: &mut Run, stop: &Stop) -> Ending {
        let (instance, all) = (&self.scenario.instances[run.instance], self.scenario.effects);
        let finding = match stop {
            Stop::Answers if instance.handler.is_empty() => Finding::NoEffect,
            Stop::Answers if run.known == all => Finding::Done(answer(all)),
            Stop::Answers if instance.reconciler.is_empty() && !self.fault("lookup fails") => {
                self.look_up(&run.hold.notes())
            }
            _ => Finding::CannotTell,
        };
        let is_done = matches!(finding, Finding::Done(_));
        let (ending, reconciled) = run.hold.after_lookup(finding);
        self.require(is_done == matches!(ending, Ending::Done(_)), "done is believed at once");
        self.note(match reconciled {
            Reconciled::Done => "found done",
            Reconciled::Freed => "found no effect",
            Reconciled::Unsettled => "no effect within the grace",
            Reconciled::Failed => "cannot tell",
        });
        ending
    }
}
