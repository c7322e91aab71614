//! Turning refusals into responses, through `on_reject`.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, request};

use super::Settings;
use super::settings::OnReject;
use crate::response::grpc;
use crate::telemetry::Trace;
use crate::{Body, Rejection};

/// Marks a refusal that has its final form, so that the layers around leave it alone.
#[derive(Clone)]
struct Presented;

/// What it takes to refuse a request once the handler has its head.
pub(crate) struct Refuser {
    grpc_type: Option<HeaderValue>,
    /// The head is copied only if `on_reject` will want it.
    on_reject: Option<Box<(Arc<OnReject>, request::Parts)>>,
}

impl Settings {
    pub(crate) fn refuse<B>(
        &self,
        trace: &Trace,
        rejection: Rejection,
        head: &request::Parts,
    ) -> Response<Body<B>> {
        trace.decided(rejection.code());
        let custom = self.on_reject.as_ref().and_then(|make| make(&rejection, head));
        present(rejection, custom, grpc::content_type(&head.headers))
    }

    pub(crate) fn refuser(&self, head: &request::Parts) -> Refuser {
        Refuser { grpc_type: grpc::content_type(&head.headers), ..self.reviewer(head) }
    }

    /// For a request that is not guarded, where only its handler can refuse.
    pub(crate) fn reviewer(&self, head: &request::Parts) -> Refuser {
        let on_reject = self.on_reject.clone().map(|make| Box::new((make, head.clone())));
        Refuser { grpc_type: None, on_reject }
    }
}

impl Refuser {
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
