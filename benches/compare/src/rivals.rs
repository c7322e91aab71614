//! The same handler behind each rival, with its default settings and the user as its scope.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use idempotent::IdempotencyStore;
use idempotent::middleware::IdempotencyLayer;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};
use tower_once::store::Store;
use tower_once::{OnceLayer, Scope};

use crate::workload::shop;

pub const BARE: &str = "bare";
pub const FLOOR: &str = "floor";
pub const PEER: &str = "idempotent 2.0.0";
pub const OURS: &str = "tower-once";

pub fn bare() -> Router {
    shop().with_state(())
}

pub fn our_layer(store: impl Store) -> OnceLayer {
    OnceLayer::builder(store, Scope::header("x-user")).build().unwrap()
}

pub fn ours(store: impl Store) -> Router {
    shop().layer(our_layer(store)).with_state(())
}

pub fn peer<S>(store: S) -> Router
where
    S: IdempotencyStore<Error: std::error::Error + Send + Sync> + Clone + Send + Sync + 'static,
{
    let user = |head: &axum::http::request::Parts| {
        Some(head.headers.get("x-user")?.to_str().ok()?.to_owned())
    };
    shop().layer(IdempotencyLayer::new(store).scope(user)).with_state(())
}

/// With `TCP_NODELAY`, which tower-once sets too.
pub fn client(url: &str) -> Client {
    let address = url.into_connection_info().unwrap();
    Client::open(address.set_tcp_settings(TcpSettings::default().set_nodelay(true))).unwrap()
}

/// Two plain commands, with no fingerprint, owner check or headers.
pub async fn floor(url: &str) -> Router {
    let connection = client(url).get_multiplexed_async_connection().await.unwrap();
    shop().layer(from_fn_with_state(connection, claim_and_store)).with_state(())
}

async fn claim_and_store(
    State(mut redis): State<MultiplexedConnection>,
    request: Request,
    next: Next,
) -> Response {
    let key = request.headers()["idempotency-key"].clone();
    let mut claim = redis::cmd("SET");
    claim.arg(key.as_bytes()).arg("").arg("NX").arg("GET").arg("PX").arg(30_000);
    if let Some(stored) = claim.query_async::<Option<Vec<u8>>>(&mut redis).await.unwrap() {
        return (StatusCode::CREATED, Body::from(stored)).into_response();
    }
    let (head, body) = next.run(request).await.into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let mut store = redis::cmd("SET");
    store.arg(key.as_bytes()).arg(&body[..]).arg("PX").arg(86_400_000);
    store.exec_async(&mut redis).await.unwrap();
    Response::from_parts(head, Body::from(body))
}
