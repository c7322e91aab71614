//! Responses that cannot be settled in place. The client never has the whole before the record.

use std::error::Error;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use http::response::Parts;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::SendBody;
use crate::engine::{Ending, Run, Uncommitted, Verdict};
use crate::response::Ruling;
use crate::response::capture::{Capture, Conclusion};
use crate::response::pipe::End;
use crate::{Body, RecordId, Rejection, RejectionKind};

/// Streams the body from a task. `end` is how it broke, if it already has.
pub(super) async fn stream<B: SendBody>(
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
    end: Option<End>,
) -> Response<Body<B>> {
    let head_is_all = capture.head_is_all();
    let (client, body) = capture.pipe();
    let (settled, has_settled) = oneshot::channel::<()>();
    let locks = run.keep_outer_locks();
    Arc::clone(&run.engine().shared.tasks).spawn(async move {
        let end = match end {
            Some(end) => end,
            None => run.supervise(capture.stream(&client)).await.unwrap_or_else(|_| End::overrun()),
        };
        let (conclusion, last) = capture.conclude(&end);
        let ending = conclusion.into_ending(&run);
        run.settle(ending).await;
        // Before the body ends, so that a lock which waits for that is released at once.
        drop(locks);
        client.finish(last, end);
        drop(settled);
    });
    if head_is_all {
        let _ = has_settled.await;
    }
    Response::from_parts(head, Body::streamed(body))
}

/// Buffers the response, and lets the client hear of success only once that is stored.
pub(super) async fn commit<B: SendBody>(
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
) -> Result<Response<Body<B>>, Rejection> {
    let engine = Arc::clone(run.engine());
    let end = run.supervise(poll_fn(|cx| capture.poll_ahead(cx))).await;
    let (conclusion, rest) = match end.unwrap_or_else(|_| Some(End::overrun())) {
        Some(end @ End::Complete(_)) => {
            let (conclusion, data) = capture.conclude(&end);
            (conclusion, Ok(Body::buffered(data, end.into_trailers())))
        }
        Some(End::Broken(error)) => {
            drop(capture);
            return Err(abandon(run, || Rejection::unavailable(error)).await);
        }
        None => match capture.conclude_early(&head) {
            Some(conclusion) => (conclusion, Err(capture)),
            None => {
                drop(capture);
                let cure = "a gRPC stream under a transaction or steps must fit in \
                            `max_response_body`: raise it";
                let misconfigured = Rejection::misconfigured(cure);
                return Err(abandon(run, || misconfigured).await);
            }
        },
    };
    end_with(run, &head, conclusion).await?;

    let body = rest.unwrap_or_else(|mut capture| {
        let (client, body) = capture.pipe();
        let max_run = engine.terms.limits.max_run;
        engine.shared.tasks.spawn(async move {
            let end =
                timeout(max_run, capture.stream(&client)).await.unwrap_or_else(|_| End::overrun());
            client.finish(capture.conclude(&end).1, end);
        });
        Body::streamed(body)
    });
    Ok(Response::from_parts(head, body))
}

/// # Errors
///
/// With what the client hears in place of the handler's response.
async fn end_with(run: Run, head: &Parts, conclusion: Conclusion) -> Result<(), Rejection> {
    let id = run.record_id();
    if run.close() {
        return finish_steps(run, head, conclusion).await;
    }
    if conclusion.ruling != Ruling::TookEffect {
        let ending = conclusion.into_ending(&run);
        return end_without_success(run, ending).await;
    }
    if !run.engine().terms.transactional {
        run.report_uncovered();
        run.settle(Ending::Done(conclusion.answer)).await;
        return Ok(());
    }
    run.commit(conclusion.answer).await.map_err(|uncommitted| match uncommitted {
        Uncommitted::Unavailable(cause) => Rejection::unavailable(cause),
        Uncommitted::InDoubt(cause) => Rejection::in_doubt(id).caused_by(cause),
        Uncommitted::Rejected(cause) => {
            tracing::error!(error = &cause as &dyn Error, "the database refused the commit");
            let detail = "The database did not accept this request, and nothing was changed.";
            Rejection::new(RejectionKind::CommitRefused, detail).caused_by(cause)
        }
    })
}

/// A client that heard "failed" of an unfinished submit would pay again with a new key.
async fn finish_steps(run: Run, head: &Parts, conclusion: Conclusion) -> Result<(), Rejection> {
    let id = run.record_id();
    let can_end = !matches!(conclusion.ruling, Ruling::Failed | Ruling::Unknown);
    let Err(verdict) = run.finish_steps(can_end.then_some(conclusion.answer)).await else {
        return Ok(());
    };
    let inner = head.extensions.get::<Rejection>();
    if inner.is_some_and(|inner| inner.kind() == RejectionKind::Busy) {
        return Ok(());
    }
    tracing::warn!(record_id = %id, status = head.status.as_u16(), "the submit is unfinished");
    Err(match (verdict, inner.and_then(Rejection::retry_after)) {
        // Such as the cooldown of a lock inside.
        (Verdict::InDoubt(Some(pause)), Some(asked)) => in_doubt(id, Some(pause.max(asked))),
        (verdict, _) => unfinished(id, &verdict),
    })
}

/// # Errors
///
/// With what the client must hear, whatever the handler would have told it.
pub(super) async fn end_without_success(run: Run, ending: Ending) -> Result<(), Rejection> {
    let id = run.record_id();
    if run.close() {
        return run.finish_steps(None).await.map_err(|verdict| unfinished(id, &verdict));
    }
    run.roll_back(ending).await.map_err(|cause| Rejection::in_doubt(id).caused_by(cause))
}

/// Ends a run that has no response to give. `safe` is its refusal if nothing can have happened.
pub(super) async fn abandon(run: Run, safe: impl FnOnce() -> Rejection) -> Rejection {
    let doubt = run.record_in_doubt();
    end_without_success(run, Ending::Unknown).await.err().unwrap_or_else(|| match doubt {
        Some((id, settles_itself)) => in_doubt(id, settles_itself.then_some(Duration::ZERO)),
        None => safe(),
    })
}

/// The refusal for a submit that is running, within its grace, or else in doubt.
pub(crate) fn unfinished(id: RecordId, verdict: &Verdict) -> Rejection {
    let in_flight =
        || Rejection::new(RejectionKind::InFlight, "This request is still being processed.");
    match *verdict {
        Verdict::Running => in_flight(),
        Verdict::InGrace(left) => in_flight().retry_in(left),
        Verdict::InDoubt(pause) => in_doubt(id, pause),
        _ => in_doubt(id, None),
    }
}

fn in_doubt(id: RecordId, retry_in: Option<Duration>) -> Rejection {
    match retry_in {
        Some(pause) => Rejection::unfinished(id).retry_in(pause),
        None => Rejection::in_doubt(id),
    }
}
