//! Connect: reading the end of a stream, and sending a refusal as a Connect error.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::Deserialize;
use serde_json::json;

use super::reply::Reply;
use crate::response::grpc;
use crate::response::rejection::Rejection;

pub(super) const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("connect-accept-encoding");
/// The flag of a stream's last message, which is JSON whatever the others are.
const IS_LAST: u8 = 2;

/// Each code's number in gRPC, its name, and the HTTP status of a unary call that ends with it.
const CODES: [(u8, &str, u16); 11] = [
    (grpc::INVALID_ARGUMENT, "invalid_argument", 400),
    (grpc::NOT_FOUND, "not_found", 404),
    (grpc::ALREADY_EXISTS, "already_exists", 409),
    (grpc::PERMISSION_DENIED, "permission_denied", 403),
    (grpc::RESOURCE_EXHAUSTED, "resource_exhausted", 429),
    (grpc::FAILED_PRECONDITION, "failed_precondition", 400),
    (grpc::ABORTED, "aborted", 409),
    (grpc::UNIMPLEMENTED, "unimplemented", 501),
    (grpc::INTERNAL, "internal", 500),
    (grpc::UNAVAILABLE, "unavailable", 503),
    (grpc::UNAUTHENTICATED, "unauthenticated", 401),
];
/// It also stands for the codes that are left out above, which can all follow an effect.
const UNKNOWN: (u8, &str, u16) = (grpc::UNKNOWN, "unknown", 500);

#[derive(Deserialize)]
struct EndOfStream {
    error: Option<ConnectError>,
}

#[derive(Deserialize)]
struct ConnectError {
    #[serde(default)]
    code: String,
}

pub(crate) fn is_stream(headers: &HeaderMap) -> bool {
    grpc::has_type(headers, b"application/connect")
}

pub(super) fn parse(mut body: &[u8]) -> Option<Reply> {
    let mut had_message = false;
    loop {
        // Each message follows a byte of flags and its length.
        let ([flags, length @ ..], rest) = body.split_first_chunk::<5>()?;
        let (message, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        if flags & IS_LAST != 0 {
            let end: EndOfStream = serde_json::from_slice(message).ok()?;
            return Some(end.error.map_or(Reply::Succeeded, |error| {
                let known = CODES.into_iter().find(|(_, name, _)| *name == error.code);
                Reply::StreamError { code: known.unwrap_or(UNKNOWN).0, had_message }
            }));
        }
        (body, had_message) = (rest, true);
    }
}

/// `stream_type` is the content type of a streaming call, which its client expects back.
pub(crate) fn error(rejection: &Rejection, stream_type: Option<&HeaderValue>) -> Response<Bytes> {
    let known = CODES.into_iter().find(|(code, ..)| *code == rejection.kind().grpc_code());
    let (_, name, status) = known.unwrap_or(UNKNOWN);
    let error = json!({ "code": name, "message": format!("{}: {rejection}", rejection.code()) });

    let (status, media_type, body) = match stream_type {
        None => (status, HeaderValue::from_static("application/json"), error.to_string().into()),
        Some(media_type) => {
            // Not every client adds a stream's headers to its error's metadata.
            let metadata = json!({ Rejection::CODE_HEADER.as_str(): [rejection.code()] });
            let end = json!({ "error": error, "metadata": metadata }).to_string();
            let length = (end.len() as u32).to_be_bytes();
            (200, media_type.clone(), [&[IS_LAST][..], &length, end.as_bytes()].concat().into())
        }
    };
    let mut response = Response::new(body);
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(rejection.status());
    response.headers_mut().insert(CONTENT_TYPE, media_type);
    rejection.add_record_id(response.headers_mut());
    response
}
