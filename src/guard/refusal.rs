//! Turning the engine's verdicts into refusals, and refusals into responses through `on_reject`.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, request};

use super::settings::{HttpSettings, OnReject};
use crate::engine::Verdict;
use crate::response::grpc;
use crate::telemetry::Trace;
use crate::{Body, RecordId, Rejection, RejectionKind};

/// Marks a refusal that has its final form, so that the layers around leave it alone.
#[derive(Clone)]
struct Presented;

/// What it takes to refuse a request once the handler has its head.
pub(crate) struct Refuser {
    grpc_type: Option<HeaderValue>,
    /// The head is copied only if `on_reject` will want it.
    on_reject: Option<Box<(Arc<OnReject>, request::Parts)>>,
}

impl Refuser {
    pub(super) fn new(settings: &HttpSettings, head: &request::Parts) -> Self {
        Self { grpc_type: grpc::content_type(&head.headers), ..Self::for_unguarded(settings, head) }
    }

    /// For a request that is not guarded, where only its handler can refuse.
    pub(crate) fn for_unguarded(settings: &HttpSettings, head: &request::Parts) -> Self {
        let on_reject = settings.on_reject.clone().map(|make| Box::new((make, head.clone())));
        Self { grpc_type: None, on_reject }
    }

    /// Refuses a request that has not reached its handler.
    pub(crate) fn refuse_now<B>(
        settings: &HttpSettings,
        trace: &Trace,
        rejection: Rejection,
        head: &request::Parts,
    ) -> Response<Body<B>> {
        trace.decided(rejection.code());
        let custom = settings.on_reject.as_ref().and_then(|make| make(&rejection, head));
        present(rejection, custom, grpc::content_type(&head.headers))
    }

    pub(super) fn refuse<B>(&self, rejection: Rejection) -> Response<Body<B>> {
        let custom = self.on_reject.as_deref().and_then(|(make, head)| make(&rejection, head));
        present(rejection, custom, self.grpc_type.clone())
    }

    /// Gives `on_reject` a refusal that the handler or one of its extractors has made.
    pub(crate) fn review<B>(&self, mut response: Response<Body<B>>) -> Response<Body<B>> {
        let Some((make, head)) = self.on_reject.as_deref() else {
            return response;
        };
        let extensions = response.extensions_mut();
        let Some(rejection) = extensions.get::<Rejection>().cloned() else {
            return response;
        };
        let is_new = extensions.insert(Presented).is_none();
        let Some(custom) = is_new.then(|| make(&rejection, head)).flatten() else {
            return response;
        };
        let mut remade = present(rejection, Some(custom), None);
        // The stated outcome is among these, and a layer around this one judges by it.
        remade.extensions_mut().extend(std::mem::take(extensions));
        remade
    }
}

fn present<B>(
    rejection: Rejection,
    custom: Option<Response<Bytes>>,
    grpc_type: Option<HeaderValue>,
) -> Response<Body<B>> {
    let grpc_type = grpc_type.filter(|_| custom.is_none());
    let mut response = rejection.respond(custom, grpc_type.is_some());
    if let Some(grpc_type) = grpc_type {
        response.headers_mut().insert(CONTENT_TYPE, grpc_type);
    }
    response.extensions_mut().insert(Presented);
    response.map(|data| Body::buffered(data, None))
}

pub(crate) fn rejection_for(id: RecordId, verdict: Verdict) -> Rejection {
    let in_flight =
        || Rejection::new(RejectionKind::InFlight, "This request is still being processed.");
    match verdict {
        Verdict::Running => in_flight(),
        Verdict::InGrace(left) => in_flight().retry_in(left),
        Verdict::InDoubt(Some(pause)) => Rejection::unfinished(id).retry_in(pause),
        Verdict::Reused => {
            let detail = "This key or form was already used for a different request.";
            Rejection::new(RejectionKind::KeyReused, detail)
        }
        Verdict::CoolingDown(time_left) => Rejection::cooling_down(time_left),
        Verdict::Unavailable(error) | Verdict::Withheld(error) => Rejection::unavailable(error),
        Verdict::CommitRefused(error) => {
            let detail = "The database did not accept this request, and nothing was changed.";
            Rejection::new(RejectionKind::CommitRefused, detail).caused_by(error)
        }
        Verdict::Misconfigured => Rejection::misconfigured("the handler ignored a step's error"),
        Verdict::InDoubt(None) | Verdict::Done(_) | Verdict::OtherHost(_) | Verdict::NotIssued => {
            Rejection::in_doubt(id)
        }
    }
}
