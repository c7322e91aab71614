//! Bad input is refused, does not run the handler, and does not spend the key.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::{Body, Bytes};
use futures_util::{Stream, StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::ServiceExt;
use tower_once::{Identity, Rejection, RejectionKind};

use crate::kit::{Handler, Reply, Server, Submit, keyed, once, order};

async fn assert_unspent(handler: &Handler, app: &Router) {
    assert_eq!(handler.runs(), 0);
    assert_eq!(keyed().send(app).await, "201 run 1");
}

async fn stream_to(
    app: &Router,
    submit: Submit,
    body: impl Stream<Item = io::Result<Bytes>> + Send + 'static,
) -> Reply {
    let request = submit.0.map(|_| Body::from_stream(body));
    Reply::read(app.clone().oneshot(request).await.unwrap()).await
}

#[tokio::test]
async fn malformed_and_missing_keys() {
    let handler = Handler::default();
    let app = handler.behind(once().identity(Identity::Key));
    let long = "k".repeat(256);
    for key in
        [&b""[..], b"\"\"", b"\"k", b"\"k\" x", b"\"\\k\"", b"k\tk", b"k\xe9", long.as_bytes()]
    {
        assert_eq!(order().key(key).send(&app).await, "400 key-invalid", "{key:?}");
    }
    let two = keyed().also("idempotency-key", "other").send(&app).await;
    assert_eq!(two, "400 key-invalid");
    assert!(two.problem()["detail"].as_str().unwrap().contains("two"));
    assert_eq!(order().to("PUT", "/orders").send(&app).await, "400 key-missing");
    assert_unspent(&handler, &app).await;
}

#[tokio::test]
async fn a_missing_empty_or_ambiguous_user() {
    let handler = Handler::default();
    let app = handler.behind(once());
    for submit in [keyed().without("x-user"), keyed().user(""), keyed().also("x-user", "bob")] {
        assert_eq!(submit.send(&app).await, "401 scope-missing");
    }
    let response = keyed().without("x-user").open(&app).await;
    assert_eq!(
        response.extensions().get::<Rejection>().unwrap().kind(),
        RejectionKind::ScopeMissing
    );
    assert_unspent(&handler, &app).await;
}

#[tokio::test]
async fn a_body_past_the_limit_is_not_read_to_its_end() {
    let handler = Handler::default();
    let app = handler.behind(once().max_request_body(1000));
    let chunks_read = Arc::new(AtomicUsize::new(0));
    let endless = || {
        let chunks_read = Arc::clone(&chunks_read);
        stream::repeat_with(move || {
            chunks_read.fetch_add(1, SeqCst);
            Ok(Bytes::from(vec![b' '; 100]))
        })
    };
    let declared = keyed().header("content-length", "1001");
    assert_eq!(stream_to(&app, declared, endless()).await, "413 body-too-large");
    assert_eq!(chunks_read.load(SeqCst), 0);
    assert_eq!(stream_to(&app, keyed(), endless()).await, "413 body-too-large");
    assert_eq!(chunks_read.load(SeqCst), 11);
    assert_unspent(&handler, &app).await;

    assert_eq!(stream_to(&app, order(), endless().take(10)).await, "201 run 2");
    assert_eq!(handler.body(2).len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_breaks_off_or_stalls() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let start = || stream::iter([Ok(Bytes::from("{"))]);
    let broken = start().chain(stream::iter([Err(io::ErrorKind::ConnectionReset.into())]));
    assert_eq!(stream_to(&app, keyed(), broken).await, "400 body-unreadable");
    assert_eq!(
        stream_to(&app, keyed(), start().chain(stream::pending())).await,
        "400 body-unreadable"
    );
    assert_unspent(&handler, &app).await;
}

#[tokio::test]
async fn bad_bodies_over_a_socket() {
    let handler = Handler::default();
    let app = handler.behind(once().max_request_body(1000));
    let server = Server::start(app.clone()).await;
    let chunk = format!("transfer-encoding: chunked\r\n\r\n3e9\r\n{}\r\n", " ".repeat(1001));
    for (rest, hang_up, status) in [
        ("content-length: 1000000000\r\nexpect: 100-continue\r\n\r\n", false, b"HTTP/1.1 413"),
        (&chunk, false, b"HTTP/1.1 413"),
        ("content-length: 10\r\n\r\n{", true, b"HTTP/1.1 400"),
    ] {
        let mut socket = tokio::net::TcpStream::connect(server.address).await.unwrap();
        let request =
            format!("POST /orders HTTP/1.1\r\nx-user: ann\r\nidempotency-key: k\r\n{rest}");
        socket.write_all(request.as_bytes()).await.unwrap();
        if hang_up {
            socket.shutdown().await.unwrap();
        }
        let mut start = [0; 12];
        socket.read_exact(&mut start).await.unwrap();
        assert_eq!(&start, status);
    }
    assert_unspent(&handler, &app).await;
}

#[tokio::test]
async fn one_layer_inside_another() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let app = handler.router().layer(layer.clone());
    assert_eq!(keyed().send(&app.clone().layer(layer)).await, "500 misconfigured");
    assert_unspent(&handler, &app).await;
}
