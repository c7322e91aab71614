//! The handler and the requests that every benchmark of the layer uses.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::routing::post;
use axum::{Json, Router};
use serde::{Deserialize, Serialize};

pub const ORDER: &str = r#"{"item":"green-tea-500g","count":2,"cents":129900}"#;
const NOTE: &str = "Thank you for your order. It leaves our warehouse within two working days, and \
                    we will write to you as soon as it is with a driver";
const _: () = assert!(ORDER.len() == 50);

static RUNS: AtomicU64 = AtomicU64::new(0);
static KEYS: AtomicU64 = AtomicU64::new(0);

#[derive(Deserialize, Serialize)]
struct Order {
    item: String,
    count: u32,
    cents: u64,
}

/// 200 bytes as JSON.
#[derive(Serialize)]
struct Receipt {
    order: Order,
    note: &'static str,
}

async fn place(Json(order): Json<Order>) -> (StatusCode, Json<Receipt>) {
    RUNS.fetch_add(1, Relaxed);
    (StatusCode::CREATED, Json(Receipt { order, note: NOTE }))
}

/// PUT without a key is a request that a layer lets pass.
pub fn shop() -> Router {
    Router::new().route("/orders", post(place).put(place))
}

/// How often the handler has run in this process.
pub fn runs() -> u64 {
    RUNS.load(Relaxed)
}

/// A number that no earlier call has returned.
pub fn fresh() -> u64 {
    KEYS.fetch_add(1, Relaxed)
}

/// As long as a UUID.
pub fn key(number: u64) -> String {
    format!("0b9e4c1a-7f3d-4e62-{number:017x}")
}

/// A POST with this key, or else a PUT with none.
pub fn request(key: Option<HeaderValue>) -> Request {
    let mut request = Request::new(Body::from(ORDER));
    *request.method_mut() = if key.is_some() { Method::POST } else { Method::PUT };
    *request.uri_mut() = Uri::from_static("/orders");
    let headers = request.headers_mut();
    headers.insert("content-type", HeaderValue::from_static("application/json"));
    headers.insert("x-user", HeaderValue::from_static("user-1042"));
    if let Some(key) = key {
        headers.insert("idempotency-key", key);
    }
    request
}

pub fn keyed(number: u64) -> Request {
    request(Some(key(number).try_into().expect("a key is ASCII")))
}

/// Sends the request in process, and reads the whole response.
pub async fn send<S, B>(app: &mut S, request: Request)
where
    S: tower::Service<Request, Response = axum::http::Response<B>, Error: std::fmt::Debug>,
    B: axum::body::HttpBody<Error: std::fmt::Debug>,
{
    use http_body_util::BodyExt;
    use tower::ServiceExt;

    let response = app.ready().await.unwrap().call(request).await.unwrap();
    assert_eq!(response.status(), StatusCode::CREATED);
    let mut body = std::pin::pin!(response.into_body());
    let mut length = 0;
    while let Some(frame) = body.frame().await {
        length += frame.unwrap().data_ref().map_or(0, bytes::Buf::remaining);
    }
    assert_eq!(length, 200);
}
