//! Servers on loopback, and a client for them.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use http::{Request, Response, request};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tower_once::store::MemoryStore;
use tower_once::{BoxError, OnceBuilder, OnceLayer, Scope};

/// How long a test waits for what must happen, before it fails.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Counts a handler's runs.
#[derive(Clone, Default)]
pub struct Runs(pub Arc<AtomicUsize>);

impl Runs {
    /// Returns the number of this run, from one.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, Ordering::SeqCst) + 1
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub async fn reach(&self, count: usize) {
        let reached = async {
            while self.count() < count {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(PATIENCE, reached).await.expect("the count was not reached");
    }
}

/// Holds handlers up until the test lets them go.
#[derive(Clone, Default)]
pub struct Gate(watch::Sender<bool>);

impl Gate {
    pub fn open(&self) {
        self.0.send_replace(true);
    }

    pub async fn passed(self) {
        self.0.subscribe().wait_for(|open| *open).await.unwrap();
    }
}

pub fn once() -> OnceBuilder<MemoryStore> {
    OnceLayer::builder(MemoryStore::new(), Scope::shared())
}

pub async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Serves until the test's runtime ends.
pub async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

pub fn post(address: SocketAddr, path: &str) -> request::Builder {
    Request::post(format!("http://{address}{path}"))
}

pub async fn try_send(
    request: request::Builder,
    body: impl Into<Bytes>,
) -> Result<Response<Bytes>, BoxError> {
    let request = request.body(Full::new(body.into()))?;
    let mut client = Client::builder(TokioExecutor::new());
    let client = client.http2_only(request.version() == http::Version::HTTP_2).build_http();
    let (head, body) = timeout(PATIENCE, client.request(request)).await??.into_parts();
    Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
}

/// Sends one request on a connection of its own.
pub async fn send(request: request::Builder, body: impl Into<Bytes>) -> Response<Bytes> {
    try_send(request, body).await.unwrap()
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name).map(|value| value.to_str().unwrap())
}

pub fn code<B>(response: &Response<B>) -> Option<&str> {
    header(response, "once-code")
}

pub fn is_replay<B>(response: &Response<B>) -> bool {
    header(response, "idempotent-replayed") == Some("true")
}
