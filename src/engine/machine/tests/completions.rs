//! A handler that completes the record in a transaction of its own, which can outlive the handler.

use super::super::Event;
use super::runs::{ModelRun, OpStage, Stop, answer};
use super::scenarios::Effects;
use super::turn::{Actor, Turn};
use super::world::SUBMIT;
use crate::engine::terms::Terms;
use crate::store::Scan;

impl Turn<'_> {
    pub(super) fn complete(
        &mut self,
        run: &mut ModelRun,
        terms: &Terms,
        effects: Effects,
    ) -> Result<(), Stop> {
        run.hold.note(Event::TookCompletion);
        if !run.is_left_behind && self.fault("the handler leaves its transaction behind") {
            let mut transaction = run.clone();
            transaction.is_left_behind = true;
            self.world.actors.push(Actor::Running(transaction));
            let succeeds = self.maybe("success without a commit");
            self.world.may_be_in_doubt |= succeeds;
            return Err(if succeeds { Stop::Answers } else { Stop::Fails });
        }
        let stop = match run.stage {
            OpStage::Commit => self.commit_completion(run, terms, effects),
            _ if self.runs_statement(run) => {
                run.stage = OpStage::Commit;
                return Ok(());
            }
            _ => Stop::Breaks,
        };
        Err(if run.is_left_behind { Stop::HasCommitted } else { stop })
    }

    /// The statement waits for the row, and compares its start with the claim's, as the SQL does.
    fn runs_statement(&mut self, run: &ModelRun) -> bool {
        self.is_void |= self.world.is_in_transaction(SUBMIT);
        let head = ..=Scan::STATE_AT;
        let holds_claim =
            self.world.value(SUBMIT).is_some_and(|it| it[head] == run.hold.value[head]);
        if !holds_claim {
            self.note(if run.is_left_behind {
                "late statement shut out"
            } else {
                "statement fails"
            });
        }
        holds_claim
    }

    fn commit_completion(&mut self, run: &mut ModelRun, terms: &Terms, effects: Effects) -> Stop {
        if self.fault("rollback") {
            return Stop::Fails;
        }
        let done = run.hold.completion(terms, &answer(effects));
        self.overwrite(&done);
        self.land(effects);
        let is_found = run.hold.completed(&done.value).is_some_and(|it| it.answer == [effects][..]);
        self.require(is_found, "a run finds the answer that it has committed");
        if run.is_left_behind {
            self.note("late commit");
        }
        // Otherwise the run reads its answer, and writes nothing more.
        if self.fault("the read fails") { Stop::Fails } else { Stop::HasCommitted }
    }
}
