//! A request's way through the lock.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use tower_service::Service;

use super::LockLayer;
use super::layer::Inner;
use crate::engine::{Caller, Kind, Recoverable, Run, Subject, Verdict};
use crate::guard::{Handler, run_handler};
use crate::request::{full_path, key};
use crate::response::stored::Keep;
use crate::{Attempt, Body, BoxError, Rejection, RejectionKind, ResponseFuture, digest};

/// The service that [`LockLayer`] makes. Refusals are responses, so its error is that of `S`.
#[derive(Clone, Debug)]
pub struct LockService<S> {
    pub(super) layer: LockLayer,
    pub(super) inner: S,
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
        let (mut head, body) = request.map(Body::untouched).into_parts();
        let options = &self.layer.0.options;
        if head.method.is_safe() || options.settings.skips(&head) {
            let refuser = options.settings.reviewer(&head);
            let request = Request::from_parts(head, body);
            return ResponseFuture::untouched(self.inner.call(request), refuser);
        }
        let layer = Arc::clone(&self.layer.0);
        let mut handler = Handler::take(&mut self.inner);
        ResponseFuture::guarded("lock", &options.shared, |caller| async move {
            let _locks = Attempt::keep_enclosing_locks();
            let (settings, trace) = (&layer.options.settings, &caller.trace);
            let locked = lock(&layer, &caller, &mut head, &mut || handler.before_waiting()).await;
            match locked {
                Ok(run) => {
                    trace.decided("run");
                    run_handler(settings, Keep::STATUS_ONLY, run, handler, head, body).await
                }
                Err(rejection) => Ok(settings.refuse(trace, rejection, &head)),
            }
        })
    }
}

/// Takes the user's lock, and leaves the [`Attempt`] in `head`.
async fn lock(
    layer: &Inner,
    caller: &Caller,
    head: &mut Parts,
    before_waiting: &mut (dyn FnMut() + Send),
) -> Result<Run, Rejection> {
    let id = layer.options.record_id(&layer.options.settings.scope.find(head)?);
    caller.trace.identified(id);
    let outer = head.extensions.get::<Attempt>().cloned();
    if outer.as_ref().is_some_and(|outer| outer.holds(id)) {
        let cure = "one LockLayer is inside another of the same name: remove one, or rename it";
        return Err(Rejection::misconfigured(cure));
    }

    let outer_lease = outer.as_ref().and_then(|outer| outer.lease.clone());
    let subject = Subject { id, payload: None, outer: outer_lease };
    let mut run = layer
        .engine
        .claim(&subject, &Recoverable::default(), caller, before_waiting)
        .await
        .map_err(refusal)?;
    let attempt = match outer {
        Some(outer) => outer.holding(&mut run),
        None => {
            // The lock needs no key, so one that is malformed counts as none.
            let key = key::from_header(&head.headers, &key::DEFAULT_HEADER).ok().flatten();
            let route = [head.method.as_str(), full_path(head)];
            let request = |key| digest::of_fields([route[0], route[1], key].map(str::as_bytes));
            Attempt::new(Kind::Lock, id, key.as_deref().map(request), key.as_deref(), Some(&run))
        }
    };
    head.extensions.insert(attempt);
    Ok(run)
}

fn refusal(verdict: Verdict) -> Rejection {
    match verdict {
        Verdict::CoolingDown(time_left) => Rejection::cooling_down(time_left),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => Rejection::unavailable(error),
        _ => Rejection::new(RejectionKind::Busy, "Another request of yours is being processed."),
    }
}
