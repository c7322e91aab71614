//! The layers' refusals, and their HTTP and gRPC forms.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::grpc;
use super::outcome::Outcome;
use crate::{BoxError, RecordId};

/// Why a request was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectionKind {
    /// 400: a required key is absent.
    KeyMissing,
    /// 400: a key is malformed, or two differ.
    KeyInvalid,
    /// 400: the form token is missing, expired, never issued, or another user's.
    TokenInvalid,
    /// 400: the request's body was cut off, or could not be read.
    BodyUnreadable,
    /// 401: the request has no user.
    ScopeMissing,
    /// 409: the first request is still running.
    InFlight,
    /// 409: this request did not run, and the response of the first one is not sent again.
    Duplicate,
    /// 409: the user's lock is held.
    Busy,
    /// 413: the body is larger than `max_request_body`.
    BodyTooLarge,
    /// 422: the key or token was used for another payload.
    KeyReused,
    /// 429: the user is inside the cooldown.
    CoolingDown,
    /// 500: a run may have taken effect.
    InDoubt,
    /// 500: the layers are set up wrongly. The log says what to change.
    Misconfigured,
    /// 503: the store is down, slow or full. A retry is safe.
    StoreUnavailable,
    /// 500: the handler's writes were not committed, because the database rejected the commit or
    /// because one part of a GraphQL or JSON-RPC request failed. Nothing was written, and a retry
    /// would most likely fail in the same way.
    CommitRefused,
    /// 404, only from `result_of`: the submit is unknown or had no effect. It may still be on its
    /// way, so the client must keep its key.
    NotFound,
}

impl RejectionKind {
    /// The code that clients see, such as `in-flight`.
    pub fn code(self) -> &'static str {
        self.forms().0
    }

    pub(super) fn grpc_code(self) -> u8 {
        self.forms().2
    }

    fn forms(self) -> (&'static str, StatusCode, u8) {
        use StatusCode as Http;
        match self {
            Self::KeyMissing => ("key-missing", Http::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Self::KeyInvalid => ("key-invalid", Http::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Self::TokenInvalid => ("token-invalid", Http::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Self::BodyUnreadable => ("body-unreadable", Http::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Self::ScopeMissing => ("scope-missing", Http::UNAUTHORIZED, grpc::UNAUTHENTICATED),
            Self::InFlight => ("in-flight", Http::CONFLICT, grpc::ABORTED),
            Self::Duplicate => ("duplicate", Http::CONFLICT, grpc::ALREADY_EXISTS),
            Self::Busy => ("busy", Http::CONFLICT, grpc::ABORTED),
            Self::BodyTooLarge => {
                ("body-too-large", Http::PAYLOAD_TOO_LARGE, grpc::RESOURCE_EXHAUSTED)
            }
            Self::KeyReused => {
                ("key-reused", Http::UNPROCESSABLE_ENTITY, grpc::FAILED_PRECONDITION)
            }
            Self::CoolingDown => {
                ("cooling-down", Http::TOO_MANY_REQUESTS, grpc::RESOURCE_EXHAUSTED)
            }
            Self::InDoubt => ("in-doubt", Http::INTERNAL_SERVER_ERROR, grpc::UNKNOWN),
            Self::Misconfigured => ("misconfigured", Http::INTERNAL_SERVER_ERROR, grpc::INTERNAL),
            Self::StoreUnavailable => {
                ("store-unavailable", Http::SERVICE_UNAVAILABLE, grpc::UNAVAILABLE)
            }
            Self::CommitRefused => ("commit-refused", Http::INTERNAL_SERVER_ERROR, grpc::INTERNAL),
            Self::NotFound => ("not-found", Http::NOT_FOUND, grpc::NOT_FOUND),
        }
    }
}

/// A refusal, found in its response's extensions and given to `on_reject`.
///
/// It displays as a sentence for the client, which never holds anything that the client sent.
#[derive(Clone, Debug)]
pub struct Rejection {
    kind: RejectionKind,
    detail: &'static str,
    retry_after_secs: Option<u64>,
    record_id: Option<RecordId>,
    first_status: Option<StatusCode>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

impl Rejection {
    /// Carries the code in every form of a refusal, so that a client need not read the body.
    pub(crate) const CODE_HEADER: HeaderName = HeaderName::from_static("once-code");

    pub(crate) fn new(kind: RejectionKind, detail: &'static str) -> Self {
        use RejectionKind::{Busy, InFlight, StoreUnavailable};
        let retry_after_secs = matches!(kind, InFlight | Busy | StoreUnavailable).then_some(1);
        Self { kind, detail, retry_after_secs, record_id: None, first_status: None, source: None }
    }

    pub(crate) fn duplicate(first_status: StatusCode) -> Self {
        let detail = "This request was already processed, and its response cannot be sent again.";
        Self { first_status: Some(first_status), ..Self::new(RejectionKind::Duplicate, detail) }
    }

    /// For a repeat that may be a request of its own, so the first response could mislead.
    pub(crate) fn not_run(first_status: Option<StatusCode>) -> Self {
        let detail = "This request did not run, because one just like it was already processed.";
        Self { first_status, ..Self::new(RejectionKind::Duplicate, detail) }
    }

    pub(crate) fn busy() -> Self {
        Self::new(RejectionKind::Busy, "Another request of yours is being processed.")
    }

    pub(crate) fn in_doubt(id: RecordId) -> Self {
        tracing::warn!(record_id = %id, "refused a request that is in doubt");
        Self { record_id: Some(id), ..Self::may_have_taken_effect() }
    }

    pub(crate) fn may_have_taken_effect() -> Self {
        let detail = "This request may have taken effect. Check before you send it as a new one.";
        Self::new(RejectionKind::InDoubt, detail)
    }

    /// A doubt that can settle itself.
    pub(crate) fn unfinished(id: RecordId) -> Self {
        let detail = "This request is not finished. Send it again as it is, and not as a new one.";
        Self { record_id: Some(id), ..Self::new(RejectionKind::InDoubt, detail) }
    }

    pub(crate) fn cooling_down(time_left: Duration) -> Self {
        let detail = "This was done a moment ago. Wait before you do it again.";
        Self::new(RejectionKind::CoolingDown, detail).retry_in(time_left)
    }

    pub(crate) fn misconfigured(fix: &str) -> Self {
        tracing::error!("{fix}");
        Self::new(
            RejectionKind::Misconfigured,
            "The server is not set up correctly. Its log says what to change.",
        )
    }

    pub(crate) fn unavailable(cause: impl Into<BoxError>) -> Self {
        let cause = cause.into();
        tracing::warn!(error = &*cause as &dyn Error, "refused a request as store-unavailable");
        let detail = "The request could not be completed now. It is safe to send it again.";
        Self::new(RejectionKind::StoreUnavailable, detail).caused_by(cause)
    }

    /// Invites a retry after `pause`, rounded up to whole seconds and at least one.
    pub(crate) fn retry_in(self, pause: Duration) -> Self {
        let seconds = crate::store::millis(pause).div_ceil(1000).max(1);
        Self { retry_after_secs: Some(seconds), ..self }
    }

    pub(crate) fn caused_by(self, source: impl Into<BoxError>) -> Self {
        Self { source: Some(source.into().into()), ..self }
    }

    /// Why the request was refused.
    pub fn kind(&self) -> RejectionKind {
        self.kind
    }

    /// The code that clients see, such as `in-flight`.
    pub fn code(&self) -> &'static str {
        self.kind.code()
    }

    /// The HTTP status of the default response.
    pub fn status(&self) -> StatusCode {
        self.kind.forms().1
    }

    /// When to try again, in whole seconds, where a retry can help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after_secs.map(Duration::from_secs)
    }

    /// For `in-doubt`, the record to inspect and resolve.
    pub fn record_id(&self) -> Option<RecordId> {
        self.record_id
    }

    /// For `duplicate`, the status of the first response.
    pub fn first_status(&self) -> Option<StatusCode> {
        self.first_status
    }

    /// The default response, with the refusal's own outcome.
    #[cfg(feature = "axum")]
    pub(crate) fn into_axum(self) -> axum::response::Response {
        let problem = self.problem().map(axum::body::Body::from);
        self.mark(problem)
    }

    /// Adds what every form of a refusal has, the application's own included.
    pub(crate) fn mark<B>(self, mut response: Response<B>) -> Response<B> {
        let needs_challenge = response.status() == StatusCode::UNAUTHORIZED;
        let headers = response.headers_mut();
        if needs_challenge {
            // HTTP requires one. The layer cannot know the scheme, and this one opens no dialog.
            headers.entry(WWW_AUTHENTICATE).or_insert(HeaderValue::from_static("Bearer"));
        }
        headers.insert(Self::CODE_HEADER, HeaderValue::from_static(self.code()));
        if let Some(seconds) = self.retry_after_secs {
            headers.entry(RETRY_AFTER).or_insert_with(|| seconds.into());
        }
        // Stated, since a layer around this one must not judge a refusal by its status.
        let outcome = match self.kind {
            RejectionKind::InDoubt => Outcome::Unknown,
            _ => Outcome::Failed,
        };
        response.extensions_mut().insert(outcome);
        response.extensions_mut().insert(self);
        response
    }

    pub(crate) fn problem(&self) -> Response<Bytes> {
        let mut problem = serde_json::json!({
            "title": self.status().canonical_reason(),
            "status": self.status().as_u16(),
            "code": self.code(),
            "detail": self.detail,
            "retryable": self.retry_after_secs.is_some(),
            // Some client libraries take any body with no `error` member for a success.
            "error": { "code": self.code(), "message": self.detail },
        });
        if let Some(id) = self.record_id {
            problem["record_id"] = id.to_string().into();
        }
        if let Some(status) = self.first_status {
            problem["first_status"] = status.as_u16().into();
        }
        let mut response = Response::new(Bytes::from(problem.to_string()));
        *response.status_mut() = self.status();
        let media_type = HeaderValue::from_static("application/problem+json");
        response.headers_mut().insert(CONTENT_TYPE, media_type);
        response
    }

    /// A trailers-only response: the status is in the headers, and there is no body.
    pub(crate) fn grpc_status(&self, media_type: HeaderValue) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, media_type);
        headers.insert(grpc::STATUS, u16::from(self.kind.grpc_code()).into());
        let message =
            utf8_percent_encode(&format!("{}: {self}", self.code()), CONTROLS).to_string();
        if let Ok(message) = HeaderValue::try_from(message) {
            headers.insert("grpc-message", message);
        }
        self.add_record_id(headers);
        response
    }

    /// For the forms whose body has no place for it.
    pub(super) fn add_record_id(&self, headers: &mut HeaderMap) {
        if let Some(Ok(id)) = self.record_id.map(|id| HeaderValue::try_from(id.to_string())) {
            headers.insert("once-record-id", id);
        }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.detail)
    }
}

impl Error for Rejection {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
