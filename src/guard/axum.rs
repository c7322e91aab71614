//! What makes the layers at home in axum.

use std::convert::Infallible;

use axum::body::Body as AxumBody;
use axum::extract::{FromRequestParts, OptionalFromRequestParts, Request};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use http::request::Parts;
use tower::util::{MapRequest, MapResponse};
use tower_layer::Layer;

use crate::request::key::{self, Keyless};
use crate::{Attempt, Body, Outcome, Rejection};

/// A layer with axum's own `Body` on both sides, from [`OnceLayer::axum`](crate::OnceLayer::axum)
/// or [`LockLayer::axum`](crate::LockLayer::axum).
///
/// Needs the feature `axum`.
#[derive(Clone, Debug)]
pub struct AxumLayer<L>(pub(crate) L);

type Inner<S> = MapRequest<S, fn(Request<Body<AxumBody>>) -> Request>;

impl<L: Layer<Inner<S>>, S> Layer<S> for AxumLayer<L> {
    type Service = MapResponse<L::Service, fn(Response<Body<AxumBody>>) -> Response>;

    fn layer(&self, inner: S) -> Self::Service {
        let inner: Inner<S> = MapRequest::new(inner, |request| request.map(Body::into_axum));
        MapResponse::new(self.0.layer(inner), |response| response.map(Body::into_axum))
    }
}

impl<S: Sync> FromRequestParts<S> for Attempt {
    type Rejection = Rejection;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Rejection> {
        head.extensions.get().cloned().ok_or_else(|| {
            if head.extensions.get::<Keyless>().is_some() {
                return key::missing();
            }
            Rejection::misconfigured(
                "the handler takes an `Attempt`, but no layer guards this request: \
                 add the layer, or take `Option<Attempt>`",
            )
        })
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for Attempt {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(head.extensions.get().cloned())
    }
}

impl IntoResponseParts for Outcome {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}

/// For a handler's `?`. The handler may have had an effect by then, as when it issues the next
/// form's token after an order, so a layer around it takes this for [`Outcome::Unknown`].
impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        let mut response = self.into_axum();
        response.extensions_mut().insert(Outcome::Unknown);
        response
    }
}
