//! What each protocol's replies mean for a retry.

use std::io;

use axum::body::{Body, to_bytes};
use axum::response::{IntoResponse, Response};
use axum::{Router, routing};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, StatusCode};
use tower::ServiceExt;
use tower_http::compression::CompressionLayer;
use tower_once::Protocol::{Connect, GraphQl, JsonRpc};
use tower_once::store::MemoryStore;
use tower_once::{Attempt, Identity, OnceBuilder, Outcome, Protocol};

use crate::support::{Runs, code, header, is_replay, once};

const JSON: &str = "application/json";
const STREAM: &str = "application/connect+proto";

async fn call(app: &Router, key: Option<&str>) -> Response<Bytes> {
    let request = Request::post("/").header("accept-encoding", "gzip");
    let request = key.iter().fold(request, |request, key| request.header("idempotency-key", *key));
    let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    Response::from_parts(head, to_bytes(body, usize::MAX).await.unwrap_or_default())
}

/// What becomes of the retry of a write with this response. Reads with the same one always run.
async fn retry_with(
    builder: OnceBuilder<MemoryStore>,
    respond: impl Fn(Option<Attempt>) -> Response + Clone + Send + Sync + 'static,
) -> &'static str {
    let runs = Runs::default();
    let counter = runs.clone();
    let handler = routing::post(async move |attempt| {
        counter.add();
        respond(attempt)
    });
    let app = Router::new().route("/", handler).layer(builder.build().unwrap());
    call(&app, None).await;
    let read = call(&app, None).await;
    assert_eq!(runs.count(), 2);
    let first = call(&app, Some("k")).await;
    assert!((first.status(), first.body()) == (read.status(), read.body()));
    let retry = call(&app, Some("k")).await;
    match (runs.count(), code(&retry)) {
        (3, None) if is_replay(&retry) && retry.body() == first.body() => "replayed",
        (3, Some("in-doubt")) => "in doubt",
        (3, Some("duplicate")) => "duplicate",
        (4, None) => "runs",
        other => panic!("{other:?}"),
    }
}

/// The reply is sent whole, and then a byte at a time.
async fn assert_retry(
    protocol: Protocol,
    (status, media_type): (u16, &'static str),
    reply: &[u8],
    expected: &str,
) {
    let reply = Bytes::copy_from_slice(reply);
    for is_streamed in [false, true] {
        let sent = reply.clone();
        let respond = move |_| {
            let bytes = stream::iter(sent.clone()).then(async |byte| {
                tokio::task::yield_now().await;
                io::Result::Ok(vec![byte])
            });
            let body = if is_streamed { Body::from_stream(bytes) } else { sent.clone().into() };
            (StatusCode::from_u16(status).unwrap(), [("content-type", media_type)], body)
                .into_response()
        };
        assert_eq!(retry_with(once().protocol(protocol), respond).await, expected, "{reply:?}");
    }
}

#[tokio::test]
async fn a_graphql_error_is_no_success() {
    for (reply, expected) in [
        (r#"{"data":{"pay":1}}"#, "replayed"),
        (r#" {"errors": [], "data": {"pay": null}}"#, "replayed"),
        (r#"{"data":{"errors":[1]},"errors":null}"#, "replayed"),
        (r#"[{"data":{"pay":1}},{"data":{"ship":1}}]"#, "replayed"),
        (r#"{"errors":[{"message":"no such field"}]}"#, "runs"),
        (r#"[{"errors":[{}]},{"errors":[{}]}]"#, "runs"),
        (r#"{"errors":[{"message":"timeout","path":["pay"]}]}"#, "in doubt"),
        (r#"{"data":null,"errors":[{"message":"timeout"}]}"#, "in doubt"),
        (r#"{"data":{"pay":1,"ship":null},"errors":[{"message":"timeout"}]}"#, "in doubt"),
        (r#"[{"data":{"pay":1}},{"errors":[{}]}]"#, "in doubt"),
        (r#"{"error":"timeout"}"#, "in doubt"),
        ("<html>", "in doubt"),
        ("", "in doubt"),
    ] {
        assert_retry(GraphQl, (200, JSON), reply.as_bytes(), expected).await;
    }
    assert_retry(GraphQl, (294, JSON), br#"{"data":{"a":1},"errors":[{}]}"#, "in doubt").await;
    assert_retry(GraphQl, (400, JSON), br#"{"errors":[{}]}"#, "runs").await;
}

#[tokio::test]
async fn a_json_rpc_error_is_no_success() {
    for (reply, expected) in [
        (r#"{"id":1,"result":null}"#, "replayed"),
        (r#"{"id":1,"result":1,"error":null}"#, "replayed"),
        (r#"[{"id":1,"result":1},{"id":2,"result":2}]"#, "replayed"),
        ("", "replayed"),
        (r#"{"id":1,"error":{"code":-32602}}"#, "runs"),
        (r#"{"id":1,"error":{"code":-32603}}"#, "in doubt"),
        (r#"{"id":1,"result":null,"error":"declined"}"#, "in doubt"),
        (r#"{"id":1}"#, "in doubt"),
        (r#"[{"id":1,"result":1},{"id":2,"error":{"code":-32602}}]"#, "in doubt"),
        // A notification in the same batch may have run.
        (r#"[{"id":2,"error":{"code":-32602}}]"#, "in doubt"),
    ] {
        assert_retry(JsonRpc, (200, JSON), reply.as_bytes(), expected).await;
    }
}

#[tokio::test]
async fn a_connect_error_is_no_success() {
    for (status, code, expected) in [
        (409, "aborted", "runs"),
        (400, "invalid_argument", "runs"),
        (500, "internal", "in doubt"),
        (503, "unavailable", "in doubt"),
    ] {
        let reply = format!(r#"{{"code":"{code}"}}"#);
        assert_retry(Connect, (status, JSON), reply.as_bytes(), expected).await;
    }
    assert_retry(Connect, (200, "application/proto"), b"\x08\x01", "replayed").await;

    let message = b"\0\0\0\0\x02\x02\x01";
    for (messages, end, expected) in [
        (2, "{}", "replayed"),
        (0, r#"{"error":null}"#, "replayed"),
        (0, r#"{"error":{"code":"invalid_argument"}}"#, "runs"),
        (0, r#"{"error":{"code":"already_exists"}}"#, "runs"),
        (1, r#"{"error":{"code":"invalid_argument"}}"#, "in doubt"),
        (0, r#"{"error":{"code":"unavailable"}}"#, "in doubt"),
        (0, r#"{"error":{"code":"deadline_exceeded"}}"#, "in doubt"),
        (0, r#"{"error":{}}"#, "in doubt"),
    ] {
        let prefix = [2, 0, 0, 0, end.len() as u8];
        let reply = [&message.repeat(messages), &prefix[..], end.as_bytes()].concat();
        assert_retry(Connect, (200, STREAM), &reply, expected).await;
    }
    for cut_off in [&message[..], b"\0\xff\xff\xff\xffcut off"] {
        assert_retry(Connect, (200, STREAM), cut_off, "in doubt").await;
    }
}

#[tokio::test]
async fn a_reply_that_breaks_off_is_no_notification() {
    let broken = |_| Body::from_stream(stream::iter([Err::<Bytes, _>(io::Error::other("gone"))]));
    let respond = move |attempt| broken(attempt).into_response();
    assert_eq!(retry_with(once().protocol(JsonRpc), respond).await, "in doubt");
}

#[tokio::test]
async fn a_reply_too_long_to_store_is_still_judged() {
    for (length, error, expected) in [
        (2 << 20, "null", "duplicate"),
        (2 << 20, "{}", "in doubt"),
        (17 << 20, "null", "in doubt"),
    ] {
        let reply = format!(r#"{{"result":"{}","error":{error}}}"#, "x".repeat(length));
        let reply = Bytes::from(reply);
        let respond = move |_| {
            let chunks = Vec::from_iter(reply.chunks(1 << 16).map(|chunk| reply.slice_ref(chunk)));
            Body::from_stream(stream::iter(chunks).map(io::Result::Ok)).into_response()
        };
        assert_eq!(retry_with(once().protocol(JsonRpc), respond).await, expected);
    }
}

#[tokio::test]
async fn the_handlers_word_comes_before_the_body_and_the_body_before_classify() {
    const ERROR: &str = r#"{"error":{"code":1}}"#;
    for (outcome, expected) in [(Outcome::Done, "replayed"), (Outcome::Failed, "runs")] {
        let respond = move |_| {
            let mut response = ERROR.into_response();
            response.extensions_mut().insert(outcome);
            response
        };
        assert_eq!(retry_with(once().protocol(JsonRpc), respond).await, expected);
    }
    let builder = once().protocol(JsonRpc).classify(|_| Some(Outcome::Done));
    assert_eq!(retry_with(builder, |_| ERROR.into_response()).await, "in doubt");
}

#[tokio::test]
async fn invalid_params_after_the_effect_has_begun_is_in_doubt() {
    let respond = |attempt: Option<Attempt>| {
        attempt.iter().for_each(Attempt::effect_begins);
        r#"{"error":{"code":-32602}}"#.into_response()
    };
    assert_eq!(retry_with(once().protocol(JsonRpc), respond).await, "in doubt");
}

#[tokio::test]
async fn compression_inside_the_layer_is_left_to_the_reads() {
    let handler = routing::post(async || format!(r#"{{"data":{{"pay":"{}"}}}}"#, "x".repeat(99)));
    let app = Router::new().route("/", handler).layer(CompressionLayer::new());
    let app = app.layer(once().protocol(GraphQl).build().unwrap());
    assert_eq!(header(&call(&app, None).await, "content-encoding"), Some("gzip"));
    assert_eq!(header(&call(&app, Some("k")).await, "content-encoding"), None);
    assert!(is_replay(&call(&app, Some("k")).await));
}

#[test]
fn reads_cannot_be_identified_by_their_content() {
    let error = once().identity(Identity::Content).protocol(GraphQl).build().unwrap_err();
    assert!(error.to_string().contains("protocol"), "{error}");
}
