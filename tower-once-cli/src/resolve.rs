//! `resolve`: settling a doubt.

use std::time::Duration;

use tower_once::{Doubt, RecordState, Resolution, ResolveError};

use crate::arguments::Resolving;
use crate::change::{self, Change, Effect};
use crate::failure::{Failure, Status};
use crate::finding::{Finding, too_large};
use crate::records::{Opened, Records};
use crate::steps::{self, ListedStep};
use crate::text::{Report, counted, from_bytes, span};

pub async fn run(records: &Records, resolving: &Resolving) -> Result<(), Failure> {
    let finding = Finding::new(resolving)?;
    let Opened { inspection, layer, jobs, is_encrypted } =
        change::read(records, resolving.id).await?;
    let doubt = inspection.doubt.ok_or_else(|| not_in_doubt(inspection.state))?;
    if resolving.revision.as_ref().is_some_and(|shown| *shown != doubt.revision()) {
        return Err(changed());
    }
    let steps = steps::of(&doubt)?;
    check_fit(&doubt, &steps, &finding)?;

    let mut plan = plan(&doubt, &finding);
    if records.has_keys() && !is_encrypted {
        plan.paragraph("The record is not encrypted, and it stays that way.");
    }
    change::confirm(plan, resolving.yes)?;

    let (action, step, status) = match &finding {
        Finding::NoEffect => ("no-effect", doubt.steps().open(), None),
        Finding::StepDone { name, .. } => ("step-done", Some(name.clone()), None),
        Finding::RequestDone(response) => ("done", None, Some(response.status().as_u16())),
        Finding::JobDone(_) => ("done", None, None),
    };
    let step = step.as_deref();
    let change = Change { action, record_id: resolving.id, step, status, doubt: Some(&doubt) };
    let resolved = match finding {
        Finding::NoEffect => layer.resolve_doubt(&doubt, Resolution::NoEffect).await,
        Finding::StepDone { name, value } => {
            layer.resolve_doubt(&doubt, Resolution::step_done(&name, value)).await
        }
        Finding::RequestDone(answer) => layer.resolve_doubt(&doubt, Resolution::Done(answer)).await,
        Finding::JobDone(value) => jobs.resolve_doubt(&doubt, Resolution::Done(value)).await,
    };
    resolved.map_err(|error| match error {
        ResolveError::Store(error) => change.store_failed(&error),
        ResolveError::NotInDoubt(state) => not_in_doubt(state),
        ResolveError::Changed => changed(),
        ResolveError::WithinGrace { time_left, .. } => within_grace(time_left),
        ResolveError::WrongKind if doubt.is_job() => {
            Failure::refused("this is a job's record: give --value, and not --status")
        }
        ResolveError::WrongKind => {
            Failure::refused("this is a request's record: give --status, and not --value")
        }
        ResolveError::TooLarge => too_large(),
        error => Failure::refused(error.to_string()),
    })?;
    change.log(Effect::Changed)?;
    let has_steps_left = action == "step-done" || action == "no-effect" && steps.len() > 1;
    change::announce(if has_steps_left {
        "Recorded. The submit stays in `doubts` until a retry or the reconciler finishes it."
    } else {
        "Resolved."
    });
    Ok(())
}

/// Refuses a finding that does not fit the doubt, before the operator is asked to confirm it.
fn check_fit(doubt: &Doubt, steps: &[ListedStep], finding: &Finding) -> Result<(), Failure> {
    match finding {
        Finding::StepDone { name, .. } if steps.iter().all(|step| step.name != *name) => Err(
            Failure::refused(format!("the record has no step \"{name}\": `show` lists its steps")),
        ),
        Finding::NoEffect if doubt.steps().open().is_none() && !steps.is_empty() => {
            Err(Failure::refused(ResolveError::NoOpenStep.to_string()))
        }
        // If the grace ended while the question was open, the lookup would still have been too early.
        Finding::NoEffect => match doubt.grace_left() {
            Some(left) if !left.is_zero() => Err(within_grace(left)),
            _ => Ok(()),
        },
        _ => Ok(()),
    }
}

fn plan(doubt: &Doubt, finding: &Finding) -> Report {
    let mut plan = Report::default();
    plan.field("Record", doubt.record_id());
    plan.submit(doubt);
    let (finished, open) = (doubt.steps().finished(), doubt.steps().open());
    if !finished.is_empty() {
        plan.field("Finished steps", finished.join(", "));
    }
    if let Some(step) = &open {
        plan.field("Open step", step);
    }
    let kept = doubt.retention().map(|time| format!(" for {}", span(time))).unwrap_or_default();
    match (finding, open) {
        (Finding::NoEffect, Some(step)) => plan.paragraph(format_args!(
            "This records that the step \"{step}\" had NO EFFECT, so it will run again. If it did \
             take effect, that effect will happen twice."
        )),
        (Finding::NoEffect, None) => plan.paragraph(
            "This records that the submit had NO EFFECT, so the next retry will run. If it did \
             take effect, that effect will happen twice.",
        ),
        (Finding::StepDone { name, value }, _) => {
            plan.paragraph(format_args!(
                "This records that the step \"{name}\" TOOK EFFECT, so it will not run again. The \
                 remaining steps will get this value:"
            ));
            plan.line(format_args!("  {value}"));
        }
        (Finding::RequestDone(response), _) => {
            plan.paragraph(format_args!(
                "This records that the request is DONE, so no more of it will run. Retries will \
                 get this response{kept}:"
            ));
            plan.line(format_args!("  {}", response.status()));
            for (name, value) in response.headers() {
                plan.line(format_args!("  {name}: {}", from_bytes(value.as_bytes())));
            }
            plan.line(format_args!("  (a body of {})", counted(response.body().len(), "byte")));
        }
        (Finding::JobDone(value), _) => {
            plan.paragraph(format_args!(
                "This records that the job is DONE, so no more of it will run. Later deliveries \
                 will get this value{kept}:"
            ));
            plan.line(format_args!("  {value}"));
        }
    }
    if doubt.namespace().is_none() {
        plan.paragraph(
            "This record does not say whether it is a request's or a job's, so make sure of that \
             yourself. It has no grace either, so the default grace applies.",
        );
    }
    plan
}

fn not_in_doubt(state: RecordState) -> Failure {
    let (status, reason) = match state {
        RecordState::Pending => (Status::LookAgain, "is running: run `show` again in a moment"),
        RecordState::Done => (Status::Refused, "is done already"),
        RecordState::Free => (Status::Refused, "is free to run already"),
        _ => (Status::NotFound, "has no record any more"),
    };
    Failure::new(status, format!("nothing was changed, because the submit {reason}"))
}

fn changed() -> Failure {
    let message = "nothing was changed, because a run or another operator has written to the \
                   record since it was shown: run `show`, and look the effect up again";
    Failure::new(Status::LookAgain, message)
}

fn within_grace(time_left: Duration) -> Failure {
    let message = format!(
        "nothing was changed, because the effect can still land for {}: wait, and then look it up \
         again",
        span(time_left)
    );
    Failure::new(Status::LookAgain, message)
}
