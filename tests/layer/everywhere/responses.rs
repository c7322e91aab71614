//! What is stored of a response, and what the first client gets.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::response::Response;
use axum::routing::post;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;

use crate::kit::{Handler, Reply, Server, Stores, keyed};

/// Serves what `respond` makes, and counts it as a run of the returned handler.
async fn serve(stores: &Stores, respond: fn(Handler) -> Response) -> (Handler, Server) {
    let handler = Handler::default();
    let counted = handler.clone();
    let route = post(move || async move {
        counted.count(None);
        respond(counted)
    });
    let layer = stores.once(0).max_response_body(100_000).build().unwrap();
    (handler, Server::start(Router::new().fallback_service(route).layer(layer)).await)
}

pub async fn an_oversized_response_arrives_whole_and_is_not_replayed(stores: Stores) {
    let at_once = |_| Response::new(Body::from(vec![7; 1_000_000]));
    let in_chunks = |_| {
        let chunks = stream::repeat(Ok::<_, Infallible>(Bytes::from(vec![7; 1000]))).take(1000);
        Response::new(Body::from_stream(chunks))
    };
    for (key, respond) in [("whole", at_once as fn(Handler) -> Response), ("chunks", in_chunks)] {
        let (handler, server) = serve(&stores, respond).await;
        assert!(server.send(&keyed().key(key)).await.body == vec![7; 1_000_000]);
        let retry = server.send(&keyed().key(key)).await;
        assert_eq!(retry, "409 duplicate");
        assert_eq!(retry.problem()["first_status"], 200);
        assert_eq!(handler.runs(), 1);
    }
}

pub async fn a_stream_arrives_as_it_is_made_and_replays_whole(stores: Stores) {
    let (handler, server) = serve(&stores, |handler| {
        let second = stream::once(async move {
            handler.held().await;
            "second"
        });
        Response::new(Body::from_stream(
            stream::iter(["first "]).chain(second).map(Ok::<_, Infallible>),
        ))
    })
    .await;
    let mut response = server.open(&keyed()).await;
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "first ");
    assert_eq!(server.send(&keyed()).await, "409 in-flight");
    handler.release();
    assert_eq!(Reply::read(response).await, "200 second");
    assert_eq!(server.send(&keyed()).await, "200 first second again");
    assert_eq!(handler.runs(), 1);
}

pub async fn headers_and_trailers_replay_intact(stores: Stores) {
    let (handler, server) = serve(&stores, |_| {
        let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), HeaderValue::from(42))]);
        let chunks = Body::from_stream(stream::iter([Ok::<_, Infallible>("receipt")]));
        let body = chunks.with_trailers(async { Some(Ok(trailers)) });
        Response::builder()
            .header("link", "</a>")
            .header("x-name", &b"Jos\xe9"[..])
            .header("link", "</b>")
            .header("trailer", "x-sum")
            .header("set-cookie", "session=secret")
            .header("date", "Mon, 01 Jan 2001 00:00:00 GMT")
            .header("connection", "X-Hop")
            .header("x-hop", "1")
            .body(Body::new(body))
            .unwrap()
    })
    .await;
    let submit = keyed().header("te", "trailers");
    let (first, replay) = (server.send(&submit).await, server.send(&submit).await);
    assert_eq!(first, "200 receipt");
    assert_eq!(replay, "200 receipt again");
    for reply in [&first, &replay] {
        assert_eq!(Vec::from_iter(reply.headers.get_all("link")), ["</a>", "</b>"]);
        assert_eq!(reply.headers["x-name"].as_bytes(), b"Jos\xe9");
        assert_eq!(reply.trailers.as_ref().unwrap()["x-sum"], "42");
    }
    for name in ["set-cookie", "date", "x-hop"] {
        assert_ne!(Some(&first.headers[name]), replay.headers.get(name), "{name} was replayed");
    }
    assert_eq!(handler.runs(), 1);
}
