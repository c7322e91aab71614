//! A request's way through the layer.

use std::borrow::Cow;
use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use tower_service::Service;

use super::identify::Submit;
use super::layer::Inner;
use super::{OnStoreError, OnceLayer, token};
use crate::engine::{Tether, Verdict};
use crate::guard::{Handler, Run, SendBody};
use crate::response::replay::replay;
use crate::telemetry::Trace;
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
        let (head, body) = request.into_parts();
        let layer = &self.layer.0;
        if layer.options.passes(&head) {
            let request = Request::from_parts(head, Body::untouched(body));
            return ResponseFuture::untouched(self.inner.call(request));
        }
        let handler = Handler::take(&mut self.inner);
        ResponseFuture::guarded("once", &layer.shared, |trace, tether| {
            guard(Arc::clone(layer), trace, tether, handler, head, body)
        })
    }
}

#[expect(clippy::manual_async_fn, reason = "an async fn would hold its arguments twice")]
fn guard<S, In, Out>(
    layer: Arc<Inner>,
    trace: Trace,
    tether: Arc<Tether>,
    mut handler: Handler<S>,
    mut head: Parts,
    body: In,
) -> impl Future<Output = Result<Response<Body<Out>>, S::Error>>
where
    S: Service<Request<Body<In>>, Response = Response<Out>> + Clone + Send,
    In: SendBody,
    Out: SendBody,
{
    async move {
        let (options, settings) = (&layer.options, &layer.options.settings);
        let (submit, body) = match options.identify(&head, body).await {
            Ok(identified) => identified,
            Err(rejection) => return Ok(settings.refuse(&trace, rejection, &head)),
        };
        let Some(Submit { kind, subject, key }) = submit else {
            trace.decided("pass");
            return Box::pin(unguarded(handler, head, body)).await;
        };
        trace.identified(subject.id);

        let engine = layer.engine(kind);
        let claim = match engine.claim(&subject, &tether, &mut || handler.before_waiting()).await {
            Ok(claim) => Some(claim),
            // One that has waited knows that it is a duplicate.
            Err(Verdict::Unavailable(error))
                if options.on_store_error == OnStoreError::Bypass && !handler.has_waited() =>
            {
                tracing::error!(
                    error = &error as &dyn Error,
                    "the store failed; running unprotected"
                );
                None
            }
            Err(verdict) => {
                let replay =
                    answer(&layer, subject.id, verdict, &head).inspect(|_| trace.decided("replay"));
                return Ok(
                    replay.unwrap_or_else(|rejection| settings.refuse(&trace, rejection, &head))
                );
            }
        };
        let attempt = Attempt::new(kind, subject, key.map(Cow::into_owned), claim.as_ref());
        let unit = attempt.unit.clone();
        head.extensions.insert(attempt);
        let Some(claim) = claim else {
            trace.decided("bypass");
            return Box::pin(unguarded(handler, head, body)).await;
        };
        trace.decided("run");
        let run = Run::new(settings, &head, claim, unit, options.keep());
        run.call(handler, Request::from_parts(head, body)).await
    }
}

async fn unguarded<S, In, Out>(
    handler: Handler<S>,
    head: Parts,
    body: Body<In>,
) -> Result<Response<Body<Out>>, S::Error>
where
    S: Service<Request<Body<In>>, Response = Response<Out>>,
{
    Ok(handler.call(Request::from_parts(head, body)).await?.map(Body::untouched))
}

fn answer<B>(
    layer: &Inner,
    id: RecordId,
    verdict: Verdict,
    head: &Parts,
) -> Result<Response<Body<B>>, Rejection> {
    Err(match verdict {
        Verdict::Done(answer) => {
            return replay(id, &answer, layer.options.replays().then_some(&head.headers));
        }
        Verdict::Running | Verdict::CoolingDown { .. } => {
            Rejection::new(RejectionKind::InFlight, "This request is still being processed.")
        }
        Verdict::Reused => Rejection::new(
            RejectionKind::KeyReused,
            "This key or form was already used for a different request.",
        ),
        Verdict::InDoubt => Rejection::in_doubt(id),
        Verdict::NotIssued => token::invalid(),
        Verdict::Unavailable(error) => Rejection::unavailable(error),
    })
}
