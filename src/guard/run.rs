//! Running a handler under a claim, to each of its possible ends.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::{Context, Poll, Waker};

use http::{Request, Response, request, response};
use tower_service::Service;

use super::delivery::{abandon, commit, end_without_success, stream};
use super::{Handler, Refuser, SendBody, Settings};
use crate::engine::{Ending, Interrupted, Kind, Run};
use crate::response::Judge;
use crate::response::capture::Capture;
use crate::response::pipe::End;
use crate::response::stored::Keep;
use crate::{Attempt, Body, Outcome, Rejection, RejectionKind};

/// How a run ends without a response.
enum Failure<E> {
    Error(E),
    Interrupted(Interrupted),
}

/// Rare paths are boxed throughout, to keep the future small for the usual one.
pub(crate) fn run_handler<S, In, Out>(
    settings: &Settings,
    keep: Keep,
    run: Run,
    mut handler: Handler<S>,
    head: request::Parts,
    body: Body<In>,
) -> impl Future<Output = Result<Response<Body<Out>>, S::Error>>
where
    S: Service<Request<Body<In>>, Response = Response<Out>>,
    Out: SendBody,
{
    let refuser = settings.refuser(&head);
    // A lock that the handler takes shares its ids and effects, and outlasts its transaction.
    let attempt = head.extensions.get::<Attempt>().cloned();
    let request = Request::from_parts(head, body);
    async move {
        if (handler.has_waited() || run.must_stop())
            && let Err(failure) = flatten(run.supervise(handler.ready()).await)
        {
            return Box::pin(fail(run, refuser, failure, Ending::Failed)).await;
        }
        let answered = match catch_unwind(AssertUnwindSafe(|| handler.call(request))) {
            Ok(future) => flatten(run.supervise(Attempt::around(attempt, future)).await),
            Err(panic) => Err(Failure::Interrupted(Interrupted::Panic(panic))),
        };
        let (head, body) = match answered {
            Ok(response) => response.into_parts(),
            Err(failure) => return Box::pin(fail(run, refuser, failure, Ending::Unknown)).await,
        };

        let judge = judge(settings, &run, &head);
        judge.tell(&run);
        if is_wrongly_safe(&run, &head) {
            drop(body);
            return Ok(refuser.refuse(Box::pin(abandon(run, no_effect)).await));
        }
        let mut capture = Capture::new(&head, body, judge, keep);
        if run.engine().terms.transactional || run.engine().terms.resumable {
            let committed = Box::pin(commit(run, head, capture)).await;
            return Ok(
                refuser.review(committed.unwrap_or_else(|rejection| refuser.refuse(rejection)))
            );
        }
        // No waker is needed: a body that is not ready is polled again by its task.
        let end = match capture.poll_ahead(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(end) => end,
            Poll::Pending => None,
        };
        let Some(end @ End::Complete(_)) = end else {
            return Ok(refuser.review(Box::pin(stream(run, head, capture, end)).await));
        };
        let (conclusion, data) = capture.conclude(&end);
        let ending = conclusion.into_ending(&run);
        run.settle(ending).await;
        Ok(refuser.review(Response::from_parts(head, Body::buffered(data, end.into_trailers()))))
    }
}

async fn fail<B, E>(
    run: Run,
    refuser: Refuser,
    failure: Failure<E>,
    ending: Ending,
) -> Result<Response<Body<B>>, E> {
    if matches!((&failure, &ending), (Failure::Interrupted(Interrupted::Stopped), Ending::Unknown))
    {
        return Ok(refuser.refuse(abandon(run, no_effect).await));
    }
    let rejection = match (end_without_success(run, ending).await, failure) {
        (Err(rejection), _) => {
            tracing::warn!("the handler gave no response, and its submit is unfinished");
            rejection
        }
        (Ok(()), Failure::Error(error)) => return Err(error),
        (Ok(()), Failure::Interrupted(Interrupted::Panic(panic))) => resume_unwind(panic),
        (Ok(()), Failure::Interrupted(Interrupted::Stopped)) => no_effect(),
    };
    Ok(refuser.refuse(rejection))
}

fn no_effect() -> Rejection {
    Rejection::unavailable(io::Error::other("the run was stopped with no effect"))
}

/// Whether the handler has passed on a refusal that says "safe", for a submit that ends in doubt.
fn is_wrongly_safe(run: &Run, head: &response::Parts) -> bool {
    head.extensions.get().map(Rejection::kind) == Some(RejectionKind::StoreUnavailable)
        && match head.extensions.get() {
            Some(Outcome::Unknown) => true,
            Some(Outcome::Failed) => run.has_effect_begun(),
            _ => false,
        }
        && run.record_in_doubt().is_some()
}

fn judge(settings: &Settings, run: &Run, head: &response::Parts) -> Judge {
    let classify =
        settings.classify.as_ref().filter(|_| head.extensions.get::<Outcome>().is_none());
    Judge::new(
        head,
        classify.and_then(|classify| classify(head)),
        run.engine().terms.kind == Kind::Key,
        &settings.final_refusals,
    )
}

fn flatten<T, E>(result: Result<Result<T, E>, Interrupted>) -> Result<T, Failure<E>> {
    result.map_err(Failure::Interrupted)?.map_err(Failure::Error)
}
