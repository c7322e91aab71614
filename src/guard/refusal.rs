//! Turning the engine's verdicts into refusals, and refusals into responses through `on_reject`.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response, request};
use http_body::Body as _;

use super::settings::{CustomRefusal, HttpSettings, OnReject};
use crate::engine::Verdict;
use crate::response::{connect, grpc};
use crate::telemetry::Trace;
use crate::{Body, Protocol, RecordId, Rejection, RejectionKind};

/// Marks a refusal that has its final form, so that the layers around leave it alone.
#[derive(Clone)]
struct Presented;

/// The form in which a request's client expects an error.
enum ErrorForm {
    Problem,
    /// With the call's content type, which its client expects back.
    Grpc(HeaderValue),
    /// With the call's content type, if it is a stream.
    Connect(Option<HeaderValue>),
}

impl ErrorForm {
    fn of(settings: &HttpSettings, request: &HeaderMap) -> Self {
        match grpc::content_type(request) {
            Some(media_type) => Self::Grpc(media_type),
            None if settings.protocol == Protocol::Connect => Self::Connect(
                request.get(CONTENT_TYPE).filter(|_| connect::is_stream(request)).cloned(),
            ),
            None => Self::Problem,
        }
    }

    fn respond(&self, rejection: &Rejection) -> Response<Bytes> {
        match self {
            Self::Problem => rejection.problem(),
            Self::Grpc(media_type) => rejection.grpc_status(media_type.clone()),
            Self::Connect(stream_type) => connect::error(rejection, stream_type.as_ref()),
        }
    }
}

/// What it takes to refuse a request once the handler has its head.
pub(crate) struct Refuser {
    form: ErrorForm,
    /// The head is copied only if `on_reject` will want it.
    on_reject: Option<Box<(Arc<OnReject>, request::Parts)>>,
}

impl Refuser {
    pub(crate) fn new(settings: &HttpSettings, head: &request::Parts) -> Self {
        Self::with_form(ErrorForm::of(settings, &head.headers), settings, head)
    }

    /// For a request that is not guarded, where only its handler can refuse.
    pub(crate) fn for_unguarded(settings: &HttpSettings, head: &request::Parts) -> Self {
        match settings.protocol {
            Protocol::Connect => Self::new(settings, head),
            _ => Self::with_form(ErrorForm::Problem, settings, head),
        }
    }

    fn with_form(form: ErrorForm, settings: &HttpSettings, head: &request::Parts) -> Self {
        let on_reject = settings.on_reject.clone().map(|make| Box::new((make, head.clone())));
        Self { form, on_reject }
    }

    /// Refuses a request that has not reached its handler.
    pub(crate) fn refuse_now<B>(
        settings: &HttpSettings,
        trace: &Trace,
        rejection: Rejection,
        head: &request::Parts,
    ) -> Response<Body<B>> {
        trace.decided(rejection.code());
        Self::new(settings, head).refuse(rejection)
    }

    pub(crate) fn refuse<B>(&self, rejection: Rejection) -> Response<Body<B>> {
        let custom = self.custom(&rejection);
        self.present(rejection, custom)
    }

    fn custom(&self, rejection: &Rejection) -> Option<CustomRefusal> {
        self.on_reject.as_deref().and_then(|(make, head)| make(rejection, head))
    }

    /// Remakes a refusal that the handler or one of its extractors has made, for `on_reject` or
    /// for a Connect client.
    pub(crate) fn review<B>(&self, mut response: Response<Body<B>>) -> Response<Body<B>> {
        let is_connect = matches!(self.form, ErrorForm::Connect(_));
        if self.on_reject.is_none() && !is_connect {
            return response;
        }
        let extensions = response.extensions_mut();
        let Some(rejection) = extensions.get::<Rejection>().cloned() else {
            return response;
        };
        if extensions.insert(Presented).is_some() {
            return response;
        }
        let custom = self.custom(&rejection);
        if custom.is_none() && !is_connect {
            return response;
        }
        let mut remade = self.present(rejection, custom);
        // The stated outcome is among these, and a layer around this one judges by it.
        remade.extensions_mut().extend(std::mem::take(extensions));
        remade
    }

    fn present<B>(&self, rejection: Rejection, custom: Option<CustomRefusal>) -> Response<Body<B>> {
        let mut response = match custom {
            None => self.form.respond(&rejection).map(|data| Body::buffered(data, None)),
            // A gRPC status in the head counts only if the response ends there.
            Some(custom) if custom.body().is_end_stream() => custom.map(|_| Body::default()),
            Some(custom) => custom.map(Body::streamed),
        };
        response.extensions_mut().insert(Presented);
        rejection.mark(response)
    }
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
