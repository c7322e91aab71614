//! An order API that is safe to retry.
//!
//! `cargo run --example orders` serves on loopback and prints requests to try. `REDIS_URL` keeps
//! the records in Redis instead of memory, and `PORT` picks the port.

#[path = "../common/sign_in.rs"]
mod sign_in;

use std::env;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request_with_state;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower_once::store::{MemoryStore, RedisStore, Store};
use tower_once::{BoxError, OnceLayer, Scope};

use self::sign_in::{User, Users};

type Placed = Arc<AtomicU64>;

#[derive(Deserialize)]
struct Order {
    item: String,
}

async fn place_order(
    State(placed): State<Placed>,
    Json(order): Json<Order>,
) -> (StatusCode, Json<Value>) {
    // As slow as a payment, so that duplicates arrive while it runs.
    tokio::time::sleep(Duration::from_millis(300)).await;
    let number = placed.fetch_add(1, Ordering::Relaxed) + 1;
    tracing::info!(number, "placed an order");
    (StatusCode::CREATED, Json(json!({ "order": number, "item": order.item })))
}

async fn count_orders(State(placed): State<Placed>) -> Json<Value> {
    Json(json!({ "placed": placed.load(Ordering::Relaxed) }))
}

async fn authenticate(
    State(users): State<Users>,
    mut request: Request,
) -> Result<Request, StatusCode> {
    let user = users.sign_in(request.headers()).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(user);
    Ok(request)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let store: Arc<dyn Store> = match env::var("REDIS_URL") {
        Ok(url) => Arc::new(RedisStore::connect(&url).await?),
        Err(_) => Arc::new(MemoryStore::new()),
    };

    let users = Users::new(&sign_in::accounts_from_env()?);
    let once = OnceLayer::builder(store, Scope::extension(|user: &User| user.0.clone())).build()?;
    let app = Router::new()
        .route("/orders", post(place_order).get(count_orders))
        .layer(once.clone())
        // The sign-in goes outside the layer, so that the layer knows the user.
        .layer(map_request_with_state(users, authenticate))
        .with_state(Placed::default());

    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse());
    let port = port.map_err(|error| format!("PORT is not a port number: {error}"))?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    print_tour(listener.local_addr()?);

    let ctrl_c = async { tokio::signal::ctrl_c().await.unwrap_or_default() };
    axum::serve(listener, app).with_graceful_shutdown(ctrl_c).await?;
    tokio::time::timeout(Duration::from_secs(30), once.drain()).await?;
    println!("Drained.");
    Ok(())
}

fn print_tour(address: SocketAddr) {
    let auth = r#"-H "authorization: Bearer $TOKEN""#;
    let order = |item: &str| {
        format!(
            r#"curl -si http://{address}/orders -w '\n' {auth} -H 'content-type: application/json' -d '{{"item":"{item}"}}'"#
        )
    };
    let (tea, coffee, cake) = (order("tea"), order("coffee"), order("cake"));
    println!(
        "Listening on http://{address}

A first request: 201
  {tea} -H 'idempotency-key: a1'
The same again: the stored response, with Idempotent-Replayed
  {tea} -H 'idempotency-key: a1'
The key reused for another order: 422
  {coffee} -H 'idempotency-key: a1'
A double submit with no key: one order, and both get it
  {cake} & {cake}; wait $!
How many orders were placed: 2
  curl -s http://{address}/orders -w '\\n' {auth}

Ctrl-C stops the server."
    );
}
