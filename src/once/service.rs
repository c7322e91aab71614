//! A request's way through the layer.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::identify::Identified;
use super::layer::{OnceInner, OnceLayer};
use super::options::OnStoreError;
use super::token;
use crate::body::SendBody;
use crate::engine::{Caller, Claimant, Kind, Outer, Run, Subject, Verdict};
use crate::format::Description;
use crate::guard::{Handler, Refuser, rejection_for, run_handler};
use crate::request::key::Keyless;
use crate::response::replay::{add_cookies, is_double_click, replay};
use crate::response::stored::{Keep, Stored};
use crate::{Attempt, Body, BoxError, RecordId, Rejection, ResponseFuture};

/// The service that [`OnceLayer`] makes. Refusals are responses, so its error is that of `S`.
#[derive(Clone, Debug)]
pub struct OnceService<S> {
    layer: OnceLayer,
    inner: S,
}

impl<S> Layer<S> for OnceLayer {
    type Service = OnceService<S>;

    fn layer(&self, inner: S) -> OnceService<S> {
        OnceService { layer: self.clone(), inner }
    }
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
        let ((mut head, body), options) = (request.into_parts(), &self.layer.0.options);
        if options.passes(&head) {
            if options.marks_keyless() && options.lacks_key(&head) {
                head.extensions.insert(Keyless);
            }
            let refuser = Refuser::for_unguarded(&options.http, &head);
            let request = Request::from_parts(head, Body::untouched(body));
            return ResponseFuture::untouched(self.inner.call(request), refuser);
        }
        let layer = Arc::clone(&self.layer.0);
        let mut handler = Handler::take(&mut self.inner);
        ResponseFuture::guarded("once", &options.setup.shared, |caller| async move {
            let (settings, trace) = (&layer.options.http, &caller.trace);
            // Each stage has a box of its own. Allocators are far slower above a kilobyte.
            let rest: BoxFuture<'_, _> =
                match decide(&layer, &caller, &mut handler, &head, body).await {
                    Ok(Decision::Run(run, keep, body)) => {
                        trace.decided("run");
                        Box::pin(run_handler(settings, keep, run, handler, head, body))
                    }
                    Ok(Decision::Unguarded(bypass, body)) => {
                        Box::pin(unguarded(&layer, bypass, handler, head, body))
                    }
                    Ok(Decision::Replay(response, None)) => return Ok(response),
                    Ok(Decision::Replay(response, Some(cookies))) => {
                        Box::pin(with_cookies(&layer, response, cookies).map(Ok))
                    }
                    Err(rejection) => {
                        return Ok(Refuser::refuse_now(settings, trace, rejection, &head));
                    }
                };
            rest.await
        })
    }
}

enum Decision<In, Out> {
    Run(Run, Keep, Body<In>),
    /// With an attempt if the request bypasses the store, and with none if it has no key.
    Unguarded(Option<Attempt>, Body<In>),
    /// With the record of the cookies that a double click also gets.
    Replay(Response<Body<Out>>, Option<RecordId>),
}

async fn decide<S: Clone + Send, In: SendBody, Out>(
    layer: &OnceInner,
    caller: &Caller,
    handler: &mut Handler<S>,
    head: &Parts,
    body: In,
) -> Result<Decision<In, Out>, Rejection> {
    let (submit, body) = layer.options.identify(head, body).await?;
    let Some(submit @ Identified { id, payload, origin, .. }) = &submit else {
        caller.trace.decided("pass");
        return Ok(Decision::Unguarded(None, body));
    };
    caller.trace.identified(*id);

    let (key, label) =
        (submit.key.as_deref(), layer.options.label.as_ref().and_then(|it| it(head)));
    let description =
        Description::new(Some((head.method.as_str(), &submit.path)), key, label.as_deref());
    let mut claimant = Claimant {
        engine: layer.engine(submit.kind),
        subject: Subject { id: *id, payload: *payload, origin: *origin, key, description },
        reconciler: layer.records.reconciler.as_deref(),
        caller,
        outer: Outer::keeping(head.extensions.get::<Attempt>().map(|outer| &outer.0)),
    };
    let replayed = match claimant.claim(&mut || handler.before_waiting()).await {
        Ok(run) => return Ok(Decision::Run(run, submit.keep, body)),
        Err(Verdict::Unavailable(error))
            if layer.options.on_store_error == OnStoreError::Bypass =>
        {
            tracing::error!(error = &error as &dyn Error, "the store failed; running unprotected");
            caller.trace.decided("bypass");
            return Ok(Decision::Unguarded(Some(Attempt(claimant.bypass())), body));
        }
        Err(Verdict::Done(replayed)) => replayed,
        Err(verdict) => return Err(refusal(submit, verdict)),
    };
    let response = replay(*id, &replayed, submit.replays, &head.headers)?;
    caller.trace.decided("replay");
    let cookies = replayed.cookies().filter(|_| is_double_click(&replayed));
    Ok(Decision::Replay(response.map(|(data, trailers)| Body::buffered(data, trailers)), cookies))
}

async fn with_cookies<B>(
    layer: &OnceInner,
    mut response: Response<B>,
    id: RecordId,
) -> Response<B> {
    if let Some(cookies) = layer.engine(Kind::Content).cookies(id).await {
        add_cookies(response.headers_mut(), &cookies);
    }
    response
}

fn refusal(submit: &Identified<'_>, verdict: Verdict) -> Rejection {
    match verdict {
        // Its fields are in another order, so it is not the same request, but it has the same id.
        Verdict::Reused if submit.kind == Kind::Content => Rejection::not_run(None),
        Verdict::NotIssued => token::invalid(),
        Verdict::OtherHost(answer) => other_host(submit.id, answer.as_ref()),
        verdict => rejection_for(submit.id, verdict),
    }
}

pub(super) fn other_host(id: RecordId, answer: Option<&Bytes>) -> Rejection {
    tracing::warn!(
        record_id = %id,
        "a submit came again under another host name, and was refused: if the names are tenants, \
         use `Scope::host().and(user)`; if they are one service, call `any_host()`"
    );
    match answer.and_then(Stored::decode) {
        // The first status may be another tenant's.
        Some(_) => Rejection::not_run(None),
        None => Rejection::in_doubt(id),
    }
}

async fn unguarded<S, In, Out>(
    layer: &OnceInner,
    bypass: Option<Attempt>,
    handler: Handler<S>,
    mut head: Parts,
    body: Body<In>,
) -> Result<Response<Body<Out>>, S::Error>
where
    S: Service<Request<Body<In>>, Response = Response<Out>>,
{
    if layer.options.marks_keyless() {
        head.extensions.insert(Keyless);
    }
    if let Some(attempt) = &bypass {
        head.extensions.insert(attempt.clone());
    }
    let refuser = Refuser::for_unguarded(&layer.options.http, &head);
    let call = handler.call(Request::from_parts(head, body));
    let response = match bypass {
        Some(Attempt(context)) => context.around(call).await?,
        None => call.await?,
    };
    Ok(refuser.review(response.map(Body::untouched)))
}
