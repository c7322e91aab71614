//! One set-up for a shop's whole router, against each mistake that the defaults invite there.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::post;
use axum::{Json, Router};
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use tower::ServiceExt;
use tower_http::cors::CorsLayer;
use tower_once::store::{MemoryStore, Store};
use tower_once::{ConfigError, Identity, OnceLayer, Scope};

use crate::support::{self, Runs, code, header, is_replay, send, serve};

fn router(store: impl Store, shop: Shop) -> Result<Router, ConfigError> {
    // The user's id outlives a session, so a retry after a new sign-in is still known.
    let once = OnceLayer::builder(store, Scope::extension(|user: &User| user.id))
        .identity(Identity::KeyIfPresent) // carts and searches send no key, and may repeat
        .final_refusals([402, 409, 410]) // after a 422, the client corrects the body
        .skip_path("/uploads") // too large to buffer
        .skip_path("/payments") // has a stricter layer of its own
        .build()?;
    let key_required = once.to_builder().identity(Identity::Key).build()?;
    let cors = CorsLayer::new()
        .allow_origin(HeaderValue::from_static("https://shop.example"))
        .allow_credentials(true)
        .allow_methods([Method::GET, Method::POST])
        .allow_headers(
            ["authorization", "content-type", "idempotency-key"].map(HeaderName::from_static),
        )
        .expose_headers(
            ["idempotent-replayed", "once-code", "retry-after"].map(HeaderName::from_static),
        );

    Ok(Router::new()
        .route("/cart", post(change_cart))
        .route("/search", post(search))
        .route("/orders", post(order))
        .route("/uploads", post(upload).layer(DefaultBodyLimit::max(10 << 20)))
        .route("/payments", post(pay).route_layer(key_required))
        .route_layer(once) // unlike `layer`, it leaves unknown paths alone
        .route_layer(from_fn_with_state(shop.clone(), authorize)) // outside, so replays are checked
        .route("/login", post(login)) // after the layers, so outside them
        .layer(cors)
        .with_state(shop))
}

#[derive(Clone)]
struct User {
    id: u64,
    is_allowed: bool,
}

#[derive(Clone, Default)]
struct Shop {
    sessions: Arc<Mutex<HashMap<String, User>>>,
    cart: Arc<Mutex<i32>>,
    runs: Runs,
}

#[derive(serde::Deserialize)]
struct Order {
    qty: u32,
}

async fn authorize(
    State(shop): State<Shop>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let session = request.headers().get("cookie").and_then(|cookie| cookie.to_str().ok());
    let user = session.and_then(|session| shop.sessions.lock().get(session).cloned());
    let user = user.ok_or(StatusCode::UNAUTHORIZED)?;
    if !user.is_allowed {
        return Err(StatusCode::FORBIDDEN);
    }
    request.extensions_mut().insert(user);
    Ok(next.run(request).await)
}

async fn login(State(shop): State<Shop>) -> String {
    let mut sessions = shop.sessions.lock();
    let session = format!("session={}", sessions.len());
    sessions.insert(session.clone(), User { id: 7, is_allowed: true });
    session
}

async fn change_cart(State(shop): State<Shop>, Json(change): Json<i32>) -> String {
    let mut items = shop.cart.lock();
    *items += change;
    items.to_string()
}

async fn search(State(shop): State<Shop>) -> (StatusCode, String) {
    let run = shop.runs.add();
    (if run == 1 { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }, run.to_string())
}

async fn order(State(shop): State<Shop>, Json(order): Json<Order>) -> StatusCode {
    shop.runs.add();
    if order.qty > 9 { StatusCode::CONFLICT } else { StatusCode::CREATED }
}

async fn upload(file: Bytes) -> String {
    file.len().to_string()
}

async fn pay(State(shop): State<Shop>, Json(status): Json<u16>) -> StatusCode {
    shop.runs.add();
    StatusCode::from_u16(status).unwrap()
}

struct Customer {
    address: SocketAddr,
    session: Bytes,
}

impl Customer {
    async fn of_a_new_shop() -> (Self, Shop) {
        let shop = Shop::default();
        let address = serve(router(MemoryStore::new(), shop.clone()).unwrap()).await;
        (Self::sign_in(address).await, shop)
    }

    async fn sign_in(address: SocketAddr) -> Self {
        let response = send(support::post(address, "/login"), "").await;
        assert_eq!(response.status(), 200);
        Self { address, session: response.into_body() }
    }

    async fn post(&self, path: &str, key: Option<&str>, json: &str) -> Response<Bytes> {
        let request = support::post(self.address, path)
            .header("cookie", &self.session[..])
            .header("origin", "https://shop.example")
            .header("content-type", "application/json");
        let request =
            key.iter().fold(request, |request, key| request.header("idempotency-key", *key));
        send(request, json.to_owned()).await
    }
}

#[tokio::test]
async fn a_cart_and_a_search_run_every_time() {
    let (ann, shop) = Customer::of_a_new_shop().await;
    for (change, items) in [("1", "1"), ("-1", "0"), ("1", "1")] {
        assert_eq!(ann.post("/cart", None, change).await.body(), items);
    }
    assert_eq!(*shop.cart.lock(), 1);
    for (status, results) in [(500, "1"), (200, "2"), (200, "3")] {
        let response = ann.post("/search", None, "\"tea\"").await;
        assert_eq!(
            (response.status().as_u16(), &response.body()[..]),
            (status, results.as_bytes())
        );
    }
}

#[tokio::test]
async fn signing_in_unknown_paths_and_large_uploads_are_left_alone() {
    let (ann, _) = Customer::of_a_new_shop().await;
    let keyed = |path| support::post(ann.address, path).header("idempotency-key", "k");
    assert_eq!(send(keyed("/login"), "").await.status(), 200);
    assert_eq!(send(keyed("/unknown"), "").await.status(), 404);
    assert_eq!(ann.post("/uploads", Some("k"), &"x".repeat(3_000_000)).await.body(), "3000000");
}

#[tokio::test]
async fn a_body_that_json_rejected_is_corrected_under_its_key() {
    let (ann, shop) = Customer::of_a_new_shop().await;
    let rejected = ann.post("/orders", Some("k"), r#"{"qty":"2"}"#).await;
    assert_eq!((rejected.status().as_u16(), code(&rejected)), (422, None));
    for (key, body, status) in [("k", r#"{"qty":2}"#, 201), ("sold out", r#"{"qty":10}"#, 409)] {
        for replayed in [false, true] {
            let response = ann.post("/orders", Some(key), body).await;
            assert_eq!((response.status().as_u16(), is_replay(&response)), (status, replayed));
        }
    }
    assert_eq!(shop.runs.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_payment_needs_a_key_and_a_late_retry_of_its_500_does_not_run() {
    let shop = Shop::default();
    let session = login(State(shop.clone())).await;
    let app = router(MemoryStore::new(), shop.clone()).unwrap();
    let pay = async |header| {
        let request = Request::post("/payments").header("cookie", &session).header(header, "k");
        let request = request.header("content-type", "application/json");
        app.clone().oneshot(request.body("500".to_owned()).unwrap()).await.unwrap()
    };
    assert_eq!(code(&pay("x-no-key").await), Some("key-missing"));
    assert_eq!(pay("idempotency-key").await.status(), 500);
    tokio::time::sleep(Duration::from_mins(10)).await;
    assert_eq!((code(&pay("idempotency-key").await), shop.runs.count()), (Some("in-doubt"), 1));
}

#[tokio::test]
async fn a_retry_is_known_in_a_new_session_and_refused_once_access_is_revoked() {
    let (ann, shop) = Customer::of_a_new_shop().await;
    assert_eq!(ann.post("/payments", Some("k"), "201").await.status(), 201);
    let renewed = Customer::sign_in(ann.address).await;
    assert_ne!(renewed.session, ann.session);
    assert!(is_replay(&renewed.post("/payments", Some("k"), "201").await));

    shop.sessions.lock().values_mut().for_each(|user| user.is_allowed = false);
    assert_eq!(renewed.post("/payments", Some("k"), "201").await.status(), 403);
    assert_eq!(shop.runs.count(), 1);
}

#[tokio::test]
async fn another_origin_can_send_credentials_and_read_refusals() {
    let (ann, _) = Customer::of_a_new_shop().await;
    let preflight = support::post(ann.address, "/payments")
        .method("OPTIONS")
        .header("origin", "https://shop.example")
        .header("access-control-request-method", "POST");
    let allowed = send(preflight, "").await;
    let headers = header(&allowed, "access-control-allow-headers");
    assert_eq!(headers, Some("authorization,content-type,idempotency-key"));
    let refusal = ann.post("/payments", None, "201").await;
    assert!(header(&refusal, "access-control-expose-headers").unwrap().contains("once-code"));
    for response in [allowed, refusal] {
        assert_eq!(header(&response, "access-control-allow-credentials"), Some("true"));
    }
}
