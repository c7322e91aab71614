//! Which step may start, and what an owner writes before and after it.

use std::time::Duration;

use super::hold::{CurrentStep, Hold, Obstacle, Progress, Swap};
use super::meet::{Reason, Verdict};
use crate::engine::notes::{StepRecord, StepState};
use crate::engine::terms::Terms;
use crate::store::{Write, millis};

const MAX_NAME: usize = 128;

/// What a later run may do about a step that is still open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Recovery {
    Stop,
    Check,
    Repeat,
    /// It is left open only by a commit behind the layer's back, and then stops too.
    #[cfg_attr(
        not(any(test, feature = "mysql", feature = "postgres", feature = "sqlite")),
        expect(dead_code)
    )]
    Transaction,
}

pub(crate) enum Plan {
    /// It has finished, with this value.
    Replay(Vec<u8>),
    /// Ask whether it took effect.
    Check,
    Start,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum StepRefusal {
    BadName,
    Repeated,
    TooMany,
    /// This other step is open, or under way.
    AnotherIsOpen(String),
    /// The record holds this step, which the run has not met.
    Unmet(String),
    /// An earlier step's error was ignored.
    AfterFailure,
    InDoubt,
    ValueLost,
    InGrace(Duration),
}

impl Hold {
    pub(crate) fn may_run_steps(&self, terms: &Terms) -> bool {
        terms.resumable && !matches!(self.reason, Reason::Lookup { may_run_steps: false, .. })
    }

    pub(crate) fn plan_step(
        &mut self,
        terms: &Terms,
        name: &str,
        recovery: Recovery,
    ) -> Result<Plan, StepRefusal> {
        let plan = self.judge_step(terms, name, recovery);
        let was_open = self.notes().step(name).is_some();
        let progress = self.progress.get_or_insert_default();
        match plan {
            Ok(Plan::Replay(_)) => progress.asked_for.push(name.to_owned()),
            Ok(Plan::Check | Plan::Start) => {
                let obstacle =
                    if recovery == Recovery::Stop { Obstacle::Lasting } else { Obstacle::Passing };
                progress.asked_for.push(name.to_owned());
                progress.current = Some(CurrentStep { name: name.to_owned(), was_open, obstacle });
            }
            Err(_) => self.obstruct(Obstacle::Lasting),
        }
        plan
    }

    fn judge_step(
        &self,
        terms: &Terms,
        name: &str,
        recovery: Recovery,
    ) -> Result<Plan, StepRefusal> {
        let (notes, none) = (self.notes(), Progress::default());
        let progress = self.progress.as_deref().unwrap_or(&none);
        let others = || notes.steps.iter().filter(|step| step.name != name);
        let unmet = others().find(|step| !progress.has_met(step));
        let open = others().find(|step| step.state == StepState::Open);
        let refusal = match (&progress.current, notes.step(name), unmet, open) {
            _ if !(1..=MAX_NAME).contains(&name.len()) => StepRefusal::BadName,
            _ if progress.asked_for.iter().any(|asked| asked == name) => StepRefusal::Repeated,
            _ if progress.obstacle.is_some() => StepRefusal::AfterFailure,
            (Some(current), ..) => StepRefusal::AnotherIsOpen(current.name.clone()),

            (_, Some(StepState::Finished(value)), ..) => return Ok(Plan::Replay(value.clone())),
            (_, Some(StepState::ValueLost), ..) => StepRefusal::ValueLost,
            // It may be this very step, under the name that it had before a deploy.
            (_, _, Some(unmet), _) => StepRefusal::Unmet(unmet.name.clone()),
            (_, _, _, Some(open)) => StepRefusal::AnotherIsOpen(open.name.clone()),

            (_, Some(StepState::Open), ..) => match recovery {
                Recovery::Check => return Ok(Plan::Check),
                Recovery::Repeat => return Ok(Plan::Start),
                Recovery::Stop | Recovery::Transaction => StepRefusal::InDoubt,
            },
            (_, None, ..) if notes.steps.len() >= terms.max_steps => StepRefusal::TooMany,
            (_, None, ..) => return Ok(Plan::Start),
        };
        Err(refusal)
    }

    /// A check found nothing. That counts only if it began after the grace.
    pub(crate) fn after_empty_check(&mut self) -> Result<(), StepRefusal> {
        let grace_left = self.notes().grace_left(Duration::ZERO);
        if grace_left.is_zero() {
            return Ok(());
        }
        self.obstruct(Obstacle::Grace(grace_left));
        Err(StepRefusal::InGrace(grace_left))
    }

    /// From here on the key is never free, and the grace is this run's own.
    pub(crate) fn begin_step(&mut self, terms: &Terms) {
        let (owner, is_lookup) = (self.owner, matches!(self.reason, Reason::Lookup { .. }));
        self.edit(|notes| {
            notes.has_begun = true;
            notes.resumable |= !is_lookup;
            notes.served_ms = 0;
            notes.grace_ms = millis(terms.grace);
            notes.lookups.iter_mut().for_each(|lookups| lookups.run = owner);
        });
        self.submit.doubtful = true;
        self.submit.retention_ms = millis(terms.doubt_retention);
        self.inherits_grace = false;
    }

    /// The write that must land before the step starts. It is as durable as a claim.
    pub(crate) fn open_step(&mut self, terms: &Terms, name: &str) -> Swap {
        self.begin_step(terms);
        self.edit(|notes| notes.set_step(name, StepState::Open));
        let mut swap = self.renew(terms);
        (swap.write.is_claim, swap.write.upholds_run) = (true, true);
        swap
    }

    /// Notes the step's value, for the next write. Returns whether that is within the limit.
    pub(crate) fn finish_step(
        &mut self,
        terms: &Terms,
        name: &str,
        value: Option<Vec<u8>>,
    ) -> bool {
        let used: usize = self.notes().steps.iter().map(value_length).sum();
        let value = value.filter(|value| used.saturating_add(value.len()) <= terms.max_step_values);
        let is_kept = value.is_some();
        self.edit(|notes| {
            notes.set_step(name, value.map_or(StepState::ValueLost, StepState::Finished));
        });
        self.progress.get_or_insert_default().current = None;
        is_kept
    }

    /// The write that commits with a transaction step's rows. This owner learns of it only by
    /// [`adopt`](Self::adopt), so that no other write can record a step that was rolled back.
    pub(crate) fn transaction_step(
        &mut self,
        terms: &Terms,
        name: &str,
        value: Option<Vec<u8>>,
    ) -> (Write, bool) {
        let mut committed = self.clone();
        let is_kept = committed.finish_step(terms, name, value);
        let write = committed.renew(terms).write;
        self.renewals = committed.renewals;
        (write, is_kept)
    }

    pub(crate) fn after_transaction_step(&mut self, committed: &Write) {
        self.adopt(&committed.value);
        self.progress.get_or_insert_default().current = None;
    }

    /// This try of the step had no effect. Returns whether no earlier one had any either, so that
    /// the handler may go on.
    pub(crate) fn undo_step(&mut self, recovery: Recovery) -> bool {
        let current = self.progress.get_or_insert_default().current.take();
        if current.is_some_and(|current| current.was_open) && recovery != Recovery::Check {
            self.obstruct(Obstacle::Passing);
            return false;
        }
        self.edit(|notes| notes.drop_open_step());
        true
    }

    /// The step failed, and may have taken effect.
    pub(crate) fn fail_step(&mut self) {
        let current = self.progress.get_or_insert_default().current.take();
        self.obstruct(current.map_or(Obstacle::Passing, |current| current.obstacle));
    }

    /// A transaction step's rows may have been committed without it.
    pub(crate) fn escape_step(&mut self, name: &str) {
        self.edit(|notes| notes.set_step(name, StepState::Open));
        self.obstruct(Obstacle::Lasting);
    }

    /// Counts a step as met, and gives its state.
    pub(crate) fn read_step(&mut self, name: &str) -> Option<StepState> {
        let state = self.notes().step(name)?.clone();
        let read = &mut self.progress.get_or_insert_default().read;
        if !read.iter().any(|read| read == name) {
            read.push(name.to_owned());
        }
        Some(state)
    }

    /// The first obstacle stands, since later ones follow from it.
    pub(crate) fn obstruct(&mut self, obstacle: Obstacle) {
        self.progress.get_or_insert_default().obstacle.get_or_insert(obstacle);
    }

    pub(crate) fn has_begun_steps(&self, terms: &Terms) -> bool {
        terms.resumable && self.submit.doubtful
    }

    /// Whether the handler's answer may end the submit.
    pub(crate) fn may_finish(&self) -> bool {
        let none = Progress::default();
        let progress = self.progress.as_deref().unwrap_or(&none);
        let is_behind = |step| progress.has_met(step) && step.state != StepState::Open;
        progress.current.is_none()
            && progress.obstacle.is_none()
            && self.notes().steps.iter().all(is_behind)
    }

    /// What the client of a submit that is left unfinished hears. `has_answered` says that the
    /// handler gave an answer that would have ended it.
    pub(crate) fn unfinished(&self, terms: &Terms, has_answered: bool) -> Verdict {
        let progress = self.progress.as_deref();
        let obstacle = progress.and_then(|progress| {
            progress.obstacle.or(progress.current.as_ref().map(|current| current.obstacle))
        });
        // A handler that answers without having met its steps would do so again.
        match obstacle.unwrap_or(if has_answered { Obstacle::Lasting } else { Obstacle::Passing }) {
            Obstacle::Passing => Verdict::InDoubt(Some(Duration::ZERO)),
            Obstacle::Grace(left) => Verdict::InGrace(left),
            // The sweep takes it up once the client has been away that long.
            Obstacle::Lasting => Verdict::InDoubt(terms.reconciler.as_ref().map(|_| terms.grace)),
        }
    }
}

impl Progress {
    fn has_met(&self, step: &StepRecord) -> bool {
        self.asked_for.contains(&step.name) || self.read.contains(&step.name)
    }
}

fn value_length(step: &StepRecord) -> usize {
    match &step.state {
        StepState::Finished(value) => value.len(),
        StepState::Open | StepState::ValueLost => 0,
    }
}
