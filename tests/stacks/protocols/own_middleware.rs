//! A program can judge these protocols in its own middleware, as the files beside this one do.

use axum::{Router, routing};
use bytes::Bytes;
use http::StatusCode;

use super::guard::{Judge, guard};
use super::{connect, graphql, json_rpc};
use crate::support::{Runs, code, is_replay, once, post, send, serve};

const JSON: &str = "application/json";

/// What becomes of the retry of a write with this reply. Reads with the same reply always run.
async fn retry(judge: Judge, status: u16, media_type: &'static str, reply: &[u8]) -> &'static str {
    let (runs, reply) = (Runs::default(), Bytes::copy_from_slice(reply));
    let response =
        (StatusCode::from_u16(status).unwrap(), [("content-type", media_type)], reply.clone());
    let counter = runs.clone();
    let handler = routing::post(async move || {
        counter.add();
        response
    });
    let api = guard(Router::new().route("/api", handler), &once().build().unwrap(), judge);
    let address = serve(api.unwrap()).await;
    for run in 1..=2 {
        assert_eq!(send(post(address, "/api"), "read").await.body(), &reply);
        assert_eq!(runs.count(), run);
    }
    let write = || send(post(address, "/api").header("idempotency-key", "k"), "write");
    assert_eq!(write().await.body(), &reply);
    let retry = write().await;
    match (runs.count(), code(&retry)) {
        (3, None) if is_replay(&retry) && retry.body() == &reply => "replayed",
        (3, Some("in-doubt")) => "in doubt",
        (4, None) => "runs",
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_graphql_error_is_no_success() {
    for (reply, expected) in [
        (r#"{"data":{"pay":1}}"#, "replayed"),
        (r#"{"data":{"pay":1},"errors":[]}"#, "replayed"),
        (r#"{"errors":[{"message":"no such field"}]}"#, "runs"),
        (r#"{"data":null,"errors":[{"message":"timeout"}]}"#, "in doubt"),
        (r#"{"data":{"pay":1,"ship":null},"errors":[{"message":"timeout"}]}"#, "in doubt"),
        ("<html>", "in doubt"),
    ] {
        assert_eq!(retry(graphql::judge, 200, JSON, reply.as_bytes()).await, expected, "{reply}");
    }
}

#[tokio::test]
async fn a_json_rpc_error_is_no_success() {
    for (reply, expected) in [
        (r#"{"id":1,"result":null}"#, "replayed"),
        (r#"[{"id":1,"result":1},{"id":2,"result":2}]"#, "replayed"),
        ("", "replayed"),
        (r#"{"id":1,"error":{"code":-32602}}"#, "runs"),
        (r#"{"id":1,"error":{"code":-32603}}"#, "in doubt"),
        (r#"[{"id":1,"result":1},{"id":2,"error":{"code":-32602}}]"#, "in doubt"),
    ] {
        assert_eq!(retry(json_rpc::judge, 200, JSON, reply.as_bytes()).await, expected, "{reply}");
    }
}

#[tokio::test]
async fn a_connect_error_is_no_success() {
    let stream = "application/connect+proto";
    for (status, media_type, reply, expected) in [
        (200, "application/proto", &b"\x08\x01"[..], "replayed"),
        (409, JSON, br#"{"code":"aborted"}"#, "runs"),
        (500, JSON, br#"{"code":"internal"}"#, "in doubt"),
        (200, stream, b"\0\0\0\0\x02\x02\x01\x02\0\0\0\x02{}", "replayed"),
        (200, stream, b"\0\0\0\0\0\x02\0\0\0\x1d{\"error\":{\"code\":\"internal\"}}", "in doubt"),
        (200, stream, b"\0\0\0\0\x09cut off", "in doubt"),
    ] {
        assert_eq!(retry(connect::judge, status, media_type, reply).await, expected, "{reply:?}");
    }
}
