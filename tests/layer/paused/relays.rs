//! Responses whose status is not the whole truth, and layers in an order that is not advised.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use http::{Response, StatusCode};
use tower_once::LockLayer;
use tower_once::store::MemoryStore;

use crate::kit::{Handler, keyed, once, users};

/// What becomes of the retry of a request that `respond` has answered.
async fn retry_after(
    respond: impl Fn() -> Response<Body> + Clone + Send + Sync + 'static,
) -> String {
    let handler = Handler::default();
    let counted = handler.clone();
    let call = move || async move {
        counted.count(None);
        respond()
    };
    let app = Router::new().fallback(call).layer(once().build().unwrap());
    keyed().send(&app).await;
    let retry = keyed().send(&app).await;
    match (handler.runs(), retry.headers.contains_key("idempotent-replayed")) {
        (1, true) => "replayed".to_owned(),
        (1, false) => retry.summary(),
        _ => "runs".to_owned(),
    }
}

#[tokio::test]
async fn a_relayed_refusal_is_judged_by_its_code_whatever_status_it_was_given() {
    for (status, code, invites_retry, expected) in [
        (503, "in-doubt", true, "500 in-doubt"),
        (400, "in-doubt", false, "500 in-doubt"),
        (409, "in-doubt", true, "500 in-doubt"),
        (200, "in-doubt", false, "500 in-doubt"),
        (202, "in-flight", true, "500 in-doubt"),
        (409, "in-flight", true, "runs"),
        (503, "store-unavailable", true, "500 in-doubt"),
        (409, "duplicate", false, "replayed"),
        (303, "duplicate", false, "replayed"),
    ] {
        let relay = move || {
            let mut head = Response::builder().status(status).header("once-code", code);
            if invites_retry {
                head = head.header("retry-after", "1");
            }
            head.body(Body::empty()).unwrap()
        };
        assert_eq!(retry_after(relay).await, expected, "{status} {code}");
    }
}

#[tokio::test]
async fn a_grpc_web_status_inside_the_body_counts() {
    let binary: [(&[u8], _); 12] = [
        (b"\0\0\0\0\x02hi\x80\0\0\0\x0fgrpc-status:0\r\n", "replayed"),
        (b"\0\0\0\0\x02hi\x80\0\0\0\x10grpc-status:14\r\n", "500 in-doubt"),
        (b"\x80\0\0\0\x16a:b\r\nGrpc-Status: 13\r\n", "500 in-doubt"),
        (b"\x80\0\0\0\x10grpc-status:14\r\n", "500 in-doubt"),
        (b"\x80\0\0\0\x10grpc-status:10\r\n", "runs"),
        // A message that looks like trailers is still a message.
        (
            b"\0\0\0\0\x15\x80\0\0\0\x10grpc-status:10\r\n\x80\0\0\0\x0fgrpc-status:0\r\n",
            "replayed",
        ),
        // Trailers that are absent, cut off, compressed or without a status prove no success.
        (b"", "500 in-doubt"),
        (b"\0\0\0\0\x02hi", "500 in-doubt"),
        (b"\0\0\0\0\x02hi\x80\0\0\0\x20grpc-status:0\r\n", "500 in-doubt"),
        (b"\0\0\0\0\x02hi\x81\0\0\0\x04\x1f\x8b\x08\0", "500 in-doubt"),
        (b"\0\0\0\0\x02hi\x80\0\0\0\x05a:b\r\n", "500 in-doubt"),
        (b"\0\0\0\0\x02hi\x80\0\0\0\x10grpc-status:ok\r\n", "500 in-doubt"),
    ];
    let text: [(&[u8], _); 5] = [
        (b"AAAAAAJoaQ==gAAAAA9ncnBjLXN0YXR1czowDQo=", "replayed"),
        (b"AAAAAAJoaQ==gAAAABBncnBjLXN0YXR1czoxNA0K", "500 in-doubt"),
        (b"gAAAABBncnBjLXN0YXR1czoxNA0K", "500 in-doubt"),
        (b"gAAAABBncnBjLXN0YXR1czoxMA0K", "runs"),
        (b"AAAAAAJoaQ==not base64 at all!", "500 in-doubt"),
    ];
    for (form, cases) in [("web+proto", &binary[..]), ("web-text", &text[..])] {
        for &(body, expected) in cases {
            for size in [1, 3, 7, 100] {
                let respond = move || {
                    let chunks = body.chunks(size).map(Bytes::from_static).map(Ok::<_, Infallible>);
                    Response::builder()
                        .header("content-type", format!("application/grpc-{form}"))
                        .body(Body::from_stream(futures_util::stream::iter(chunks)))
                        .unwrap()
                };
                assert_eq!(retry_after(respond).await, expected, "{body:?} in chunks of {size}");
            }
        }
    }
}

#[tokio::test]
async fn a_lock_outside_runs_nothing_twice() {
    let handler = Handler::default();
    let lock = LockLayer::builder(MemoryStore::new(), users()).build().unwrap();
    let app = handler.behind(once()).layer(lock);
    let first = keyed().doing("hold").spawn(&app);
    handler.has_started(1).await;
    assert_eq!(keyed().send(&app).await, "409 busy");
    handler.release();
    assert_eq!(first.await.unwrap().status, StatusCode::CREATED);
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
}

#[tokio::test]
async fn a_relayed_in_flight_frees_the_key_for_the_same_payload_only() {
    let handler = Handler::default();
    let counted = handler.clone();
    let relay = move || async move {
        counted.count(None);
        (StatusCode::CONFLICT, [("once-code", "in-flight"), ("retry-after", "1")])
    };
    let app = Router::new().fallback(relay).layer(once().build().unwrap());
    for (cents, status, runs) in [("100", 409, 1), ("101", 422, 1), ("100", 409, 2)] {
        let reply = keyed().json(cents).send(&app).await;
        assert_eq!((reply.status.as_u16(), handler.runs()), (status, runs), "{cents}");
    }
}

#[tokio::test]
async fn a_stated_unknown_holds_although_the_body_breaks() {
    let handler = Handler::default();
    let counted = handler.clone();
    let call = move |_: tower_once::Steps| async move {
        counted.count(None);
        let broken = futures_util::stream::iter([Err::<Bytes, _>("broken")]);
        (tower_once::Outcome::Unknown, Body::from_stream(broken))
    };
    let app = Router::new().fallback(call).layer(once().resumable().build().unwrap());
    for _ in 0..2 {
        assert_eq!(keyed().send(&app).await, "500 in-doubt");
    }
    assert_eq!(handler.runs(), 1);
}
