//! A request's way through the lock.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::layer::{LockInner, LockLayer};
use crate::engine::{Caller, Claimant, Event, Outer, Run, Subject, Verdict};
use crate::guard::{Handler, Refuser, rejection_for, run_handler};
use crate::request::key;
use crate::response::stored::Keep;
use crate::{Attempt, Body, BoxError, Rejection, ResponseFuture, digest};

/// The service that [`LockLayer`] makes. Refusals are responses, so its error is that of `S`.
#[derive(Clone, Debug)]
pub struct LockService<S> {
    layer: LockLayer,
    inner: S,
}

impl<S> Layer<S> for LockLayer {
    type Service = LockService<S>;

    fn layer(&self, inner: S) -> LockService<S> {
        LockService { layer: self.clone(), inner }
    }
}

impl<S, In, Out> Service<Request<In>> for LockService<S>
where
    S: Service<Request<Body<In>>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send + 'static,
    In: Send + 'static,
    Out: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.map(Body::untouched).into_parts();
        let LockInner { engine, http, .. } = &*self.layer.0;
        if head.method.is_safe() || http.skips(&head) {
            let refuser = Refuser::for_unguarded(http, &head);
            let request = Request::from_parts(head, body);
            return ResponseFuture::untouched(self.inner.call(request), refuser);
        }
        let layer = Arc::clone(&self.layer.0);
        let mut handler = Handler::take(&mut self.inner);
        ResponseFuture::guarded("lock", &engine.shared, |caller| async move {
            let (settings, trace) = (&layer.http, &caller.trace);
            match lock(&layer, &caller, &head, &mut || handler.before_waiting()).await {
                Ok(run) => {
                    trace.decided("run");
                    run_handler(settings, Keep::STATUS_ONLY, run, handler, head, body).await
                }
                Err(rejection) => Ok(Refuser::refuse_now(settings, trace, rejection, &head)),
            }
        })
    }
}

/// Takes the user's lock.
async fn lock(
    layer: &LockInner,
    caller: &Caller,
    head: &Parts,
    before_waiting: &mut (dyn FnMut() + Send),
) -> Result<Run, Rejection> {
    let id = layer.record_id(&layer.http.scope.find(head)?);
    caller.trace.identified(id);
    let attempt = head.extensions.get::<Attempt>().map(|attempt| &attempt.0);
    if attempt.is_some_and(|attempt| attempt.holds_lock(id)) {
        let fix = "one LockLayer is inside another of the same name: remove one, or rename it";
        return Err(Rejection::misconfigured(fix));
    }

    // The lock needs no key, so one that is malformed counts as none.
    let key = key::from_header(&head.headers, &key::HEADERS).ok().flatten();
    let key = key.as_deref().filter(|_| attempt.is_none());
    let request = |key| {
        digest::of_fields([head.method.as_str(), &layer.http.path(head), key].map(str::as_bytes))
    };
    let mut claimant = Claimant {
        engine: &layer.engine,
        subject: Subject { payload: key.map(request), key, ..Subject::new(id) },
        reconciler: None,
        caller,
        outer: Outer::keeping(attempt).joining(attempt.cloned()),
    };
    let claimed = claimant.claim(before_waiting).await;
    let event = if claimed.is_ok() { Event::WasGivenLock(id) } else { Event::WasRefusedLock(id) };
    attempt.iter().for_each(|attempt| attempt.note(event));
    claimed.map_err(|verdict| match verdict {
        Verdict::CoolingDown(_) | Verdict::Unavailable(_) | Verdict::Withheld(_) => {
            rejection_for(id, verdict)
        }
        _ => Rejection::busy(),
    })
}
