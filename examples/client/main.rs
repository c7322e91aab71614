//! A client that retries through a network which loses responses, and still pays once.
//!
//! `cargo run --example client` starts a server and a proxy on loopback, makes one payment through
//! them, prints what each side saw, and ends.

pub(crate) mod proxy;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::{Router, extract::State, routing::post};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tokio::net::TcpListener;
use tower::{ServiceBuilder, ServiceExt};
use tower_once::client::{KeyLayer, RetryPolicy};
use tower_once::{BoxError, Identity, OnceLayer, Scope, store::MemoryStore};

const LOST_RESPONSES: usize = 3;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let payments = Arc::<AtomicUsize>::default();
    let response = pay_through_bad_network(Arc::clone(&payments)).await?;
    println!("the proxy lost {LOST_RESPONSES} responses");
    println!("the caller saw {} {:?}", response.status(), response.body());
    println!("replayed: {}", response.headers().contains_key("idempotent-replayed"));
    println!("payments made: {}", payments.load(Ordering::SeqCst));
    Ok(())
}

/// Makes one call, and counts the server's payments in `payments`.
pub(crate) async fn pay_through_bad_network(
    payments: Arc<AtomicUsize>,
) -> Result<Response<Bytes>, BoxError> {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared()).identity(Identity::Key);
    let app = Router::new().route("/payments", post(charge)).layer(once.build()?);
    let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let front = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let (server_address, front_address) = (server.local_addr()?, front.local_addr()?);
    tokio::select! {
        response = pay(front_address) => response,
        Err(error) = axum::serve(server, app.with_state(payments)) => Err(error.into()),
        Err(error) = proxy::run(front, server_address, LOST_RESPONSES, 0) => Err(error.into()),
    }
}

async fn charge(State(payments): State<Arc<AtomicUsize>>) -> String {
    format!("payment {}", payments.fetch_add(1, Ordering::SeqCst) + 1)
}

pub(crate) async fn pay(address: SocketAddr) -> Result<Response<Bytes>, BoxError> {
    let client = ServiceBuilder::new()
        // Unboxed, the compiler cannot tell that this stack's future may move to another task.
        .boxed_clone()
        .layer(KeyLayer::new())
        .retry(RetryPolicy::new())
        // These two are inside the retries, so a silent server or a broken body is retried too.
        .timeout(Duration::from_secs(10))
        .and_then(read_body)
        .map_err(BoxError::from)
        .service(Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>());
    let request = Request::post(format!("http://{address}/payments")).body("500 cents".into())?;
    client.oneshot(request).await
}

async fn read_body(response: Response<Incoming>) -> Result<Response<Bytes>, BoxError> {
    let (head, body) = response.into_parts();
    Ok(Response::from_parts(head, Limited::new(body, 1 << 20).collect().await?.to_bytes()))
}
