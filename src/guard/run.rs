//! Running a handler under a claim, to each of its possible ends.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use futures_util::future::Either;
use http::{Request, Response, request, response};
use tower_service::Service;

use super::delivery::{commit, deliver};
use super::{Handler, SendBody, Settings};
use crate::engine::{Claim, Ending, Interrupted, Kind, Unit};
use crate::response::capture::Capture;
use crate::response::stored::Keep;
use crate::response::{Judge, grpc};
use crate::telemetry::Trace;
use crate::{Body, Outcome, Rejection};

pub(crate) struct Run<'a> {
    claim: Claim,
    /// The transaction that this run must end.
    unit: Option<Arc<Unit>>,
    keep: Keep,
    refuser: Refuser<'a>,
}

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

impl<'a> Run<'a> {
    pub(crate) fn new(
        settings: &'a Settings,
        head: &request::Parts,
        claim: Claim,
        unit: Option<Arc<Unit>>,
        keep: Keep,
    ) -> Self {
        let is_grpc = grpc::is_grpc(&head.headers);
        let head = settings.on_reject.is_some().then(|| Box::new(head.clone()));
        Self { claim, unit, keep, refuser: Refuser { settings, is_grpc, head } }
    }

    /// Rare paths are boxed throughout, to keep the future small for the usual one.
    pub(crate) fn call<S, In, Out>(
        self,
        mut handler: Handler<S>,
        request: Request<Body<In>>,
    ) -> impl Future<Output = Result<Response<Body<Out>>, S::Error>>
    where
        S: Service<Request<Body<In>>, Response = Response<Out>>,
        Out: SendBody,
    {
        if !handler.has_waited() {
            return Either::Left(Box::pin(self.call_ready(handler, request)));
        }
        Either::Right(Box::pin(async move {
            match flatten(self.claim.supervise(handler.ready()).await) {
                Ok(()) => self.call_ready(handler, request).await,
                Err(failure) => self.fail(failure, Ending::Failed).await,
            }
        }))
    }

    fn call_ready<S, In, Out>(
        self,
        handler: Handler<S>,
        request: Request<Body<In>>,
    ) -> impl Future<Output = Result<Response<Body<Out>>, S::Error>>
    where
        S: Service<Request<Body<In>>, Response = Response<Out>>,
        Out: SendBody,
    {
        let called = catch_unwind(AssertUnwindSafe(|| handler.call(request)));
        async move {
            let answered = match called {
                Ok(future) => flatten(self.claim.supervise(future).await),
                Err(panic) => Err(Failure::Interrupted(Interrupted::Panic(panic))),
            };
            let (head, body) = match answered {
                Ok(response) => response.into_parts(),
                Err(failure) => return Box::pin(self.fail(failure, Ending::Unknown)).await,
            };
            let capture = Capture::new(&head, body, self.judge(&head), self.keep);
            Ok(match self.unit {
                None => deliver(self.claim, head, capture).await,
                Some(unit) => Box::pin(commit(self.claim, &unit, head, capture))
                    .await
                    .unwrap_or_else(|rejection| self.refuser.refuse(rejection)),
            })
        }
    }

    async fn fail<B, E>(self, failure: Failure<E>, ending: Ending) -> Result<Response<Body<B>>, E> {
        let in_doubt = self.claim.record_in_doubt().filter(|_| matches!(ending, Ending::Unknown));
        match self.unit {
            None => self.claim.settle(ending).await,
            Some(unit) => unit.roll_back(self.claim, ending).await,
        }
        let rejection = match failure {
            Failure::Error(error) => return Err(error),
            Failure::Interrupted(Interrupted::Panic(panic)) => resume_unwind(panic),
            Failure::Interrupted(Interrupted::Overrun) => match in_doubt {
                Some(id) => Rejection::in_doubt(id),
                None => Rejection::unavailable(io::Error::other("`max_run` passed with no effect")),
            },
        };
        Ok(self.refuser.refuse(rejection))
    }

    fn judge(&self, head: &response::Parts) -> Judge {
        let stated = head.extensions.get::<Outcome>().copied();
        let stated = stated.or_else(|| self.refuser.settings.classify.as_ref()?(head));
        Judge::new(head, stated, self.claim.engine().kind() == Kind::Key)
    }
}

fn flatten<T, E>(result: Result<Result<T, E>, Interrupted>) -> Result<T, Failure<E>> {
    result.map_err(Failure::Interrupted)?.map_err(Failure::Error)
}
