//! Response bodies that stream, stall, break off or are left unread.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_once::{OnceBuilder, OnceLayer};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, SECOND, keyed, once, users};

fn serve<S, R: IntoResponse>(
    layer: OnceBuilder<S>,
    respond: impl Fn() -> R + Clone + Send + Sync + 'static,
) -> (Handler, Router) {
    let handler = Handler::default();
    let counted = handler.clone();
    let route = move || async move {
        counted.count(None);
        respond().into_response()
    };
    (handler, Router::new().fallback(route).layer(layer.build().unwrap()))
}

/// One chunk a second.
fn slowly(chunks: &'static [&'static str]) -> impl Stream<Item = io::Result<&'static str>> + Send {
    stream::iter(chunks).then(|chunk| async move {
        sleep(SECOND).await;
        Ok(*chunk)
    })
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_stored_whether_its_client_leaves_or_stalls() {
    for leaves in [true, false] {
        let (handler, app) = serve(once(), || Body::from_stream(slowly(&["a", "b", "c"])));
        let unread = Some(keyed().open(&app).await).filter(|_| !leaves);
        sleep(4 * SECOND).await;
        assert_eq!(keyed().send(&app).await, "200 abc again");
        assert_eq!(handler.runs(), 1);
        drop(unread);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_off_panics_or_overruns_leaves_only_its_status() {
    let endings: [fn() -> Body; 4] = [
        || Body::from_stream(stream::iter([Ok("a"), Err(io::Error::other("broken"))])),
        || Body::from_stream(slowly(&["a"]).chain(stream::iter([Err(io::Error::other("broken"))]))),
        || {
            Body::from_stream(
                slowly(&["a", "panic"]).inspect(|chunk| assert_eq!(chunk.as_ref().unwrap(), &"a")),
            )
        },
        || Body::from_stream(slowly(&["a"]).chain(stream::pending())),
    ];
    for ending in endings {
        let (handler, app) = serve(once(), ending);
        let mut body = keyed().open(&app).await.into_body();
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), "a");
        assert!(body.frame().await.unwrap().is_err());
        assert_eq!(keyed().send(&app).await, "409 duplicate");
        assert_eq!(handler.runs(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn the_record_is_written_before_a_declared_length_is_reached() {
    let store = Faulty::memory();
    let slow_settle = store.clone();
    let (_, app) = serve(OnceLayer::builder(store, users()), move || {
        slow_settle.set(Fault::Delay(SECOND / 2));
        ([("content-length", "2")], Body::from_stream(slowly(&["a", "b", ""])))
    });
    let mut body = keyed().open(&app).await.into_body();
    for chunk in ["a", "b"] {
        assert_eq!(body.frame().await.unwrap().unwrap().into_data().unwrap(), chunk);
    }
    assert_eq!(keyed().send(&app).await, "200 ab again");
}

#[tokio::test(start_paused = true)]
async fn the_record_is_written_before_a_head_that_is_the_whole_response() {
    let (_, app) = serve(once(), || (StatusCode::NO_CONTENT, Body::from_stream(slowly(&[""]))));
    let _head: Response = keyed().open(&app).await;
    assert_eq!(keyed().send(&app).await, "204  again");
}

#[tokio::test(start_paused = true)]
async fn a_body_shorter_than_it_declared_is_not_replayed() {
    let (_, app) = serve(once(), || ([("content-length", "3")], Body::from_stream(slowly(&["a"]))));
    assert_eq!(keyed().send(&app).await, "200 a");
    assert_eq!(keyed().send(&app).await, "409 duplicate");
}

#[tokio::test(start_paused = true)]
async fn an_endless_stream_is_read_only_a_bounded_way_ahead_of_its_client() {
    let made = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&made);
    let (_, app) = serve(once(), move || {
        let counter = Arc::clone(&counter);
        Body::from_stream(stream::repeat_with(move || {
            counter.fetch_add(10_000, SeqCst);
            io::Result::Ok(Bytes::from(vec![0; 10_000]))
        }))
    });
    let _stalled = keyed().open(&app).await;
    sleep(601 * SECOND).await;
    assert!((1 << 20..3 << 20).contains(&made.load(SeqCst)), "{made:?} bytes were made");
    assert_eq!(keyed().send(&app).await, "409 duplicate");
}

#[tokio::test]
async fn the_size_limit_is_exact() {
    for (limit, retry) in [(5, "200 12345 again"), (4, "409 duplicate")] {
        let (_, app) = serve(once().max_response_body(limit), || "12345");
        assert_eq!(keyed().send(&app).await, "200 12345");
        assert_eq!(keyed().send(&app).await, retry);
    }
}

#[tokio::test]
async fn cookies_are_replayed_when_allowed() {
    let (_, app) = serve(once().replay_set_cookie(true), || [("set-cookie", "cart=1")]);
    keyed().send(&app).await;
    let replay = keyed().send(&app).await;
    assert_eq!(
        (replay.summary(), &replay.headers["set-cookie"]),
        ("200  again".into(), &"cart=1".parse().unwrap())
    );
}

#[tokio::test]
async fn a_replay_that_the_client_could_not_read_is_not_sent() {
    let (handler, app) = serve(once(), || ([("content-encoding", "gzip")], "zipped"));
    let accepting = |codings| keyed().header("accept-encoding", codings);
    assert_eq!(accepting("gzip").send(&app).await, "200 zipped");
    for codings in ["gzip", "br, GZIP ; q=0.5", "*", "deflate;q=0,gzip;Q=1.000"] {
        assert_eq!(accepting(codings).send(&app).await, "200 zipped again", "{codings}");
    }
    for codings in ["", "br", "identity", "gzip;q=0", "*, gzip;q=0.0"] {
        assert_eq!(accepting(codings).send(&app).await, "409 duplicate", "{codings}");
    }
    assert_eq!(keyed().send(&app).await, "409 duplicate");
    assert_eq!(handler.runs(), 1);
}
