//! Translating between a handler and the engine. The client never has the whole response before the
//! record is written.

use std::future::poll_fn;
use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, lazy};
use http::response::Parts;
use http::{Request, Response, request};
use tokio::time::timeout;
use tower_service::Service;

use super::handler::Handler;
use super::refusal::{Refuser, rejection_for};
use super::settings::HttpSettings;
use crate::body::SendBody;
use crate::engine::{Event, Finish, Interrupted, Kind, Mode, Replay, Report, Ruling, Run, Verdict};
use crate::response::Judge;
use crate::response::capture::Capture;
use crate::response::pipe::End;
use crate::response::replay::{Replays, replay};
use crate::response::stored::Keep;
use crate::{Attempt, Body, Outcome, RecordId, Rejection, RejectionKind};

/// Rare paths are boxed throughout, to keep the future small for the usual one.
pub(crate) fn run_handler<S, In, Out>(
    settings: &HttpSettings,
    keep: Keep,
    run: Run,
    mut handler: Handler<S>,
    mut head: request::Parts,
    body: Body<In>,
) -> impl Future<Output = Result<Response<Body<Out>>, S::Error>>
where
    S: Service<Request<Body<In>>, Response = Response<Out>>,
    Out: SendBody,
{
    run.keep(keep);
    head.extensions.insert(Attempt(run.context().clone()));
    let refuser = Refuser::new(settings, &head);
    settings.protocol.ask_for_plain_reply(&mut head.headers);
    let request = Request::from_parts(head, body);
    async move {
        if (handler.has_waited() || run.context().must_stop())
            && let Err(failure) = flatten(run.drive(handler.ready()).await)
        {
            return Box::pin(fail(run, refuser, failure, Report::stated(Ruling::NoEffect))).await;
        }
        let response = match flatten(run.drive(lazy(|_| handler.call(request)).flatten()).await) {
            Ok(response) => response,
            Err(failure) => return Box::pin(fail(run, refuser, failure, Report::unknown())).await,
        };
        let delivered = deliver(settings, keep, run, response).await;
        Ok(refuser.review(delivered.unwrap_or_else(|refusal| refuser.refuse(refusal))))
    }
}

/// Ends the run by its response, and gives what the client is to get.
fn deliver<B: SendBody>(
    settings: &HttpSettings,
    keep: Keep,
    run: Run,
    response: Response<B>,
) -> BoxFuture<'static, Result<Response<Body<B>>, Rejection>> {
    let (head, body) = response.into_parts();
    let judge = judge(settings, &run, &head);
    if judge.is_under_way {
        run.note(Event::WorkIsUnderWay);
    }
    let mut capture = Capture::new(&head, body, judge, keep);
    // Only then can the engine's word replace the response.
    if matches!(run.lease().mode(), Mode::Transactional | Mode::Steps)
        || head.extensions.get::<Rejection>().is_some()
    {
        return Box::pin(deliver_after_finish(run, head, capture));
    }
    // No waker is needed: a body that is not ready is polled again by its task.
    let end = match capture.poll_ahead(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(end) => end,
        Poll::Pending => None,
    };
    let Some(end @ End::Complete(_)) = end else {
        return Box::pin(stream(run, head, capture, end).map(Ok));
    };
    let (report, data) = capture.conclude(&end);
    let response = Response::from_parts(head, Body::buffered(data, end.into_trailers()));
    Box::pin(run.finish(report).map(|_| Ok(response)))
}

fn judge(settings: &HttpSettings, run: &Run, head: &Parts) -> Judge {
    let classify =
        settings.classify.as_ref().filter(|_| head.extensions.get::<Outcome>().is_none());
    Judge::new(
        head,
        classify.and_then(|classify| classify(head)),
        run.lease().engine.terms.kind == Kind::Key,
        &settings.final_refusals,
        settings.protocol,
    )
}

/// How a handler ends without a response.
enum NoResponse<E> {
    Error(E),
    Interrupted(Interrupted),
}

fn flatten<T, E>(result: Result<Result<T, E>, Interrupted>) -> Result<T, NoResponse<E>> {
    result.map_err(NoResponse::Interrupted)?.map_err(NoResponse::Error)
}

async fn fail<B, E>(
    run: Run,
    refuser: Refuser,
    failure: NoResponse<E>,
    report: Report,
) -> Result<Response<Body<B>>, E> {
    let id = run.lease().id;
    let rejection = match (run.finish(report).await, failure) {
        (Finish::Overruled(Verdict::Done(stored)), _) => match recorded(id, &stored) {
            Ok(response) => return Ok(refuser.review(response)),
            Err(rejection) => rejection,
        },
        (finish, NoResponse::Interrupted(Interrupted::Stopped)) => {
            refusal_after(id, finish, || {
                Rejection::unavailable(io::Error::other("the run was stopped with no effect"))
            })
        }
        (Finish::Overruled(verdict), _) => {
            tracing::warn!("the handler gave no response, and its submit is unfinished");
            rejection_for(id, verdict)
        }
        (_, NoResponse::Error(error)) => return Err(error),
        (_, NoResponse::Interrupted(Interrupted::Panic(panic))) => resume_unwind(panic),
    };
    Ok(refuser.refuse(rejection))
}

/// For a run that has no response to give. `safe` is its refusal if nothing can have happened.
fn refusal_after(id: RecordId, finish: Finish, safe: impl FnOnce() -> Rejection) -> Rejection {
    match finish {
        Finish::Overruled(verdict) => rejection_for(id, verdict),
        Finish::InDoubt { record_id, retry } => rejection_for(record_id, Verdict::InDoubt(retry)),
        Finish::Done | Finish::Freed => safe(),
    }
}

/// As [`refusal_after`], unless the handler has committed a response of its own.
fn instead<B>(
    id: RecordId,
    finish: Finish,
    safe: impl FnOnce() -> Rejection,
) -> Result<Response<Body<B>>, Rejection> {
    match finish {
        Finish::Overruled(Verdict::Done(stored)) => recorded(id, &stored),
        finish => Err(refusal_after(id, finish, safe)),
    }
}

/// The response that a handler committed with its `Completion`, before it failed.
fn recorded<B>(id: RecordId, stored: &Replay) -> Result<Response<Body<B>>, Rejection> {
    tracing::warn!(record_id = %id, "the handler failed after its commit, so the client gets the stored response");
    let response = replay(id, stored, Replays::Always, &http::HeaderMap::new())?;
    Ok(response.map(|(data, trailers)| Body::buffered(data, trailers)))
}

/// Streams the body from a task. `end` is how it broke, if it already has.
async fn stream<B: SendBody>(
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
    end: Option<End>,
) -> Response<Body<B>> {
    let head_is_all = capture.head_is_all();
    let (client, body) = capture.pipe();
    let settled = Arc::clone(&run.lease().engine.shared.tasks).shield(async move {
        let end = match end {
            Some(end) => end,
            None => run.drive(capture.stream(&client)).await.unwrap_or_else(|_| End::overrun()),
        };
        let (report, last) = capture.conclude(&end);
        run.finish(report).await;
        client.finish(last, end);
    });
    if head_is_all {
        let _ = settled.await;
    }
    Response::from_parts(head, Body::streamed(body))
}

/// Buffers the response, and gives it only if the run's finish agrees with it.
async fn deliver_after_finish<B: SendBody>(
    run: Run,
    head: Parts,
    mut capture: Capture<B>,
) -> Result<Response<Body<B>>, Rejection> {
    let (id, engine) = (run.lease().id, Arc::clone(&run.lease().engine));
    let end = run.drive(poll_fn(|cx| capture.poll_ahead(cx))).await;
    let broken = capture.broken();
    let (report, rest) = match end.unwrap_or_else(|_| Some(End::overrun())) {
        // The client must not hear of a part as done when the rollback undoes it.
        Some(End::Complete(trailers))
            if run.lease().mode() == Mode::Transactional
                && capture.may_look_done(trailers.as_ref()) =>
        {
            drop(capture);
            return instead(id, run.finish(broken).await, || {
                let detail = "This request did not succeed as a whole, so nothing was changed.";
                Rejection::new(RejectionKind::CommitRefused, detail)
            });
        }
        Some(end @ End::Complete(_)) => {
            let (report, data) = capture.conclude(&end);
            (report, Ok(Body::buffered(data, end.into_trailers())))
        }
        Some(End::Broken(error)) => {
            drop(capture);
            return instead(id, run.finish(broken).await, || Rejection::unavailable(error));
        }
        None => match capture.conclude_early(&head) {
            Some(report) => (report, Err(capture)),
            None => {
                drop(capture);
                let misconfigured = Rejection::misconfigured(
                    "under a transaction or steps, a response that tells its outcome at its end \
                     must fit in `max_response_body`: raise it",
                );
                return instead(id, run.finish(broken).await, || misconfigured);
            }
        },
    };
    match run.finish(report).await {
        Finish::Overruled(Verdict::Done(stored)) => return recorded(id, &stored),
        finish => overrule(id, &head, finish).map_or(Ok(()), Err)?,
    }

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

/// What the client must hear in place of the handler's response, if anything.
fn overrule(id: RecordId, head: &Parts, finish: Finish) -> Option<Rejection> {
    let passed_on = head.extensions.get::<Rejection>();
    let asked_pause = passed_on.and_then(Rejection::retry_after);
    let (id, verdict) = match finish {
        // "Busy" is the more exact word, and leads to the same retry.
        Finish::Overruled(Verdict::InDoubt(Some(_)))
            if passed_on.map(Rejection::kind) == Some(RejectionKind::Busy) =>
        {
            return None;
        }
        Finish::Overruled(Verdict::InDoubt(Some(pause))) => {
            (id, Verdict::InDoubt(Some(pause.max(asked_pause.unwrap_or_default()))))
        }
        Finish::Overruled(verdict) => (id, verdict),
        // The handler has passed on a refusal which says that a retry is safe.
        Finish::InDoubt { record_id, retry }
            if asked_pause.is_some()
                && passed_on.map(Rejection::kind) != Some(RejectionKind::InDoubt) =>
        {
            (record_id, Verdict::InDoubt(retry))
        }
        Finish::Done | Finish::Freed | Finish::InDoubt { .. } => return None,
    };
    if matches!(verdict, Verdict::InDoubt(_) | Verdict::InGrace(_)) {
        tracing::warn!(record_id = %id, handler_status = head.status.as_u16(), "the submit is unfinished");
    }
    Some(rejection_for(id, verdict))
}
