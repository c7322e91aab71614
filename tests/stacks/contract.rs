//! `docs/http-contract.md` says what the layers really answer.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::{Router, routing};
use futures_util::stream;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_once::store::MemoryStore;
use tower_once::{Identity, LockLayer, OnDuplicate, OnceLayer, RejectionKind, Scope};

use crate::faulty::Faulty;
use crate::support::{code, header, once};

const CONTRACT: &str = include_str!("../../docs/http-contract.md");
const MINUTE: Duration = Duration::from_mins(1);

/// Brings about the refusal with this code.
async fn provoke(code: &str, media_type: &str) -> Result<Response<Body>, Infallible> {
    let routes = Router::new()
        .route("/ok", routing::post(async || ()))
        .route("/slow", routing::post(|| sleep(MINUTE)))
        .route("/broken", routing::post(async || StatusCode::INTERNAL_SERVER_ERROR));
    let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).cooldown(MINUTE);
    let down = Faulty::memory();
    down.set_down(true);
    let app = match code {
        "token-invalid" => routes.layer(once().identity(Identity::Token).build().unwrap()),
        "scope-missing" => {
            routes.layer(OnceLayer::builder(down, Scope::header("x-user")).build().unwrap())
        }
        "store-unavailable" => {
            routes.layer(OnceLayer::builder(down, Scope::shared()).build().unwrap())
        }
        "duplicate" => routes.layer(once().on_duplicate(OnDuplicate::Reject).build().unwrap()),
        "busy" | "cooling-down" => routes.layer(lock.build().unwrap()),
        "misconfigured" => routes.layer(once().build().unwrap()).layer(once().build().unwrap()),
        _ => routes.layer(once().identity(Identity::Key).max_request_body(8).build().unwrap()),
    };
    let path = match code {
        "in-flight" | "busy" => "/slow",
        "in-doubt" => "/broken",
        _ => "/ok",
    };
    let send = |body| {
        let request = Request::post(path).header("content-type", media_type);
        let request = match code {
            "key-missing" => request,
            "key-invalid" => request.header("idempotency-key", "k".repeat(256)),
            _ => request.header("idempotency-key", "k"),
        };
        app.clone().oneshot(request.body(body).unwrap())
    };
    let _first = timeout(MINUTE / 2, send(Body::empty())).await;
    send(match code {
        "key-reused" => "other".into(),
        "body-too-large" => "more than eight".into(),
        "body-unreadable" => {
            Body::from_stream(stream::iter([Err::<&str, _>(io::Error::other(""))]))
        }
        _ => Body::empty(),
    })
    .await
}

#[tokio::test(start_paused = true)]
async fn every_refusal_is_as_the_table_says() {
    let section = CONTRACT.split("\n## ").find(|text| text.starts_with("Refusals")).unwrap();
    let rows: Vec<Vec<_>> = (section.lines().filter(|line| line.starts_with("| `")))
        .map(|row| row.split('|').skip(1).map(|cell| cell.trim_matches([' ', '`'])).collect())
        .collect();
    assert_eq!(rows.len(), 15);
    for row in rows {
        let (name, status, grpc_status, advice) = (row[0], row[1], row[2], row[4]);
        assert!(CONTRACT.contains(&format!("- {name}\n")), "{name} is not in the OpenAPI fragment");
        if name == RejectionKind::CommitRefused.code() {
            continue; // It takes a database, so `tests/sql` brings it about.
        }

        let response = provoke(name, "text/plain").await.unwrap();
        assert_eq!((code(&response), response.status().as_str()), (Some(name), status));
        assert_eq!(header(&response, "content-type"), Some("application/problem+json"));
        assert_eq!(header(&response, "retry-after").is_some(), advice.contains("Retry-After"));
        assert_eq!(header(&response, "www-authenticate"), (status == "401").then_some("Bearer"));
        let body = response.into_body().collect().await.unwrap().to_bytes();
        let problem: Value = serde_json::from_slice(&body).unwrap();
        assert_eq!(problem["code"], name);
        assert_eq!(problem["error"], json!({"code": name, "message": problem["detail"]}));
        assert_eq!(problem["retryable"], advice.contains("Retry-After"));
        assert_eq!(problem["status"].to_string(), status);
        assert!(problem["title"].is_string() && problem["detail"].is_string());
        assert_eq!(problem["record_id"].is_string(), name == "in-doubt");
        assert_eq!(problem["first_status"].is_u64(), name == "duplicate");

        for media_type in ["", "+proto", "-web+proto", "-web-text"] {
            let media_type = format!("application/grpc{media_type}");
            let response = provoke(name, &media_type).await.unwrap();
            assert_eq!((code(&response), response.status()), (Some(name), StatusCode::OK));
            assert_eq!(header(&response, "content-type"), Some(&*media_type));
            let sent = tonic::Status::from_header_map(response.headers()).unwrap().code();
            assert_eq!(format!("{sent:?}").to_uppercase(), grpc_status.replace('_', ""), "{name}");
        }
    }
}
