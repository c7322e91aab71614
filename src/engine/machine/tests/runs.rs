//! A handler or a reconciler at work, and how it ends.

use super::super::{Answer, Ending, Event, Hold, Renewed, Report, Ruling};
use super::outsiders::Books;
use super::scenarios::{Effects, Op};
use super::turn::{Actor, Turn};
use super::world::LOCK;
use crate::engine::terms::{Mode, OnDoubt, Terms};

#[derive(Clone, Hash)]
pub(super) struct ModelRun {
    pub(super) instance: usize,
    pub(super) hold: Hold,
    lock: Option<Hold>,
    /// How many of its ops are behind it.
    pub(super) at: usize,
    pub(super) stage: OpStage,
    /// The effects that it knows of.
    known: Effects,
    pub(super) has_lapsed: bool,
    /// It is only a transaction, whose handler has ended.
    pub(super) is_left_behind: bool,
}

/// What a run does next within an op.
#[derive(Clone, Copy, PartialEq, Hash)]
pub(super) enum OpStage {
    Plan,
    Open,
    Call,
    Record,
    Begin,
    Commit,
}

/// Why a run goes no further.
pub(super) enum Stop {
    /// With a success, or with a refusal of its own.
    Answers,
    /// With a status that says that nothing happened.
    Fails,
    Breaks,
    Crashes,
    HasCommitted,
}

pub(super) fn answer(effects: Effects) -> Answer {
    Answer { bytes: vec![effects], brief: 1, ..Answer::default() }
}

impl ModelRun {
    pub(super) fn new(instance: usize, hold: Hold) -> Self {
        Self {
            instance,
            hold,
            lock: None,
            at: 0,
            stage: OpStage::Plan,
            known: 0,
            has_lapsed: false,
            is_left_behind: false,
        }
    }

    pub(super) fn is_in_transaction(&self) -> bool {
        self.stage == OpStage::Commit
    }

    pub(super) fn holds_lock(&self) -> bool {
        self.lock.is_some() || self.hold.id == LOCK
    }

    /// A transaction stands in for the lease from the moment that it is asked for.
    pub(super) fn must_stop(&self, terms: &Terms) -> bool {
        terms.recovers()
            && self.has_lapsed
            && !matches!(self.stage, OpStage::Begin | OpStage::Commit)
    }

    pub(super) fn is_lookup(&self) -> bool {
        self.hold.is_lookup()
    }

    pub(super) fn next_op(&mut self, effects: Effects) {
        self.hold.hand_over_step();
        (self.at, self.stage, self.known) = (self.at + 1, OpStage::Plan, self.known | effects);
    }
}

impl Turn<'_> {
    pub(super) fn advance(&mut self, mut run: ModelRun) {
        let instance = &self.scenario.instances[run.instance];
        let (terms, ops) = (&instance.terms, instance.handler);
        let ops = if run.is_lookup() { instance.reconciler } else { ops };
        let result = match ops.get(run.at) {
            // The write that opens a step may have been sent before the lapse.
            Some(&op @ (Op::Step(..) | Op::Retire(_))) if run.stage == OpStage::Plan => {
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

    pub(super) fn renew(&mut self, mut run: ModelRun) {
        let terms = &self.scenario.instances[run.instance].terms;
        self.is_void |=
            run.must_stop(terms) || matches!(run.stage, OpStage::Begin | OpStage::Commit);
        self.is_void |= run.hold.completes_itself();
        let swap = run.hold.renew(terms);
        if self.maybe("renewal late, lost or unanswered") {
            self.world.late_writes.push(swap);
        } else {
            let written = self.apply(&swap);
            run.hold.after_renewal(swap, written);
        }
        self.world.actors.push(Actor::Running(run));
    }

    fn perform(&mut self, run: &mut ModelRun, terms: &Terms, op: Op) -> Result<(), Stop> {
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
            (Op::Step(name, effects, recovery), OpStage::Plan) => {
                self.plan(run, terms, name, effects, recovery)?;
            }
            (Op::Completion(effects), _) => self.complete(run, terms, effects)?,
            (Op::Retire(name), _) => {
                run.hold.note(Event::TookCover);
                run.hold.retire_step(name);
                run.next_op(0);
            }
            (Op::Step(name, ..), OpStage::Open) => self.open(run, terms, name)?,
            (Op::Step(name, effects, _), OpStage::Call) => match self.call(effects) {
                Ok(()) => Self::keep_value(run, terms, name, effects),
                Err(Stop::Crashes) => return Err(Stop::Crashes),
                Err(Stop::Fails) => return Err(self.after_harmless_error(run)),
                // This handler ignores the error, which must not matter.
                Err(_) => {
                    run.hold.fail_step();
                    return Err(Stop::Answers);
                }
            },
            (Op::Step(_, effects, _), OpStage::Record) => {
                // The handler's timeout fires while the value is being stored, and it answers.
                if self.mishap("the handler gives the step up") {
                    return Err(Stop::Answers);
                }
                let swap = run.hold.renew(terms);
                match self.send(run, swap) {
                    Some(Renewed::Again) => {}
                    Some(Renewed::Displaced) => return Err(Stop::Breaks),
                    Some(Renewed::Landed) | None => run.next_op(effects),
                }
            }
            (Op::Step(_, effects, _) | Op::Transaction(effects), OpStage::Commit) => {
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

    fn finish(&mut self, mut run: ModelRun, terms: &Terms, stop: &Stop) {
        let has_steps = run.hold.has_begun_steps(terms);
        let ruling = match stop {
            Stop::Crashes | Stop::HasCommitted => return,
            _ if run.is_lookup() => self.conclude_lookup(&mut run, terms, stop),
            Stop::Answers if !has_steps && terms.mode == Mode::Steps => Ruling::Refused,
            Stop::Answers => Ruling::TookEffect,
            Stop::Fails => Ruling::NoEffect,
            Stop::Breaks => Ruling::Unknown,
        };
        let report = |known| Report { ruling, is_stated: false, answer: answer(known) };
        let (ending, overruled) = run.hold.judge(terms, report(run.known));
        if run.hold.completes_itself() && ruling == Ruling::TookEffect {
            let is_doubt = overruled.is_some() && run.hold.is_left_in_doubt();
            self.require(is_doubt, "a success that has committed no completion is in doubt");
        }
        if run.is_lookup() {
            let is_done = matches!(ending, Ending::Done(_));
            self.require(is_done == (ruling == Ruling::TookEffect), "done is trusted at once");
            self.note(match (&ending, overruled) {
                (Ending::Done(_), _) => "found done",
                (Ending::Failed, _) => "found no effect",
                (Ending::Unknown, Some(_)) => "no effect within the grace",
                (Ending::Unknown, None) => "cannot tell",
            });
        }
        if terms.mode == Mode::Steps && !has_steps && !run.has_lapsed {
            let is_harmless = self.world.possible() == 0 || self.world.has_forgotten;
            self.require(is_harmless, "no client hears of failure once a step has begun");
        }
        if let Some(lock) = run.lock {
            self.end(run.instance, lock, &ending, run.has_lapsed);
        }
        self.end(run.instance, run.hold, &ending, run.has_lapsed);
    }

    fn conclude_lookup(&mut self, run: &mut ModelRun, terms: &Terms, stop: &Stop) -> Ruling {
        let (instance, all) = (&self.scenario.instances[run.instance], self.scenario.effects);
        let books = match stop {
            Stop::Answers if instance.handler.is_empty() => Books::Nothing,
            Stop::Answers if run.known == all => Books::Everything,
            Stop::Answers if instance.reconciler.is_empty() && !self.fault("lookup fails") => {
                self.look_up(run.hold.notes())
            }
            _ => return Ruling::Unknown,
        };
        match books {
            Books::Everything => {
                run.known = all;
                return Ruling::TookEffect;
            }
            Books::OpenStep(name, effects) => {
                let finished = run.hold.finish_step_by_lookup(terms, name, vec![effects]);
                self.require(finished.is_ok(), "a finding from the books is taken");
            }
            Books::Nothing => {}
        }
        Ruling::NoEffect
    }
}
