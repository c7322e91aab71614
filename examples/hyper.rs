//! The layer on plain hyper, with no axum.
//!
//! ```sh
//! cargo run --example hyper --no-default-features  # prints `export TOKEN=...` to paste
//! curl -i localhost:3000/orders -H "authorization: Bearer $TOKEN" \
//!     -H 'idempotency-key: a1' -d 'two teas'  # send it twice
//! ```

#[path = "common/sign_in.rs"]
#[allow(clippy::duplicate_mod, reason = "the tests compile several examples together")]
pub(crate) mod sign_in;

use std::env;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::{conn::auto, graceful::GracefulShutdown};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tower::ServiceBuilder;
use tower_once::{Body, BoxError, OnceLayer, Scope, store::MemoryStore};

use self::sign_in::{User, Users};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let users = Users::new(&sign_in::accounts_from_env()?);
    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse());
    let port = port.map_err(|_| "PORT must be a number from 0 to 65535")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    serve(listener, users, Arc::default(), tokio::signal::ctrl_c()).await
}

/// Counts the orders that it takes in `orders`, until `stop` completes.
pub(crate) async fn serve(
    listener: TcpListener,
    users: Users,
    orders: Arc<AtomicUsize>,
    stop: impl Future,
) -> Result<(), BoxError> {
    let once =
        OnceLayer::builder(MemoryStore::new(), Scope::extension(|user: &User| user.0.clone()))
            .build()?;
    let service = ServiceBuilder::new()
        // The sign-in goes outside the layer, so that the layer knows the user.
        .map_request(move |mut request: Request<Incoming>| {
            if let Some(user) = users.sign_in(request.headers()) {
                request.extensions_mut().insert(user);
            }
            request
        })
        .layer(once.clone())
        .service_fn(move |request| order(Arc::clone(&orders), request));

    let http = auto::Builder::new(TokioExecutor::new());
    let connections = GracefulShutdown::new();
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stop => break,
        };
        match accepted {
            Ok((stream, _)) => {
                let service = TowerToHyperService::new(service.clone());
                let connection = http.serve_connection(TokioIo::new(stream), service);
                tokio::spawn(connections.watch(connection.into_owned()));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }

    drop(listener);
    // Runs whose client has left belong to no connection, so only `drain` waits for them.
    let finish = async {
        connections.shutdown().await;
        once.drain().await;
    };
    Ok(timeout(Duration::from_secs(30), finish).await?)
}

/// The layer may have read the body, so the handler gets it wrapped in [`Body`].
async fn order(
    orders: Arc<AtomicUsize>,
    request: Request<Body<Incoming>>,
) -> Result<Response<Full<Bytes>>, BoxError> {
    // The layer refuses a guarded request that has no user, but lets others through, such as a GET.
    if request.extensions().get::<User>().is_none() {
        return Ok(Response::builder().status(StatusCode::UNAUTHORIZED).body(Full::default())?);
    }
    if (request.method(), request.uri().path()) != (&Method::POST, "/orders") {
        return Ok(Response::builder().status(StatusCode::NOT_FOUND).body(Full::default())?);
    }
    let items = request.into_body().collect().await?.to_bytes();
    let number = orders.fetch_add(1, Ordering::SeqCst) + 1;
    let receipt = format!("order {number}: {}\n", String::from_utf8_lossy(&items));
    let response = Response::builder().status(StatusCode::CREATED);
    Ok(response.header("content-type", "text/plain; charset=utf-8").body(receipt.into())?)
}
