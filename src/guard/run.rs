//! Running a handler under a claim, to each of its possible ends.

use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;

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
    pub(crate) settings: &'a Settings,
    pub(crate) trace: &'a Trace,
    pub(crate) claim: Claim,
    /// The transaction that this run must end.
    pub(crate) unit: Option<Arc<Unit>>,
    pub(crate) keep: Keep,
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

impl Run<'_> {
    pub(crate) async fn call<S, In, Out>(
        self,
        mut handler: Handler<S>,
        head: request::Parts,
        body: Body<In>,
    ) -> Result<Response<Body<Out>>, S::Error>
    where
        S: Service<Request<Body<In>>, Response = Response<Out>>,
        Out: SendBody,
    {
        self.trace.decided("run");
        let settings = self.settings;
        let is_grpc = grpc::is_grpc(&head.headers);
        let kept_head = settings.on_reject.is_some().then(|| Box::new(head.clone()));
        let refuse = move |rejection| settings.respond(rejection, kept_head.as_deref(), is_grpc);

        let mut called = false;
        let work = async {
            if handler.has_waited() {
                handler.ready().await?;
            }
            called = true;
            let (head, body) = handler.call(Request::from_parts(head, body)).await?.into_parts();
            let capture = Capture::new(&head, body, self.judge(&head), self.keep);
            Ok((head, capture))
        };
        let failure = match self.claim.supervise(work).await {
            Ok(Ok((head, capture))) => {
                return Ok(match self.unit {
                    None => deliver(self.claim, head, capture).await,
                    Some(unit) => Box::pin(commit(self.claim, &unit, head, capture))
                        .await
                        .unwrap_or_else(refuse),
                });
            }
            Ok(Err(error)) => Ok(error),
            Err(interrupted) => Err(interrupted),
        };

        let id = self.claim.record_id();
        let ending = if called { Ending::Unknown } else { Ending::Failed };
        let in_doubt = called && self.unit.is_none();
        match self.unit {
            None => Box::pin(self.claim.settle(ending)).await,
            Some(unit) => Box::pin(unit.roll_back(self.claim, ending)).await,
        }
        match failure {
            Ok(error) => Err(error),
            Err(Interrupted::Panic(panic)) => resume_unwind(panic),
            Err(Interrupted::Overrun) if in_doubt => Ok(refuse(Rejection::in_doubt(id))),
            Err(Interrupted::Overrun) => Ok(refuse(Rejection::unavailable(io::Error::other(
                "`max_run` passed with no effect",
            )))),
        }
    }

    fn judge(&self, head: &response::Parts) -> Judge {
        let stated = head.extensions.get::<Outcome>().copied();
        let stated = stated.or_else(|| self.settings.classify.as_ref()?(head));
        Judge::new(head, stated, self.claim.engine().kind() == Kind::Key)
    }
}
