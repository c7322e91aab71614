//! Which step may start, and what an owner writes before and after it.

use std::time::Duration;

use super::hold::{CurrentStep, Hold, Obstacle, Progress, Recovery, StepStage, Swap};
use super::meet::{Reason, Verdict, pause_between_checks};
use crate::engine::terms::{Mode, Terms};
use crate::format::{Notes, StepRecord, StepState};
use crate::store::{Role, millis};

pub(crate) const MAX_STEP_NAME: usize = 128;
const AT_ONCE: Obstacle = Obstacle::Passing(Duration::ZERO);

/// A step as the handler declares it.
#[derive(Clone, Copy)]
pub(crate) struct StepSpec<'a> {
    pub(crate) name: &'a str,
    pub(crate) recovery: Recovery,
    /// It is new, so it cannot be a recorded step under another name.
    pub(crate) is_added: bool,
}

pub(crate) enum Plan {
    /// It has finished, with this value.
    Replay(Vec<u8>),
    /// Ask whether it took effect.
    Check,
    Start,
}

/// Why a step may not start. Each message follows the step's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum StepRefusal {
    #[error("needs a name of 1 to 128 bytes")]
    BadName,
    #[error("is named twice in one run: give each step a name of its own")]
    Repeated,
    #[error("cannot run, since this run has retired it")]
    Retired,
    #[error("is past `max_steps`: use fewer steps, or raise the limit")]
    TooMany,
    #[error("cannot start while {0:?} is open: await one step at a time")]
    Concurrent(String),
    #[error(
        "cannot start, since an earlier run left the step {0:?} open: run that step first or, if it \
         was removed, call `steps.retire` with its name"
    )]
    AnotherIsOpen(String),
    #[error(
        "cannot start, since this run has not met the recorded step {0:?}: if that was renamed, \
         restore its name; if it was removed, call `steps.retire` with its name; if this step is \
         new, mark it with `added`"
    )]
    Unmet(String),
    #[error("cannot start after another's error: pass that on with `?`")]
    AfterFailure,
    #[error("may have taken effect in an earlier run: give it a `check`, or resolve the doubt")]
    InDoubt,
    #[error(
        "has finished, but its value was not stored: give the value with `Resolution::step_done`, \
         and return less or raise `max_step_values`"
    )]
    ValueLost,
    #[error("may yet take effect from an earlier run, until the grace is over")]
    InGrace(Duration),
}

impl Hold {
    pub(crate) fn may_run_steps(&self, terms: &Terms) -> bool {
        terms.mode == Mode::Steps
            && !matches!(self.reason, Reason::Lookup { may_run_steps: false, .. })
    }

    pub(crate) fn plan_step(
        &mut self,
        terms: &Terms,
        spec: StepSpec<'_>,
    ) -> Result<Plan, StepRefusal> {
        let plan = self.judge_step(terms, spec).inspect_err(|refusal| {
            // Another version of the handler can finish what this one cannot.
            let is_deploy =
                matches!(refusal, StepRefusal::Unmet(_) | StepRefusal::AnotherIsOpen(_));
            self.obstruct(if is_deploy { AT_ONCE } else { Obstacle::Lasting });
        })?;
        let (name, was_open) = (spec.name.to_owned(), self.notes().step(spec.name).is_some());
        self.progress_mut().asked_for.push(name.clone());
        if !matches!(plan, Plan::Replay(_)) {
            self.conduct.was_refused_lock = false;
            let (recovery, stage) = (spec.recovery, StepStage::Planned);
            self.progress_mut().current = Some(CurrentStep { name, recovery, was_open, stage });
        }
        Ok(plan)
    }

    fn judge_step(&self, terms: &Terms, spec: StepSpec<'_>) -> Result<Plan, StepRefusal> {
        let StepSpec { name, recovery, is_added } = spec;
        let (notes, none) = (self.notes(), Progress::default());
        let progress = self.progress.as_deref().unwrap_or(&none);
        let mut others = notes.steps.iter().filter(|step| step.name != name && !is_added);
        let in_the_way = others.find(|step| !progress.is_past(step));
        let refusal = match (&progress.current, notes.step(name), in_the_way) {
            _ if !(1..=MAX_STEP_NAME).contains(&name.len()) => StepRefusal::BadName,
            _ if progress.asked_for.iter().any(|asked| asked == name) => StepRefusal::Repeated,
            _ if progress.retired.iter().any(|retired| retired == name) => StepRefusal::Retired,
            _ if progress.obstacle.is_some() => StepRefusal::AfterFailure,
            (Some(current), ..) => StepRefusal::Concurrent(current.name.clone()),

            (_, Some(StepState::Finished(value)), _) => return Ok(Plan::Replay(value.clone())),
            (_, Some(StepState::ValueLost), _) => StepRefusal::ValueLost,
            (.., Some(other)) if progress.has_met(other) => {
                StepRefusal::AnotherIsOpen(other.name.clone())
            }
            // It may be this very step, under the name that it had before a deploy.
            (.., Some(other)) => StepRefusal::Unmet(other.name.clone()),

            (_, Some(StepState::Open), None) => match recovery {
                Recovery::Check => return Ok(Plan::Check),
                Recovery::Repeat => return Ok(Plan::Start),
                Recovery::Stop | Recovery::Transaction => StepRefusal::InDoubt,
            },
            (_, None, None) if notes.steps.len() >= terms.max_steps => StepRefusal::TooMany,
            // The store may have lost the step, or someone may have resolved it wrongly.
            (_, None, None) if recovery == Recovery::Check && self.follows_doubt() => {
                return Ok(Plan::Check);
            }
            (_, None, None) => return Ok(Plan::Start),
        };
        Err(refusal)
    }

    /// Whether an earlier run of the submit ended in doubt.
    pub(super) fn follows_doubt(&self) -> bool {
        !matches!(self.reason, Reason::Free { was_in_doubt: false, .. })
    }

    /// A check found nothing. For an open step, that counts only if it began after the grace.
    pub(crate) fn after_empty_check(&mut self) -> Result<(), StepRefusal> {
        self.notes_mut().supplement.failed_checks = 0;
        let grace_left = self.notes().grace_left(Duration::ZERO);
        if grace_left.is_zero() || self.current().is_some_and(|step| !step.was_open) {
            return Ok(());
        }
        self.obstruct(Obstacle::Grace(grace_left));
        Err(StepRefusal::InGrace(grace_left))
    }

    /// Nobody can tell whether the step took effect, so the submit stays in doubt, and backs off.
    pub(crate) fn fail_check(&mut self) {
        self.submit.doubtful = true;
        let notes = self.notes_mut();
        notes.has_begun = true;
        notes.supplement.failed_checks = notes.supplement.failed_checks.saturating_add(1);
        let pause = pause_between_checks(notes);
        self.progress_mut().current = None;
        self.obstruct(Obstacle::Passing(pause));
    }

    /// From here on the key is never free, and the grace is this run's own.
    pub(crate) fn begin_step(&mut self, terms: &Terms) -> Result<(), StepRefusal> {
        if self.progress_mut().obstacle.is_some() {
            return Err(StepRefusal::AfterFailure);
        }
        let (owner, is_lookup) = (self.owner, self.is_lookup());
        let notes = self.notes_mut();
        notes.has_begun = true;
        notes.resumable |= !is_lookup;
        notes.served_ms = 0;
        notes.grace_ms = millis(terms.grace);
        notes.lookups.iter_mut().for_each(|lookups| lookups.run = owner);
        notes.supplement.doubt_retention_ms = None;
        self.submit.doubtful = true;
        self.submit.retention_ms = millis(terms.doubt_retention);
        self.inherits_grace = false;
        self.reach(StepStage::Opening);
        Ok(())
    }

    /// The write that must land before the step's effect starts.
    pub(crate) fn open_step(&mut self, terms: &Terms, name: &str) -> Swap {
        self.notes_mut().set_step(name, StepState::Open);
        let Swap { expected, write } = self.renew(terms);
        Swap { expected, write: write.with_role(Role::Checkpoint) }
    }

    pub(crate) fn start_effect(&mut self) {
        self.reach(StepStage::Running);
    }

    /// Notes the step's value, for the next write. Returns whether that is within the limit.
    pub(crate) fn finish_step(
        &mut self,
        terms: &Terms,
        name: &str,
        value: Option<Vec<u8>>,
    ) -> bool {
        let value = value.filter(|value| has_room(terms, self.notes(), name, value));
        let is_kept = value.is_some();
        let notes = self.notes_mut();
        notes.set_step(name, value.map_or(StepState::ValueLost, StepState::Finished));
        notes.supplement.failed_checks = 0;
        self.submit.doubtful = true;
        self.reach(StepStage::Finished);
        is_kept
    }

    /// The step counts for this run only now, since a handler that gave up on it knows nothing.
    pub(crate) fn hand_over_step(&mut self) {
        self.progress_mut().current = None;
    }

    /// The write that commits with a transaction step's rows. This owner learns of it only by
    /// [`adopt`](Self::adopt), so that no other write can record a step that was rolled back.
    #[cfg(any(test, feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn transaction_step(
        &mut self,
        terms: &Terms,
        name: &str,
        value: Vec<u8>,
    ) -> (crate::store::Write, bool) {
        let mut committed = self.clone();
        let is_kept = committed.finish_step(terms, name, Some(value));
        let write = committed.renew(terms).write;
        self.renewals = committed.renewals;
        (write, is_kept)
    }

    /// This try of the step had no effect. Returns whether no earlier one had any either, so that
    /// the handler may go on.
    pub(crate) fn undo_step(&mut self) -> bool {
        match self.progress_mut().current.take() {
            Some(step) if !step.was_open || step.recovery == Recovery::Check => {
                self.notes_mut().drop_open_step(&step.name);
                true
            }
            _ => {
                self.obstruct(AT_ONCE);
                false
            }
        }
    }

    /// The step failed. It may have taken effect, if it had started.
    pub(crate) fn fail_step(&mut self) {
        let obstacle = self.current().map_or(AT_ONCE, CurrentStep::obstacle);
        if self.current().is_some_and(|step| step.stage == StepStage::Opening) {
            self.undo_step();
        }
        self.progress_mut().current = None;
        self.obstruct(obstacle);
    }

    /// A transaction step's rows may have been committed without it.
    #[cfg(any(test, feature = "mysql", feature = "postgres", feature = "sqlite"))]
    pub(crate) fn escape_step(&mut self, name: &str) {
        self.notes_mut().set_step(name, StepState::Open);
        self.obstruct(Obstacle::Lasting);
    }

    /// Keeps the run from going on, since a retry would only meet the same mistake.
    pub(crate) fn stop_steps(&mut self) {
        self.obstruct(Obstacle::Lasting);
    }

    /// Keeps the run from going on. Another version may read the value, or an operator replace it.
    pub(crate) fn note_unreadable_step(&mut self, name: &str) {
        self.notes_mut().supplement.unreadable_step = Some(name.to_owned());
        self.obstruct(AT_ONCE);
    }

    /// Counts a step as met, and gives its state.
    pub(crate) fn read_step(&mut self, name: &str) -> Option<StepState> {
        let state = self.notes().step(name)?.clone();
        add_once(&mut self.progress_mut().read, name);
        Some(state)
    }

    /// Lets the run pass this step, whatever its state. The record keeps it, for a rollback.
    pub(crate) fn retire_step(&mut self, name: &str) {
        add_once(&mut self.progress_mut().retired, name);
    }

    pub(crate) fn has_begun_steps(&self, terms: &Terms) -> bool {
        terms.mode == Mode::Steps && self.submit.doubtful
    }

    pub(crate) fn is_in_steps_effect(&self) -> bool {
        self.current().is_some_and(|step| step.stage != StepStage::Planned)
    }

    /// Whether every step that this run asked for gave its value, or had no effect.
    pub(crate) fn are_steps_in_order(&self) -> bool {
        self.progress.as_ref().is_none_or(|it| it.current.is_none() && it.obstacle.is_none())
    }

    /// A recorded step that keeps the handler's answer from ending the submit.
    pub(crate) fn unmet_step(&self) -> Option<&str> {
        let is_past = |step| self.progress.as_ref().is_some_and(|progress| progress.is_past(step));
        self.notes().steps.iter().find(|step| !is_past(step)).map(|step| &*step.name)
    }

    /// Whether the handler's answer may end the submit.
    pub(crate) fn may_finish(&self) -> bool {
        self.are_steps_in_order() && self.unmet_step().is_none()
    }

    /// The run is over, so a step that it was still waiting for has failed.
    pub(super) fn close_steps(&mut self) -> Option<Obstacle> {
        if self.current().is_some() {
            self.fail_step();
        }
        self.progress.as_ref()?.obstacle
    }

    /// Gives what the client of a submit that is left unfinished hears.
    pub(super) fn leave_unfinished(
        &mut self,
        terms: &Terms,
        obstacle: Option<Obstacle>,
    ) -> Verdict {
        // Only a run whose own check has failed makes the next one wait.
        if !matches!(obstacle, Some(Obstacle::Passing(pause)) if !pause.is_zero()) {
            self.notes_mut().supplement.failed_checks = 0;
        }
        match obstacle.unwrap_or(AT_ONCE) {
            Obstacle::Passing(pause) => Verdict::InDoubt(Some(pause)),
            Obstacle::Grace(left) => Verdict::InGrace(left),
            // The sweep takes it up once the client has been away that long.
            Obstacle::Lasting => Verdict::InDoubt(terms.reconciler.as_ref().map(|_| terms.grace)),
        }
    }

    /// Makes this a run that follows such earlier runs, and gives the value that says so.
    #[cfg(feature = "testing")]
    pub(crate) fn pretend(
        &mut self,
        terms: &Terms,
        is_in_doubt: bool,
        finished: Vec<(String, Vec<u8>)>,
        open: Option<String>,
    ) -> crate::store::Write {
        let finished = finished.into_iter().map(|(name, value)| (name, StepState::Finished(value)));
        for (name, state) in finished.chain(open.map(|name| (name, StepState::Open))) {
            self.notes_mut().set_step(&name, state);
        }
        if is_in_doubt || self.notes().has_begun {
            (self.submit.doubtful, self.reason) = (true, Reason::Resume { idle: Duration::ZERO });
        }
        let write = self.renew(terms).write;
        self.value = write.value.clone();
        write
    }

    /// The first obstacle stands, since later ones follow from it.
    fn obstruct(&mut self, obstacle: Obstacle) {
        self.progress_mut().obstacle.get_or_insert(obstacle);
    }

    fn reach(&mut self, stage: StepStage) {
        self.progress_mut().current.iter_mut().for_each(|step| step.stage = stage);
    }

    pub(super) fn current(&self) -> Option<&CurrentStep> {
        self.progress.as_ref()?.current.as_ref()
    }

    fn progress_mut(&mut self) -> &mut Progress {
        self.progress.get_or_insert_default()
    }
}

impl CurrentStep {
    /// What a retry finds if the run ends here.
    fn obstacle(&self) -> Obstacle {
        let stays_open = self.stage == StepStage::Running && self.recovery == Recovery::Stop;
        if stays_open { Obstacle::Lasting } else { AT_ONCE }
    }
}

impl Progress {
    fn has_met(&self, step: &StepRecord) -> bool {
        self.asked_for.contains(&step.name) || self.read.contains(&step.name)
    }

    fn is_past(&self, step: &StepRecord) -> bool {
        self.retired.contains(&step.name) || (self.has_met(step) && step.state != StepState::Open)
    }
}

fn add_once(names: &mut Vec<String>, name: &str) {
    if !names.iter().any(|known| known == name) {
        names.push(name.to_owned());
    }
}

/// Whether `value` fits beside the values of the other steps.
pub(super) fn has_room(terms: &Terms, notes: &Notes<'_>, name: &str, value: &[u8]) -> bool {
    let length = |step: &StepRecord| match &step.state {
        StepState::Finished(other) if step.name != name => other.len(),
        _ => 0,
    };
    notes.steps.iter().map(length).sum::<usize>().saturating_add(value.len())
        <= terms.max_step_values
}
