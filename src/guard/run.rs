//! Running a handler under a claim, to each of its possible ends.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::task::{Context, Poll, Waker};

use http::{Request, Response, request, response};
use tower_service::Service;

use super::delivery::{commit, stream};
use super::{Handler, SendBody, Settings};
use crate::engine::{Ending, Interrupted, Kind, Run};
use crate::response::capture::Capture;
use crate::response::pipe::End;
use crate::response::stored::Keep;
use crate::response::{Judge, grpc};
use crate::telemetry::Trace;
use crate::{Body, Outcome, Rejection};

/// What it takes to refuse a request once the handler has its head.
struct Refuser<'a> {
    settings: &'a Settings,
    is_grpc: bool,
    /// Copied only if `on_reject` will want it.
    head: Option<Box<request::Parts>>,
}

/// How a run ends without a response.
enum Failure<E> {
    Error(E),
    Interrupted(Interrupted),
}

impl Settings {
    pub(crate) fn refuse<B>(
        &self,
        trace: &Trace,
        rejection: Rejection,
        head: &request::Parts,
    ) -> Response<Body<B>> {
        trace.decided(rejection.code());
        self.respond(rejection, Some(head), grpc::is_grpc(&head.headers))
    }

    fn respond<B>(
        &self,
        rejection: Rejection,
        head: Option<&request::Parts>,
        is_grpc: bool,
    ) -> Response<Body<B>> {
        let custom =
            self.on_reject.as_ref().zip(head).and_then(|(make, head)| make(&rejection, head));
        rejection.respond(custom, is_grpc).map(|data| Body::buffered(data, None))
    }
}

impl Refuser<'_> {
    fn refuse<B>(&self, rejection: Rejection) -> Response<Body<B>> {
        self.settings.respond(rejection, self.head.as_deref(), self.is_grpc)
    }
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
    let is_grpc = grpc::is_grpc(&head.headers);
    let copy = settings.on_reject.is_some().then(|| Box::new(head.clone()));
    let refuser = Refuser { settings, is_grpc, head: copy };
    let request = Request::from_parts(head, body);
    Box::pin(async move {
        if handler.has_waited()
            && let Err(failure) = flatten(run.supervise(handler.ready()).await)
        {
            return Box::pin(fail(run, refuser, failure, Ending::Failed)).await;
        }
        let answered = match catch_unwind(AssertUnwindSafe(|| handler.call(request))) {
            Ok(future) => flatten(run.supervise(future).await),
            Err(panic) => Err(Failure::Interrupted(Interrupted::Panic(panic))),
        };
        let (head, body) = match answered {
            Ok(response) => response.into_parts(),
            Err(failure) => return Box::pin(fail(run, refuser, failure, Ending::Unknown)).await,
        };

        let mut capture = Capture::new(&head, body, judge(settings, &run, &head), keep);
        if run.is_transactional() {
            let committed = Box::pin(commit(run, head, capture)).await;
            return Ok(committed.unwrap_or_else(|rejection| refuser.refuse(rejection)));
        }
        // No waker is needed: a body that is not ready is polled again by its task.
        let end = match capture.poll_ahead(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(end) => end,
            Poll::Pending => None,
        };
        let Some(end @ End::Complete(_)) = end else {
            return Ok(Box::pin(stream(run, head, capture, end)).await);
        };
        let (conclusion, data) = capture.conclude(&end);
        run.settle(conclusion.into_ending()).await;
        Ok(Response::from_parts(head, Body::buffered(data, end.into_trailers())))
    })
}

async fn fail<B, E>(
    run: Run,
    refuser: Refuser<'_>,
    failure: Failure<E>,
    ending: Ending,
) -> Result<Response<Body<B>>, E> {
    let in_doubt = run.record_in_doubt().filter(|_| matches!(ending, Ending::Unknown));
    run.roll_back(ending).await;
    let rejection = match failure {
        Failure::Error(error) => return Err(error),
        Failure::Interrupted(Interrupted::Panic(panic)) => resume_unwind(panic),
        Failure::Interrupted(Interrupted::Stopped) => match in_doubt {
            Some(id) => Rejection::in_doubt(id),
            None => Rejection::unavailable(io::Error::other("`max_run` passed with no effect")),
        },
    };
    Ok(refuser.refuse(rejection))
}

fn judge(settings: &Settings, run: &Run, head: &response::Parts) -> Judge {
    let stated = head.extensions.get::<Outcome>().copied();
    let stated = stated.or_else(|| settings.classify.as_ref()?(head));
    Judge::new(head, stated, run.engine().terms.kind == Kind::Key)
}

fn flatten<T, E>(result: Result<Result<T, E>, Interrupted>) -> Result<T, Failure<E>> {
    result.map_err(Failure::Interrupted)?.map_err(Failure::Error)
}
