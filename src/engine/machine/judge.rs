//! What a run's report means for its record, in each mode. A key is freed only on evidence.

use std::time::Duration;

use super::hold::{Conduct, Hold, Obstacle};
use super::meet::{Verdict, until_next_lookup};
use super::resolve::{ResolveError, finish_step_by_finding};
use super::settle::{Answer, Ending};
use crate::engine::terms::{Mode, Terms};

/// How some work says that it ended.
pub(crate) struct Report {
    pub(crate) ruling: Ruling,
    /// The program has said so, and it is not a guess from a status or an error.
    pub(crate) is_stated: bool,
    /// What repeats get, if this ends the submit.
    pub(crate) answer: Answer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ruling {
    TookEffect,
    /// The work's own refusal, which a retry would only meet again.
    FinalRefusal,
    /// The work's own refusal, which a corrected request may get past.
    Refused,
    NoEffect,
    /// A 503. A proxy also sends it for a request that has arrived, so alone it proves nothing.
    Unavailable,
    Unknown,
}

impl Report {
    pub(crate) fn done(answer: Answer) -> Self {
        Self { ruling: Ruling::TookEffect, is_stated: false, answer }
    }

    pub(crate) fn stated(ruling: Ruling) -> Self {
        Self { ruling, is_stated: true, answer: Answer::default() }
    }

    /// For work that failed, panicked or was stopped, and did not say what that means.
    pub(crate) fn unknown() -> Self {
        Self { is_stated: false, ..Self::stated(Ruling::Unknown) }
    }
}

impl Hold {
    /// Gives the run's ending and, if the work's own result must not reach the caller, what the
    /// caller hears instead.
    pub(crate) fn judge(&mut self, terms: &Terms, report: Report) -> (Ending, Option<Verdict>) {
        use Ruling::{FinalRefusal, NoEffect, Refused, TookEffect, Unavailable, Unknown};

        let Report { ruling, is_stated, answer } = report;
        let obstacle = self.close_steps();
        if self.is_lookup() {
            return self.judge_lookup(ruling, answer);
        }
        self.conduct.effect_began |= is_stated && ruling == Unknown;
        // A status alone does not show that the other service did nothing.
        self.conduct.pins_payload |= self.conduct.took_downstream_id && !is_stated;
        let Conduct { is_covered, effect_began, has_acted, was_refused_lock, .. } = self.conduct;

        if self.has_begun_steps(terms) {
            // A client that heard "failed" of an unfinished submit would pay again with a new key.
            let is_answer = ruling == TookEffect
                || (matches!(ruling, FinalRefusal | Refused) && !was_refused_lock);
            if is_answer && self.may_finish() {
                return (Ending::Done(answer), None);
            }
            return (Ending::Unknown, Some(self.leave_unfinished(terms, obstacle)));
        }

        let lacks_cover = matches!(terms.mode, Mode::Transactional | Mode::Steps) && !is_covered;
        let may_have_effect = effect_began || (was_refused_lock && has_acted && !is_covered);
        let ending = match ruling {
            // Its statement was not committed, so whatever else it committed has no record.
            TookEffect if self.conduct.completes_itself => {
                self.conduct.effect_began = true;
                return (Ending::Unknown, Some(Verdict::InDoubt(None)));
            }
            // After a crash this handler would run again, so its first test has to fail.
            TookEffect if lacks_cover && !is_stated => {
                return (Ending::Unknown, Some(Verdict::InDoubt(None)));
            }
            TookEffect => match obstacle {
                None => Ending::Done(answer),
                Some(_) if effect_began => return (Ending::Unknown, Some(Verdict::InDoubt(None))),
                Some(Obstacle::Lasting) => return (Ending::Failed, Some(Verdict::Misconfigured)),
                Some(_) => return (Ending::Failed, Some(Verdict::Running)),
            },
            // It speaks only of the lock or the step, which a retry may well get.
            FinalRefusal | Unavailable if was_refused_lock && !has_acted => Ending::Failed,
            FinalRefusal if obstacle.is_some() && !effect_began => Ending::Failed,
            FinalRefusal => Ending::Done(answer),
            // It may be another service's status, passed on after the effect.
            Refused | NoEffect if may_have_effect && !is_stated => Ending::Unknown,
            Refused | NoEffect => Ending::Failed,
            Unavailable | Unknown => Ending::Unknown,
        };
        (ending, None)
    }

    /// "Done" is trusted at once, and "no effect" only from a call that began after the grace.
    fn judge_lookup(&mut self, ruling: Ruling, answer: Answer) -> (Ending, Option<Verdict>) {
        match ruling {
            Ruling::TookEffect => return (Ending::Done(answer), None),
            Ruling::NoEffect => {}
            _ => return (Ending::Unknown, None),
        }
        let inherits_grace = self.inherits_grace;
        let notes = self.notes_mut();
        notes.lookups.iter_mut().for_each(|last| last.found_no_effect = true);
        if inherits_grace && notes.grace_left(Duration::ZERO).is_zero() {
            notes.drop_last_open_step();
            if notes.steps.is_empty() {
                self.conduct.pins_payload = self.notes().has_begun;
                self.submit.doubtful = false;
                return (Ending::Failed, None);
            }
        }
        (Ending::Unknown, Some(self.until_next_lookup()))
    }

    /// Records a reconciler's finding that one step took effect. A "no effect" of the same lookup
    /// then touches no other step.
    pub(crate) fn finish_step_by_lookup(
        &mut self,
        terms: &Terms,
        name: &str,
        value: Vec<u8>,
    ) -> Result<(), ResolveError> {
        finish_step_by_finding(terms, self.notes_mut(), name, value)?;
        self.inherits_grace = false;
        Ok(())
    }

    /// What a retry hears after a lookup that settled nothing.
    pub(crate) fn until_next_lookup(&self) -> Verdict {
        until_next_lookup(self.notes(), Duration::ZERO)
    }
}
