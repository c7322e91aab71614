//! Bodies that are slow to arrive: what they may hold together, and how long a stream may pause.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use http_body_util::channel::{Channel, Sender};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::kit::{Handler, Reply, SECOND, Submit, keyed, once};

const KIB: usize = 1024;

/// A request whose body the test sends.
fn upload(submit: Submit, app: &Router) -> (Sender<Bytes>, JoinHandle<Reply>) {
    let (sender, body) = Channel::<Bytes, Infallible>::new(1);
    let response = app.clone().oneshot(submit.request().map(|_| Body::new(body)));
    (sender, tokio::spawn(async { Reply::read(response.await.unwrap()).await }))
}

async fn send(sender: &mut Sender<Bytes>, length: usize) {
    sender.send_data(vec![b'x'; length].into()).await.unwrap();
    sleep(SECOND).await;
}

fn whole(key: &str, length: usize) -> Submit {
    keyed().key(key).body("text/plain", vec![b'x'; length])
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_share_one_budget_and_small_requests_pass() {
    let handler = Handler::default();
    let layer = once().max_request_body(100 * KIB).max_buffered_bodies(150 * KIB).build().unwrap();
    let (app, sibling) =
        (handler.router().layer(layer.clone()), handler.behind(layer.to_builder()));
    let (mut first, first_reply) = upload(keyed().key("first"), &app);
    let (mut second, second_reply) = upload(keyed().key("second"), &sibling);
    send(&mut first, 100 * KIB).await;
    send(&mut second, 40 * KIB).await;

    let began = Instant::now();
    let refusal = whole("late", 20 * KIB).send(&sibling).await;
    assert_eq!((began.elapsed().as_millis(), &refusal.problem()["retryable"]), (0, &true.into()));
    assert_eq!(refusal, "503 store-unavailable");
    assert_eq!(whole("small", 16 * KIB).send(&app).await, "201 run 1");

    send(&mut second, 40 * KIB).await;
    assert_eq!(second_reply.await.unwrap(), "503 store-unavailable");
    assert_eq!(whole("late", 50 * KIB).send(&app).await, "201 run 2");
    drop(first);
    assert_eq!(first_reply.await.unwrap(), "201 run 3");
    assert_eq!(handler.body(3).len(), 100 * KIB);
}

#[tokio::test(start_paused = true)]
async fn every_ending_gives_its_share_back() {
    let handler = Handler::default();
    let app = handler.behind(once().max_request_body(64 * KIB).max_buffered_bodies(64 * KIB));
    let declared = keyed().header("content-length", (64 * KIB).to_string());
    let (_silent, _reply) = upload(declared, &app);

    let (mut sender, left) = upload(keyed(), &app);
    send(&mut sender, 60 * KIB).await;
    left.abort();
    assert!(left.await.is_err());
    let (mut sender, too_large) = upload(keyed(), &app);
    send(&mut sender, 60 * KIB).await;
    send(&mut sender, 60 * KIB).await;
    assert_eq!(too_large.await.unwrap(), "413 body-too-large");

    // The handler keeps the bytes of each body that it reads.
    for (key, expected) in [("a", "201 run 1"), ("a", "201 run 1 again"), ("b", "201 run 2")] {
        assert_eq!(whole(key, 64 * KIB).send(&app).await, expected);
    }
    let (mut sender, in_pieces) = upload(keyed(), &app);
    for length in [1, 30 * KIB, 20 * KIB, 14 * KIB - 1] {
        send(&mut sender, length).await;
    }
    drop(sender);
    assert_eq!(in_pieces.await.unwrap(), "201 run 3");
    assert_eq!(handler.body(3).len(), 64 * KIB);
}

#[test]
fn a_budget_must_fit_one_body() {
    let error = once().max_buffered_bodies(KIB).build().unwrap_err();
    assert!(error.to_string().contains("max_buffered_bodies"), "{error}");
    assert!(once().max_request_body(usize::MAX).build().is_ok());
}

#[tokio::test(start_paused = true)]
async fn only_a_grpc_call_is_refused_for_a_pause() {
    let app = Handler::default().behind(once());
    let (mut call, refusal) = upload(keyed().header("content-type", "application/grpc"), &app);
    let (plain, reply) = upload(keyed().key("plain"), &app);
    for _ in 0..3 {
        send(&mut call, 1).await;
        sleep(8 * SECOND).await;
    }
    assert!(!refusal.is_finished());
    sleep(2 * SECOND).await;
    assert!(refusal.is_finished());
    assert_eq!(refusal.await.unwrap().headers["once-code"], "body-unreadable");
    drop(plain);
    assert_eq!(reply.await.unwrap(), "201 run 1");
}
