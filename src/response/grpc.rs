//! The little of gRPC that the layers need.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue};

pub(super) const STATUS: HeaderName = HeaderName::from_static("grpc-status");

pub(super) const OK: u8 = 0;
pub(super) const UNKNOWN: u8 = 2;
pub(super) const INVALID_ARGUMENT: u8 = 3;
pub(super) const NOT_FOUND: u8 = 5;
pub(super) const ALREADY_EXISTS: u8 = 6;
pub(super) const PERMISSION_DENIED: u8 = 7;
pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
pub(super) const FAILED_PRECONDITION: u8 = 9;
pub(super) const ABORTED: u8 = 10;
pub(super) const OUT_OF_RANGE: u8 = 11;
pub(super) const UNIMPLEMENTED: u8 = 12;
pub(super) const INTERNAL: u8 = 13;
pub(super) const UNAVAILABLE: u8 = 14;
pub(super) const UNAUTHENTICATED: u8 = 16;

/// gRPC-Web counts too.
pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc")
}

/// The type of a gRPC call, such as `application/grpc-web+proto`, which its client expects back.
pub(crate) fn content_type(headers: &HeaderMap) -> Option<HeaderValue> {
    is_grpc(headers).then(|| headers.get(CONTENT_TYPE).cloned()).flatten()
}

/// Its trailers travel inside the body.
pub(super) fn is_web(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc-web")
}

/// gRPC-Web in base64.
pub(super) fn is_web_text(headers: &HeaderMap) -> bool {
    has_type(headers, b"application/grpc-web-text")
}

pub(super) fn has_type(headers: &HeaderMap, family: &[u8]) -> bool {
    let value = headers.get(CONTENT_TYPE).map(|value| value.as_bytes()).unwrap_or_default();
    value.split_at_checked(family.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(family) && matches!(rest, [] | [b'+' | b'-' | b';' | b' ', ..])
    })
}

pub(super) fn status(fields: &HeaderMap) -> Option<u8> {
    fields.get(STATUS)?.to_str().ok()?.parse().ok()
}
