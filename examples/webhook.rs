//! A webhook receiver that handles each event once, however often it is delivered.
//!
//! ```sh
//! export WEBHOOK_SECRET=$(openssl rand -hex 16)
//! cargo run --example webhook &
//! event='{"id":"evt_1","type":"invoice.paid"}' now=$(date +%s)
//! signature=$(printf %s "$now.$event" | openssl dgst -sha256 -hmac "$WEBHOOK_SECRET" -r | cut -c-64)
//! curl -i localhost:3000/events -H "x-timestamp: $now" -H "x-signature: $signature" --json "$event"
//! ```

use std::env;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::{Json, Router, routing::post};
use bytes::Bytes;
use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderMap, StatusCode, request::Parts};
use serde::Deserialize;
use sha2::Sha256;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tower_once::{BoxError, Identity, OnceLayer, Payload, Scope, store::MemoryStore};

/// A signature older than this is refused, so a copied delivery cannot outlive its record.
const MAX_AGE: Duration = Duration::from_mins(5);

#[derive(Deserialize)]
struct Event {
    id: String,
    #[serde(rename = "type")]
    kind: String,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let secret = env::var("WEBHOOK_SECRET").ok().filter(|secret| !secret.is_empty());
    let secret = secret.ok_or("set WEBHOOK_SECRET to the secret that the sender signs with")?;
    let port = env::var("PORT").map_or(Ok(3000), |port| port.parse());
    let port = port.map_err(|_| "PORT must be a number from 0 to 65535")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    serve(listener, &secret, Arc::default(), tokio::signal::ctrl_c()).await
}

/// Counts the events that it handles in `handled`, until `stop` completes.
pub(crate) async fn serve(
    listener: TcpListener,
    secret: &str,
    handled: Arc<AtomicUsize>,
    stop: impl Future + Send + 'static,
) -> Result<(), BoxError> {
    let once = OnceLayer::builder(MemoryStore::new(), Scope::shared())
        .identity(Identity::Key)
        .key_from(|_head, body| Some(serde_json::from_slice::<Event>(body).ok()?.id))
        // Senders change details between deliveries, such as a count of attempts.
        .payload(Payload::Ignore)
        // Longer than the sender goes on trying.
        .retention(Duration::from_hours(7 * 24))
        .build()?;
    let app = Router::new()
        .route("/events", post(handle))
        .route_layer(once.clone())
        // Outside the layer, or anyone who knows an event's id would get its stored response.
        .route_layer(from_fn_with_state(Hmac::new_from_slice(secret.as_bytes())?, verify))
        .with_state(handled);

    axum::serve(listener, app).with_graceful_shutdown(async { drop(stop.await) }).await?;
    Ok(timeout(Duration::from_secs(30), once.drain()).await?)
}

async fn handle(State(handled): State<Arc<AtomicUsize>>, Json(event): Json<Event>) -> String {
    let number = handled.fetch_add(1, Ordering::SeqCst) + 1;
    tracing::info!(kind = ?event.kind, "handled an event");
    format!("event {number} handled\n")
}

async fn verify(
    State(mac): State<Hmac<Sha256>>,
    head: Parts,
    body: Bytes,
    next: Next,
) -> Result<Response, StatusCode> {
    check_signature(mac, &head.headers, &body).ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

fn check_signature(mac: Hmac<Sha256>, headers: &HeaderMap, body: &[u8]) -> Option<()> {
    let timestamp = headers.get("x-timestamp")?.to_str().ok()?;
    let age = UNIX_EPOCH.elapsed().ok()?.abs_diff(Duration::from_secs(timestamp.parse().ok()?));
    let signature = hex::decode(headers.get("x-signature")?).ok()?;
    let mac = mac.chain_update(timestamp).chain_update(".").chain_update(body);
    // `verify_slice` compares in constant time.
    mac.verify_slice(&signature).ok().filter(|()| age <= MAX_AGE)
}
