//! A request's way through the layer.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use tower_service::Service;

use super::identify::Submit;
use super::layer::Inner;
use super::recovery::describe;
use super::{OnStoreError, OnceLayer, token};
use crate::engine::{Caller, Recoverable, Run, Verdict};
use crate::guard::{Handler, Refuser, SendBody, run_handler, unfinished};
use crate::response::replay::replay;
use crate::response::stored::Keep;
use crate::{Attempt, Body, BoxError, RecordId, Rejection, RejectionKind, ResponseFuture};

/// The service that [`OnceLayer`] makes. Refusals are responses, so its error is that of `S`.
#[derive(Clone, Debug)]
pub struct OnceService<S> {
    pub(super) layer: OnceLayer,
    pub(super) inner: S,
}

impl<S, In, Out> Service<Request<In>> for OnceService<S>
where
    S: Service<Request<Body<In>>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send + 'static,
    In: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        if self.layer.0.options.passes(&head) {
            let refuser = self.layer.0.options.settings.reviewer(&head);
            let request = Request::from_parts(head, Body::untouched(body));
            return ResponseFuture::untouched(self.inner.call(request), refuser);
        }
        let layer = Arc::clone(&self.layer.0);
        let mut handler = Handler::take(&mut self.inner);
        ResponseFuture::guarded("once", &self.layer.0.shared, |caller| async move {
            let _locks = Attempt::keep_enclosing_locks();
            let (options, trace) = (&layer.options, &caller.trace);
            let decision = decide(&layer, &caller, &mut handler, &mut head, body).await;
            match decision {
                Ok(Decision::Run(run, keep, body)) => {
                    trace.decided("run");
                    run_handler(&options.settings, keep, run, handler, head, body).await
                }
                Ok(Decision::Unguarded(body)) => {
                    Box::pin(unguarded(options.settings.reviewer(&head), handler, head, body)).await
                }
                Ok(Decision::Replay(response)) => Ok(response),
                Err(rejection) => Ok(options.settings.refuse(trace, rejection, &head)),
            }
        })
    }
}

enum Decision<In, Out> {
    Run(Run, Keep, Body<In>),
    Unguarded(Body<In>),
    Replay(Response<Body<Out>>),
}

/// Decides what becomes of a request, and leaves the [`Attempt`] of one that runs in `head`.
async fn decide<S: Clone + Send, In: SendBody, Out>(
    layer: &Inner,
    caller: &Caller,
    handler: &mut Handler<S>,
    head: &mut Parts,
    body: In,
) -> Result<Decision<In, Out>, Rejection> {
    let (submit, body) = layer.options.identify(head, body).await?;
    let Some(Submit { kind, subject, key, path, replays }) = &submit else {
        caller.trace.decided("pass");
        return Ok(Decision::Unguarded(body));
    };
    caller.trace.identified(subject.id);

    let label = layer.options.recovery.label(head);
    let description =
        describe(Some(head.method.as_str()), Some(path), key.as_deref(), label.as_deref());
    let recoverable = Recoverable { description, reconciler: layer.reconciler.as_deref() };
    let run = match layer
        .engine(*kind)
        .claim(subject, &recoverable, caller, &mut || handler.before_waiting())
        .await
    {
        Ok(run) => Some(run),
        Err(Verdict::Unavailable(error))
            if layer.options.on_store_error == OnStoreError::Bypass =>
        {
            tracing::error!(error = &error as &dyn Error, "the store failed; running unprotected");
            caller.trace.decided("bypass");
            None
        }
        Err(verdict) => {
            let replay = answer(subject.id, verdict, replays.then_some(&head.headers))?;
            caller.trace.decided("replay");
            return Ok(Decision::Replay(replay));
        }
    };
    let attempt = Attempt::new(*kind, subject.id, subject.payload, key.as_deref(), run.as_ref());
    let keep = if *replays { layer.options.keep() } else { Keep::STATUS_ONLY };
    drop(submit);
    head.extensions.insert(attempt);
    Ok(match run {
        Some(run) => Decision::Run(run, keep, body),
        None => Decision::Unguarded(body),
    })
}

async fn unguarded<S, In, Out>(
    refuser: Refuser,
    handler: Handler<S>,
    head: Parts,
    body: Body<In>,
) -> Result<Response<Body<Out>>, S::Error>
where
    S: Service<Request<Body<In>>, Response = Response<Out>>,
{
    let attempt = head.extensions.get::<Attempt>().cloned();
    let response = Attempt::around(attempt, handler.call(Request::from_parts(head, body))).await?;
    Ok(refuser.review(response.map(Body::untouched)))
}

/// `request` is `None` where a duplicate gets no replay.
fn answer<B>(
    id: RecordId,
    verdict: Verdict,
    request: Option<&HeaderMap>,
) -> Result<Response<Body<B>>, Rejection> {
    Err(match verdict {
        Verdict::Done(answer) => {
            return replay(id, &answer, request);
        }
        Verdict::Reused => Rejection::new(
            RejectionKind::KeyReused,
            "This key or form was already used for a different request.",
        ),
        Verdict::NotIssued => token::invalid(),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => Rejection::unavailable(error),
        verdict => unfinished(id, &verdict),
    })
}
