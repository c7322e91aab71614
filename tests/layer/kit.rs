//! A handler that counts its runs and does as it is told, and a client for it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, HeaderValue, StatusCode};
use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tower::ServiceExt;
use tower_once::store::{MemoryStore, Store};
use tower_once::{
    Attempt, LockBuilder, LockLayer, OnceBuilder, OnceLayer, Outcome, RecordId, Scope,
};

pub const SECOND: Duration = Duration::from_secs(1);

/// Two instances' handles on one store, under a namespace of their own.
#[derive(Clone)]
pub struct Stores {
    pub handles: [Arc<dyn Store>; 2],
    namespace: String,
}

impl Stores {
    pub fn new(first: impl Store, second: impl Store) -> Self {
        Self { handles: [Arc::new(first), Arc::new(second)], namespace: "once".to_owned() }
    }

    pub fn memory() -> Self {
        let store = MemoryStore::new();
        Self::new(store.clone(), store)
    }

    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: namespace.to_owned(), ..self.clone() }
    }

    /// The generous `store_timeout` keeps a loaded machine from failing a test.
    pub fn once(&self, instance: usize) -> OnceBuilder<Arc<dyn Store>> {
        let builder = OnceLayer::builder(Arc::clone(&self.handles[instance]), users());
        builder.namespace(&self.namespace).store_timeout(20 * SECOND)
    }

    pub fn lock(&self, instance: usize) -> LockBuilder {
        let builder = LockLayer::builder(Arc::clone(&self.handles[instance]), users());
        builder.namespace(&self.namespace).store_timeout(20 * SECOND)
    }
}

pub fn users() -> Scope {
    Scope::header("x-user")
}

/// A layer on a store of its own, with the default settings.
pub fn once() -> OnceBuilder<MemoryStore> {
    OnceLayer::builder(MemoryStore::new(), users())
}

/// Answers `run N`, after obeying each word of the `x-do` header, which is no part of the payload.
#[derive(Clone, Default)]
pub struct Handler {
    attempts: watch::Sender<Vec<Option<Attempt>>>,
    released: watch::Sender<bool>,
    bodies: watch::Sender<Vec<Bytes>>,
}

impl Handler {
    pub fn router(&self) -> Router {
        let handler = self.clone();
        Router::new().fallback(move |request| handler.clone().handle(request))
    }

    pub fn behind<S>(&self, builder: OnceBuilder<S>) -> Router {
        self.router().layer(builder.build().unwrap())
    }

    /// Counts a run, for a test with a handler of its own.
    pub fn count(&self, attempt: Option<Attempt>) -> usize {
        let mut run = 0;
        self.attempts.send_modify(|attempts| {
            attempts.push(attempt);
            run = attempts.len();
        });
        run
    }

    pub async fn handle(self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        self.bodies.send_modify(|bodies| bodies.push(body));
        let run = self.count(head.extensions.get().cloned());
        let mut response = (StatusCode::CREATED, format!("run {run}")).into_response();
        let orders = head.headers.get("x-do").map_or("", |orders| orders.to_str().unwrap());
        for order in orders.split_whitespace() {
            match order {
                "hold" => self.held().await,
                "hang" => std::future::pending().await,
                "panic" => panic!("as the test asked"),
                "cookies" => {
                    for cookie in [format!("session=secret-{run}"), "theme=dark".to_owned()] {
                        response.headers_mut().append("set-cookie", cookie.parse().unwrap());
                    }
                }
                "done" => drop(response.extensions_mut().insert(Outcome::Done)),
                "failed" => drop(response.extensions_mut().insert(Outcome::Failed)),
                "unknown" => drop(response.extensions_mut().insert(Outcome::Unknown)),
                status => *response.status_mut() = status.parse().unwrap(),
            }
        }
        response
    }

    pub fn runs(&self) -> usize {
        self.attempts.borrow().len()
    }

    pub fn attempt(&self, run: usize) -> Attempt {
        self.attempts.borrow()[run - 1].clone().expect("that run had no attempt")
    }

    pub fn body(&self, run: usize) -> Bytes {
        self.bodies.borrow()[run - 1].clone()
    }

    pub async fn has_started(&self, run: usize) {
        let mut attempts = self.attempts.subscribe();
        let started = attempts.wait_for(|attempts| attempts.len() >= run);
        assert!(
            tokio::time::timeout(60 * SECOND, started).await.is_ok(),
            "run {run} never started"
        );
    }

    pub async fn held(&self) {
        self.released.subscribe().wait_for(|released| *released).await.unwrap();
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }
}

/// A request that can be sent any number of times.
#[derive(Clone)]
pub struct Submit(pub http::Request<Bytes>);

/// A POST to `/orders` by the user `ann`, with a JSON body and no key.
pub fn order() -> Submit {
    let request = http::Request::post("/orders").header("x-user", "ann");
    Submit(request.body(Bytes::new()).unwrap())
        .body("application/json", r#"{"sku":"tea","count":2}"#)
}

/// [`order`] with the key `k`.
pub fn keyed() -> Submit {
    order().key("k")
}

impl Submit {
    pub fn header(mut self, name: &'static str, value: impl AsRef<[u8]>) -> Self {
        self.0.headers_mut().insert(name, HeaderValue::from_bytes(value.as_ref()).unwrap());
        self
    }

    pub fn also(mut self, name: &'static str, value: &str) -> Self {
        self.0.headers_mut().append(name, value.parse().unwrap());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.headers_mut().remove(name);
        self
    }

    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        self.header("idempotency-key", key)
    }

    pub fn user(self, user: &str) -> Self {
        self.header("x-user", user)
    }

    pub fn doing(self, orders: &str) -> Self {
        self.header("x-do", orders)
    }

    pub fn to(mut self, method: &str, uri: &str) -> Self {
        *self.0.method_mut() = method.parse().unwrap();
        *self.0.uri_mut() = uri.parse().unwrap();
        self
    }

    pub fn body(mut self, media_type: &str, body: impl Into<Bytes>) -> Self {
        *self.0.body_mut() = body.into();
        self.header("content-type", media_type)
    }

    pub fn json(self, body: &'static str) -> Self {
        self.body("application/json", body)
    }

    pub fn request(&self) -> Request {
        self.0.clone().map(Body::from)
    }

    pub fn head(&self) -> http::request::Parts {
        self.0.clone().into_parts().0
    }

    /// The response's head, with the body yet to be read.
    pub async fn open(&self, app: &Router) -> Response {
        app.clone().oneshot(self.request()).await.unwrap()
    }

    pub async fn send(&self, app: &Router) -> Reply {
        Reply::read(self.open(app).await).await
    }

    pub fn spawn(&self, app: &Router) -> JoinHandle<Reply> {
        let (submit, app) = (self.clone(), app.clone());
        tokio::spawn(async move { submit.send(&app).await })
    }

    /// Sends copies at once, to each instance in turn.
    pub fn copies(&self, count: usize, apps: &[Router]) -> JoinSet<Reply> {
        let send = |app: &Router| {
            let (submit, app) = (self.clone(), app.clone());
            async move { submit.send(&app).await }
        };
        apps.iter().cycle().take(count).map(send).collect()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl Reply {
    pub async fn read<B: http_body::Body<Error: std::fmt::Debug>>(response: Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned();
        Self { status: head.status, headers: head.headers, body: body.to_bytes(), trailers }
    }

    pub fn problem(&self) -> serde_json::Value {
        assert_eq!(self.headers["content-type"], "application/problem+json", "{self:?}");
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn cookies(&self) -> Vec<&str> {
        self.headers.get_all("set-cookie").iter().map(|line| line.to_str().unwrap()).collect()
    }

    pub fn record_id(&self) -> RecordId {
        self.problem()["record_id"].as_str().unwrap().parse().unwrap()
    }

    /// Such as `201 run 1`, `201 run 1 again` or `409 in-flight`.
    pub fn summary(&self) -> String {
        let status = self.status.as_u16();
        if let Some(code) = self.headers.get("once-code") {
            let code = code.to_str().unwrap();
            assert_eq!(
                (&self.problem()["code"], &self.problem()["status"]),
                (&code.into(), &status.into())
            );
            return format!("{status} {code}");
        }
        let replayed = self.headers.get("idempotent-replayed").is_some_and(|value| value == "true");
        let again = if replayed { " again" } else { "" };
        format!("{status} {}{again}", String::from_utf8_lossy(&self.body))
    }
}

impl PartialEq<&str> for Reply {
    fn eq(&self, summary: &&str) -> bool {
        self.summary() == *summary
    }
}

pub fn count(replies: &[Reply], summary: &str) -> usize {
    replies.iter().filter(|reply| **reply == summary).count()
}

/// An app on a loopback port, until this is dropped.
pub struct Server {
    pub address: SocketAddr,
    _task: JoinSet<()>,
}

impl Server {
    pub async fn start(app: Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let serve = async { axum::serve(listener, app).await.unwrap() };
        Self { address, _task: JoinSet::from_iter([serve]) }
    }

    /// Sends `submit` over an HTTP/1.1 connection of its own.
    pub fn open(
        &self,
        submit: &Submit,
    ) -> impl Future<Output = Response<hyper::body::Incoming>> + use<> {
        let (address, request) = (self.address, submit.clone().header("host", "test").request());
        async move {
            let socket = tokio::net::TcpStream::connect(address).await.unwrap();
            let io = hyper_util::rt::TokioIo::new(socket);
            let (mut sender, connection) = hyper::client::conn::http1::handshake(io).await.unwrap();
            tokio::spawn(connection);
            sender.send_request(request).await.unwrap()
        }
    }

    pub fn send(&self, submit: &Submit) -> impl Future<Output = Reply> + use<> {
        let response = self.open(submit);
        async { Reply::read(response.await).await }
    }
}

/// [`order`] as a URL-encoded form that carries `token`.
pub fn form(token: &tower_once::Token, sku: &str) -> Submit {
    order().body("application/x-www-form-urlencoded", format!("sku={sku}&_once={token}"))
}
