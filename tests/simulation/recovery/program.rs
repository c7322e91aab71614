//! The handlers and the reconciler, as a user would write them.

use std::panic::resume_unwind;

use axum::body::Body;
use http::{Response, StatusCode};
use tower_once::{Attempt, BoxError, Doubt, Resolution, StepError, Steps};

use super::provider::{Effect, Failure, Line};

pub const RECEIPT: &str = "paid";

/// What an instance has deployed.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    /// One call, with these effects.
    Plain(&'static [Effect]),
    /// Three steps, with this name for the charge.
    Steps(&'static str),
}

fn status(status: StatusCode) -> Result<Response<Body>, BoxError> {
    Ok(Response::builder().status(status).body(Body::empty())?)
}

pub async fn handle(
    program: Program,
    line: Line,
    attempt: Attempt,
) -> Result<Response<Body>, BoxError> {
    let steps = attempt.steps();
    if line.meets("handler refuses at once", 5) {
        return status(StatusCode::TOO_MANY_REQUESTS);
    }
    let failure = match program {
        Program::Plain(effects) => line.call(effects, attempt.downstream_id()).await.err(),
        Program::Steps(charge) => match pay(&steps, charge, &line, false).await {
            Ok(()) => None,
            Err(error) if error.had_no_effect() => Some(Failure::Refused),
            Err(_) if line.meets("handler ignores a step's error", 30) => None,
            Err(_) => Some(Failure::Unanswered),
        },
    };
    match failure {
        None => Ok(Response::new(RECEIPT.into())),
        Some(Failure::Refused) => status(StatusCode::TOO_MANY_REQUESTS),
        Some(Failure::Unanswered) if line.meets("handler panics", 20) => {
            resume_unwind(Box::new(()))
        }
        Some(Failure::Unanswered) => status(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// Only the reconciler can look a notice up, so a retry stops at one that is open.
async fn pay(
    steps: &Steps,
    charge: &str,
    line: &Line,
    is_reconciler: bool,
) -> Result<(), StepError> {
    let is_harmless = |failure: &Failure| *failure == Failure::Refused;
    let step = |name: &str| steps.step::<(), Failure>(name).no_effect_if(is_harmless);
    step("quote").repeatable().run(|id| line.call(&[Effect::Quote], id)).await?;
    step(charge).check(|id| line.find(id)).run(|id| line.call(&[Effect::Charge], id)).await?;
    let notice =
        if is_reconciler { step("notice").check(|id| line.find(id)) } else { step("notice") };
    notice.run(|id| line.call(&[Effect::Notice], id)).await
}

pub async fn reconcile(program: Program, line: Line, doubt: Doubt) -> Result<Resolution, BoxError> {
    if line.meets("reconciler panics", 5) {
        resume_unwind(Box::new(()));
    }
    let steps = doubt.steps();
    let recorded: Vec<_> = steps.finished().into_iter().chain(steps.open()).collect();
    let is_done = match program {
        Program::Plain(_) => line.find(doubt.downstream_id().ok_or("no id")?).await?.is_some(),
        Program::Steps(_) if recorded.is_empty() => false,
        Program::Steps(charge) => {
            pay(&steps, recorded.get(1).map_or(charge, String::as_str), &line, true).await?;
            line.provider.world.note("reconciler finishes the steps", line.submit);
            true
        }
    };
    line.provider.world.note(if is_done { "found done" } else { "found no effect" }, line.submit);
    Ok(if is_done { Resolution::Done(Response::new(RECEIPT.into())) } else { Resolution::NoEffect })
}
