//! Clients that leave in the middle of the handler.

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use http::StatusCode;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tower_http::timeout::TimeoutLayer;
use tower_once::OnceLayer;

use crate::kit::{Handler, SECOND, Server, Stores, keyed};

/// An app that tells when its response future is dropped, so that a test knows it really was.
struct Watched {
    handler: Handler,
    layer: OnceLayer,
    app: Router,
    dropped: mpsc::Receiver<()>,
}

struct ReportDrop(mpsc::Sender<()>);

impl Drop for ReportDrop {
    fn drop(&mut self) {
        let _ = self.0.try_send(());
    }
}

impl Watched {
    fn new(stores: &Stores) -> Self {
        let (handler, layer) = (Handler::default(), stores.once(0).build().unwrap());
        let (report, dropped) = mpsc::channel(1);
        let app = handler.router().layer(layer.clone()).layer(from_fn(
            move |request: Request, next: Next| {
                let report = ReportDrop(report.clone());
                async move {
                    let _report = report;
                    next.run(request).await
                }
            },
        ));
        Self { handler, layer, app, dropped }
    }

    async fn assert_the_run_goes_on(mut self, stores: &Stores) {
        self.handler.has_started(1).await;
        self.dropped.recv().await.unwrap();
        let other = self.handler.behind(stores.once(1));
        assert_eq!(keyed().send(&other).await, "409 in-flight");
        self.handler.release();
        self.layer.drain().await;
        assert_eq!(keyed().send(&other).await, "201 run 1 again");
        assert_eq!(self.handler.runs(), 1);
    }
}

pub async fn a_closed_http1_connection_does_not_stop_the_run(stores: Stores) {
    let watched = Watched::new(&stores);
    let server = Server::start(watched.app.clone()).await;
    let body = keyed().0.into_body();
    let head = format!(
        "POST /orders HTTP/1.1\r\nhost: test\r\nx-user: ann\r\nidempotency-key: k\r\nx-do: hold\r\n\
         content-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let mut socket = TcpStream::connect(server.address).await.unwrap();
    socket.write_all(&[head.as_bytes(), &body].concat()).await.unwrap();
    watched.handler.has_started(1).await;
    drop(socket);
    watched.assert_the_run_goes_on(&stores).await;
}

pub async fn a_reset_http2_stream_does_not_stop_the_run(stores: Stores) {
    let watched = Watched::new(&stores);
    let server = Server::start(watched.app.clone()).await;
    let io = TokioIo::new(TcpStream::connect(server.address).await.unwrap());
    let handshake = hyper::client::conn::http2::handshake(TokioExecutor::new(), io);
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let response =
        sender.send_request(keyed().to("POST", "http://test/orders").doing("hold").request());
    watched.handler.has_started(1).await;
    drop(response);
    watched.assert_the_run_goes_on(&stores).await;
    assert!(!sender.is_closed(), "the connection ended, and not just the stream");
}

pub async fn an_outer_timeout_does_not_stop_the_run(stores: Stores) {
    let watched = Watched::new(&stores);
    let timeout = TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, SECOND / 20);
    let reply = keyed().doing("hold").send(&watched.app.clone().layer(timeout)).await;
    assert_eq!(reply.status, 408);
    watched.assert_the_run_goes_on(&stores).await;
}
