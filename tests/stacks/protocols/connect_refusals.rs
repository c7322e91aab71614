//! Connect clients get the layers' refusals as Connect errors.

use std::time::Duration;

use axum::{Router, routing};
use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use serde_json::{Value, json};
use tower_once::store::MemoryStore;
use tower_once::{Attempt, LockLayer, Protocol, Scope};

use crate::support::{Gate, Runs, code, header, once, post, send, serve};

const STREAM: &str = "application/connect+json";

/// Reads an error as a Connect client does.
fn connect_error(response: &Response<Bytes>, media_type: &str) -> Value {
    if media_type != STREAM {
        assert_eq!(header(response, "content-type"), Some("application/json"));
        return serde_json::from_slice(response.body()).unwrap();
    }
    assert_eq!(header(response, "content-type"), Some(STREAM));
    let ([flags, length @ ..], end) = response.body().split_first_chunk::<5>().unwrap();
    assert_eq!((*flags, u32::from_be_bytes(*length) as usize), (2, end.len()));
    let end: Value = serde_json::from_slice(end).unwrap();
    assert_eq!(end["metadata"], json!({ "once-code": [code(response)] }));
    end["error"].clone()
}

#[tokio::test]
async fn a_refusal_is_a_connect_error() {
    for media_type in ["application/proto", "application/json", STREAM] {
        let (gate, runs) = (Gate::default(), Runs::default());
        let (held, counter) = (gate.clone(), runs.clone());
        let slow = routing::post(async move || {
            counter.add();
            held.passed().await;
        });
        let lock = LockLayer::builder(MemoryStore::new(), Scope::shared());
        let lock = lock.cooldown(Duration::from_mins(5)).protocol(Protocol::Connect).build();
        let app = Router::new()
            .route("/slow", slow)
            .route("/broken", routing::post(async || StatusCode::INTERNAL_SERVER_ERROR))
            .route("/write", routing::post(async |_: Attempt| ()))
            .route("/locked", routing::post(async || ()).layer(lock.unwrap()))
            .layer(once().protocol(Protocol::Connect).build().unwrap());
        let address = serve(app).await;
        let keyless = |path| post(address, path).header("content-type", media_type);
        let keyed = |path| keyless(path).header("idempotency-key", "k");
        let first = tokio::spawn(send(keyed("/slow"), ""));
        runs.reach(1).await;
        send(keyed("/broken"), "").await;
        send(keyless("/locked"), "").await;

        let bad_key = keyless("/slow").header("idempotency-key", "\"");
        for (request, body, ours, theirs, status) in [
            (keyed("/slow"), "", "in-flight", "aborted", 409),
            (keyed("/slow"), "other", "key-reused", "failed_precondition", 400),
            (bad_key, "", "key-invalid", "invalid_argument", 400),
            (keyed("/broken"), "", "in-doubt", "unknown", 500),
            (keyed("/locked"), "", "cooling-down", "resource_exhausted", 429),
            // This one is an extractor's, in a request that the layer has let pass.
            (keyless("/write"), "", "key-missing", "invalid_argument", 400),
        ] {
            let response = send(request, body).await;
            let error = connect_error(&response, media_type);
            assert_eq!((code(&response), &error["code"]), (Some(ours), &json!(theirs)));
            assert!(error["message"].as_str().unwrap().starts_with(&format!("{ours}: ")));
            assert_eq!(response.status(), if media_type == STREAM { 200 } else { status });
            assert_eq!(header(&response, "once-record-id").is_some(), ours == "in-doubt");
            let invites_retry = matches!(ours, "in-flight" | "cooling-down");
            assert_eq!(header(&response, "retry-after").is_some(), invites_retry);
        }
        gate.open();
        first.await.unwrap();
        assert_eq!(runs.count(), 1);
    }
}

#[tokio::test]
async fn a_grpc_call_to_the_same_route_keeps_its_own_form() {
    let app = Router::new().route("/", routing::post(async || ()));
    let address = serve(app.layer(once().protocol(Protocol::Connect).build().unwrap())).await;
    let request = post(address, "/").header("content-type", "application/grpc-web+proto");
    let response = send(request.header("idempotency-key", "\""), "").await;
    assert_eq!(header(&response, "grpc-status"), Some("3"));
}

#[tokio::test]
async fn the_handler_of_a_guarded_stream_is_asked_not_to_compress() {
    let echo = async |headers: HeaderMap| headers["connect-accept-encoding"].as_bytes().to_vec();
    let app = Router::new().route("/", routing::post(echo));
    let address = serve(app.layer(once().protocol(Protocol::Connect).build().unwrap())).await;
    let request = || {
        post(address, "/").header("content-type", STREAM).header("connect-accept-encoding", "gzip")
    };
    assert_eq!(send(request(), "").await.body(), "gzip");
    assert_eq!(send(request().header("idempotency-key", "k"), "").await.body(), "identity");
}
