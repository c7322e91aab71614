//! Calling the reconciler, under a lease and a deadline of its own.

use std::error::Error;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep_until};

use super::context::Context;
use super::lease::Lease;
use super::machine::{Finding, Found, Report, ResolveError, Ruling};
use super::run::{Finish, Interrupted, Run};
use crate::format::Notes;
use crate::{BoxError, telemetry};

/// How often a lookup asks whether the process is shutting down.
const DRAIN_POLL: Duration = Duration::from_secs(1);

/// Gets the doubt as it was found, and the context in which its steps can run.
pub(crate) type Reconciler =
    dyn Fn(Found, Context) -> BoxFuture<'static, Result<Finding, BoxError>> + Send + Sync;

/// Gives `Overruled` if "no effect" came within the grace or leaves finished steps, and `InDoubt`
/// if the lookup failed.
pub(super) async fn reconcile(run: Run, reconciler: &Reconciler, doubt: Found) -> Finish {
    let (lease, record_id) = (run.lease(), run.lease().id);
    let found = tokio::select! {
        biased;
        found = run.drive(async { reconciler(doubt, run.context().clone()).await }) => found,
        why = overdue(lease) => Ok(Err(why.into())),
    };
    let report = match found {
        Ok(finding) => finding.and_then(|finding| report(lease, finding)),
        Err(Interrupted::Panic(_)) => Err("it panicked".into()),
        Err(Interrupted::Stopped) => Err("it exceeded `max_run` or lost its lease".into()),
    };
    let report = report.unwrap_or_else(|error| {
        tracing::warn!(%record_id, error = &*error as &dyn Error, "the reconciler cannot tell");
        Report::unknown()
    });

    let finish = run.finish(report).await;
    let result = match finish {
        Finish::Done => "done",
        Finish::Freed => "no-effect",
        Finish::Overruled(_) => "unsettled",
        Finish::InDoubt { .. } => "failed",
    };
    tracing::info!(%record_id, result, "the reconciler was called");
    telemetry::resolved("reconciler", result);
    finish
}

fn report(lease: &Lease, finding: Finding) -> Result<Report, BoxError> {
    match finding {
        Finding::Done(answer) => return Ok(Report::done(answer)),
        Finding::NoEffect if lease.ask(|hold, _| has_only_finished_steps(hold.notes())) => {
            return Err(ResolveError::NoOpenStep.into());
        }
        Finding::NoEffect => {}
        Finding::StepDone(name, value) => {
            lease.ask(|hold, terms| hold.finish_step_by_lookup(terms, &name, value))?;
        }
    }
    Ok(Report::stated(Ruling::NoEffect))
}

fn has_only_finished_steps(notes: &Notes<'_>) -> bool {
    !notes.steps.is_empty() && notes.open_steps().next().is_none()
}

/// Completes, with the reason, when the lookup must be given up. Each step gets the time anew.
async fn overdue(lease: &Lease) -> &'static str {
    let engine = &lease.engine;
    loop {
        let deadline = || lease.progressed() + engine.terms.lookup_timeout;
        sleep_until(deadline().min(Instant::now() + DRAIN_POLL)).await;
        if Instant::now() >= deadline() {
            return "it gave no answer within `lookup_timeout`";
        }
        // Giving a lookup up loses nothing, but a step's effect should be recorded.
        if engine.shared.tasks.is_draining() && !lease.ask(|hold, _| hold.is_in_steps_effect()) {
            return "it was still waiting when `drain` was called";
        }
    }
}
