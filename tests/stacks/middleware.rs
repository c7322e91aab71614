//! tower-http's layers, outside and inside ours. Each claim in `docs/stacks.md` has a test here.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::IntoResponse;
use axum::{Router, routing};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use http::{HeaderName, HeaderValue, Method, StatusCode, request};
use tower::ServiceBuilder;
use tower_http::catch_panic::CatchPanicLayer;
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::decompression::RequestDecompressionLayer;
use tower_http::timeout::TimeoutLayer;
use tower_http::trace::TraceLayer;
use tower_once::OnceLayer;

use crate::support::{Gate, Runs, code, header, is_replay, once, post, send, serve, try_send};

/// Long enough for the compression layer to bother.
const ORDER: &str = "two teas, a coffee, and whatever cake is left from this morning";
const SHOP: &str = "https://shop.example";
const ADMIN: &str = "https://admin.example";
/// Only handlers that are held up meet it.
const DEADLINE: Duration = Duration::from_millis(500);

struct Shop {
    runs: Runs,
    finished: Runs,
    gate: Gate,
    once: OnceLayer,
}

impl Shop {
    fn new() -> Self {
        let once = once().max_request_body(4096).build().unwrap();
        Self { runs: Runs::default(), finished: Runs::default(), gate: Gate::default(), once }
    }

    /// Echoes the body. `/slow` waits for the gate first, and `/panic` panics.
    fn routes(&self) -> Router {
        let (runs, finished, gate) = (self.runs.clone(), self.finished.clone(), self.gate.clone());
        let handler = async move |uri: http::Uri, body: String| {
            runs.add();
            match uri.path() {
                "/slow" => gate.passed().await,
                "/panic" => panic!("the handler broke"),
                _ => {}
            }
            finished.add();
            body
        };
        Router::new().route("/{any}", routing::post(handler))
    }

    async fn outside(&self, wrap: impl FnOnce(Router) -> Router) -> SocketAddr {
        serve(wrap(self.routes().layer(self.once.clone()))).await
    }

    async fn inside(&self, wrap: impl FnOnce(Router) -> Router) -> SocketAddr {
        serve(wrap(self.routes()).layer(self.once.clone())).await
    }
}

fn keyed(address: SocketAddr, path: &str) -> request::Builder {
    post(address, path).header("idempotency-key", "k")
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn gunzip(bytes: &[u8]) -> String {
    let mut text = String::new();
    GzDecoder::new(bytes).read_to_string(&mut text).unwrap();
    text
}

fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin([SHOP, ADMIN].map(HeaderValue::from_static))
        .allow_methods([Method::POST])
        .allow_headers(["content-type", "idempotency-key"].map(HeaderName::from_static))
        .expose_headers(
            ["idempotent-replayed", "once-code", "retry-after"].map(HeaderName::from_static),
        )
}

#[tokio::test]
async fn the_documented_order_works_as_a_whole() {
    let shop = Shop::new();
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new_for_http())
        .layer(cors())
        .layer(CatchPanicLayer::new())
        .layer(CompressionLayer::new())
        .layer(RequestDecompressionLayer::new())
        .layer(TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, 60 * DEADLINE))
        .layer(shop.once.clone());
    let address = serve(shop.routes().layer(stack)).await;

    let preflight = post(address, "/order").method(Method::OPTIONS).header("origin", SHOP);
    let preflight = send(preflight.header("access-control-request-method", "POST"), "").await;
    assert!(
        header(&preflight, "access-control-allow-headers").unwrap().contains("idempotency-key")
    );

    let zipped = keyed(address, "/order")
        .header("content-encoding", "gzip")
        .header("accept-encoding", "gzip");
    assert_eq!(gunzip(send(zipped, gzip(ORDER)).await.body()), ORDER);
    let retry = send(keyed(address, "/order").header("origin", SHOP), ORDER).await;
    assert_eq!((retry.body().as_ref(), is_replay(&retry)), (ORDER.as_bytes(), true));
    assert!(header(&retry, "access-control-expose-headers").unwrap().contains("once-code"));
    assert_eq!(shop.runs.count(), 1);
}

#[tokio::test]
async fn compression_outside_gives_each_duplicate_what_it_accepts() {
    let shop = Shop::new();
    let address = shop.outside(|app| app.layer(CompressionLayer::new())).await;
    let zipped = || keyed(address, "/order").header("accept-encoding", "gzip");
    assert_eq!(gunzip(send(zipped(), ORDER).await.body()), ORDER);
    assert_eq!(send(keyed(address, "/order"), ORDER).await.body(), ORDER);
    assert_eq!(gunzip(send(zipped(), ORDER).await.body()), ORDER);
    assert_eq!(shop.runs.count(), 1);
}

#[tokio::test]
async fn compression_inside_refuses_a_duplicate_that_cannot_read_the_reply() {
    let shop = Shop::new();
    let address = shop.inside(|app| app.layer(CompressionLayer::new())).await;
    let zipped = || keyed(address, "/order").header("accept-encoding", "br, gzip;q=0.5");
    assert_eq!(gunzip(send(zipped(), ORDER).await.body()), ORDER);
    assert_eq!(code(&send(keyed(address, "/order"), ORDER).await), Some("duplicate"));
    assert_eq!(gunzip(send(zipped(), ORDER).await.body()), ORDER);
    assert_eq!(shop.runs.count(), 1);
}

#[tokio::test]
async fn decompression_outside_compares_and_limits_what_the_handler_reads() {
    let shop = Shop::new();
    let address = shop.outside(|app| app.layer(RequestDecompressionLayer::new())).await;
    let zipped = || post(address, "/order").header("content-encoding", "gzip");
    assert_eq!(send(zipped(), gzip(ORDER)).await.body(), ORDER);
    assert_eq!(code(&send(post(address, "/order"), ORDER).await), Some("duplicate"));
    assert_eq!(code(&send(zipped(), gzip(&ORDER.repeat(100))).await), Some("body-too-large"));
    assert_eq!(code(&send(zipped(), "not gzip at all").await), Some("body-unreadable"));
    assert_eq!(shop.runs.count(), 1);
}

#[tokio::test]
async fn decompression_inside_takes_another_encoding_for_another_payload() {
    let shop = Shop::new();
    let address = shop.inside(|app| app.layer(RequestDecompressionLayer::new())).await;
    send(keyed(address, "/order").header("content-encoding", "gzip"), gzip(ORDER)).await;
    assert_eq!(code(&send(keyed(address, "/order"), ORDER).await), Some("key-reused"));
    assert_eq!(shop.runs.count(), 1);

    let zipped = || post(address, "/order").header("content-encoding", "gzip");
    send(zipped(), gzip(ORDER)).await;
    send(post(address, "/order"), ORDER).await;
    assert_eq!(shop.runs.count(), 3, "with no key, both run");
    assert_eq!(send(zipped(), gzip(&ORDER.repeat(100))).await.status(), 200);
}

fn timeout(status: StatusCode) -> impl FnOnce(Router) -> Router {
    move |app| app.layer(TimeoutLayer::with_status_code(status, DEADLINE))
}

#[tokio::test]
async fn timeout_outside_lets_the_handler_finish_for_the_retry() {
    let shop = Shop::new();
    let address = shop.outside(timeout(StatusCode::SERVICE_UNAVAILABLE)).await;
    assert_eq!(send(keyed(address, "/slow"), ORDER).await.status(), 503);
    assert_eq!(code(&send(keyed(address, "/slow"), ORDER).await), Some("in-flight"));
    shop.gate.open();
    shop.once.drain().await;
    assert_eq!(send(keyed(address, "/slow"), ORDER).await.body(), ORDER);
    assert_eq!((shop.runs.count(), shop.finished.count()), (1, 1));
}

#[tokio::test]
async fn timeout_inside_cuts_the_handler_off_and_leaves_doubt() {
    for status in
        [StatusCode::REQUEST_TIMEOUT, StatusCode::SERVICE_UNAVAILABLE, StatusCode::GATEWAY_TIMEOUT]
    {
        let shop = Shop::new();
        let address = shop.inside(timeout(status)).await;
        assert_eq!(send(keyed(address, "/slow"), ORDER).await.status(), status);
        shop.gate.open();
        assert_eq!(code(&send(keyed(address, "/slow"), ORDER).await), Some("in-doubt"));
        assert_eq!((shop.runs.count(), shop.finished.count()), (1, 0));
    }
}

#[tokio::test]
async fn trace_sees_replays_and_refusals_only_from_outside() {
    for (is_outside, expected) in [(true, 3), (false, 1)] {
        let (shop, traced) = (Shop::new(), Runs::default());
        let counter = traced.clone();
        let trace = TraceLayer::new_for_http().on_request(move |_: &Request, _: &tracing::Span| {
            counter.add();
        });
        let wrap = |app: Router| app.layer(trace);
        let address = if is_outside { shop.outside(wrap).await } else { shop.inside(wrap).await };
        for body in [ORDER, ORDER, "something else"] {
            send(keyed(address, "/order"), body).await;
        }
        assert_eq!((traced.count(), shop.runs.count()), (expected, 1));
    }
}

#[tokio::test]
async fn cors_fits_replays_and_refusals_only_from_outside() {
    for (is_outside, on_replay, on_refusal) in
        [(true, Some(ADMIN), Some(ADMIN)), (false, Some(SHOP), None)]
    {
        let shop = Shop::new();
        let wrap = |app: Router| app.layer(cors());
        let address = if is_outside { shop.outside(wrap).await } else { shop.inside(wrap).await };
        let from = |origin| keyed(address, "/order").header("origin", origin);
        send(from(SHOP), ORDER).await;
        let (replay, refusal) = (send(from(ADMIN), ORDER).await, send(from(ADMIN), "other").await);
        assert_eq!((is_replay(&replay), code(&refusal)), (true, Some("key-reused")));
        assert_eq!(header(&replay, "access-control-allow-origin"), on_replay);
        assert_eq!(header(&refusal, "access-control-allow-origin"), on_refusal);
        assert_eq!(shop.runs.count(), 1);
    }
}

#[tokio::test]
async fn a_panic_leaves_doubt_wherever_it_is_caught() {
    let shops = [Shop::new(), Shop::new(), Shop::new()];
    let catch = |app: Router| app.layer(CatchPanicLayer::new());
    let servers = [
        (shops[0].outside(catch).await, Some(500)),
        (shops[1].inside(catch).await, Some(500)),
        (shops[2].outside(|app| app).await, None),
    ];
    for (shop, (address, status)) in shops.iter().zip(servers) {
        let first = try_send(keyed(address, "/panic"), ORDER).await;
        assert_eq!(first.ok().map(|response| response.status().as_u16()), status);
        assert_eq!(code(&send(keyed(address, "/panic"), ORDER).await), Some("in-doubt"));
        assert_eq!(shop.runs.count(), 1);
    }
}

#[tokio::test]
async fn a_panic_answered_as_503_leaves_doubt_too() {
    for is_outside in [true, false] {
        let shop = Shop::new();
        let catch = CatchPanicLayer::custom(|_| StatusCode::SERVICE_UNAVAILABLE.into_response());
        let wrap = |app: Router| app.layer(catch);
        let address = if is_outside { shop.outside(wrap).await } else { shop.inside(wrap).await };
        assert_eq!(send(keyed(address, "/panic"), ORDER).await.status(), 503);
        assert_eq!(code(&send(keyed(address, "/panic"), ORDER).await), Some("in-doubt"));
        assert_eq!(shop.runs.count(), 1);
    }
}

#[tokio::test]
async fn authentication_guards_replays_only_from_outside() {
    for (is_outside, status) in [(true, 401), (false, 200)] {
        let shop = Shop::new();
        let check = from_fn(async |request: Request, next: Next| {
            match request.headers().contains_key("authorization") {
                true => next.run(request).await,
                false => StatusCode::UNAUTHORIZED.into_response(),
            }
        });
        let wrap = |app: Router| app.layer(check);
        let address = if is_outside { shop.outside(wrap).await } else { shop.inside(wrap).await };
        send(keyed(address, "/order").header("authorization", "yes"), ORDER).await;
        assert_eq!(send(keyed(address, "/order"), ORDER).await.status(), status);
        assert_eq!(shop.runs.count(), 1);
    }
}
