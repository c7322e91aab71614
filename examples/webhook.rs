//! A webhook receiver that handles each event once, however often it is delivered.
//!
//! Senders identify an event in different ways, and there is a route for each way:
//!
//! | Route | The sender |
//! |---|---|
//! | `/messages` | puts the event's id in the `webhook-id` header |
//! | `/events` | puts the event's id in the body's `id` |
//! | `/updates` | has no event id, and `id` names the object that changed |
//!
//! ```sh
//! export WEBHOOK_SECRET=$(openssl rand -hex 16)
//! cargo run --example webhook &
//! event='{"id":"evt_1","type":"invoice.paid"}' now=$(date +%s)
//! signature=$(printf %s "$now.$event" | openssl dgst -sha256 -hmac "$WEBHOOK_SECRET" -r | cut -c-64)
//! curl -i localhost:3000/events -H "x-timestamp: $now" -H "x-signature: $signature" --json "$event"
//! ```

use std::collections::BTreeMap;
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
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::time::timeout;
use tower_once::{BoxError, Identity, OnceLayer, Payload, Scope, store::MemoryStore};

/// A signature older than this is refused, so a copied delivery cannot outlive its record.
const MAX_AGE: Duration = Duration::from_mins(5);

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
        // Senders change details between deliveries, such as a count of attempts.
        .payload(Payload::Ignore)
        // This must be longer than the sender keeps retrying.
        .retention(Duration::from_hours(7 * 24))
        .build()?;
    let by_header = once.to_builder().key_header("webhook-id").build()?;
    let by_id = once.to_builder().key_from(|_head, body| event_id(body)).build()?;
    let by_digest = once.to_builder().key_from(|_head, body| update_digest(body)).build()?;
    let app = Router::new()
        .route("/messages", post(handle).route_layer(by_header))
        .route("/events", post(handle).route_layer(by_id))
        .route("/updates", post(handle).route_layer(by_digest))
        // Outside the layer, or anyone who knows an event's id would get its stored response.
        .route_layer(from_fn_with_state(Hmac::new_from_slice(secret.as_bytes())?, verify))
        .with_state(handled);

    axum::serve(listener, app).with_graceful_shutdown(async { drop(stop.await) }).await?;
    Ok(timeout(Duration::from_secs(30), once.drain()).await?)
}

/// The body's `id`, which may be a string or a number.
fn event_id(body: &[u8]) -> Option<String> {
    // `RawValue` keeps every digit. `Value` would round an id that does not fit in 64 bits.
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    let id = fields.get("id")?.get();
    let is_number = id.starts_with(|first: char| first.is_ascii_digit() || first == '-');
    if is_number { Some(id.to_owned()) } else { serde_json::from_str(id).ok() }
}

/// A digest of the body, without the fields that change from one delivery to the next.
fn update_digest(body: &[u8]) -> Option<String> {
    let mut fields: BTreeMap<String, &RawValue> = serde_json::from_slice(body).ok()?;
    fields.remove("attempt");
    Some(hex::encode(Sha256::digest(serde_json::to_vec(&fields).ok()?)))
}

async fn handle(State(handled): State<Arc<AtomicUsize>>, _event: Json<IgnoredAny>) -> String {
    let number = handled.fetch_add(1, Ordering::SeqCst) + 1;
    tracing::info!(number, "handled an event");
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

/// This sender signs `timestamp.body`, or `id.timestamp.body` if it sends `webhook-id`. Use your
/// own sender's scheme instead.
fn check_signature(mut mac: Hmac<Sha256>, headers: &HeaderMap, body: &[u8]) -> Option<()> {
    let timestamp = headers.get("x-timestamp")?.to_str().ok()?;
    let age = UNIX_EPOCH.elapsed().ok()?.abs_diff(Duration::from_secs(timestamp.parse().ok()?));
    let signature = hex::decode(headers.get("x-signature")?).ok()?;
    if let Some(id) = headers.get("webhook-id") {
        // Unless the id is signed, a copy of a delivery could run again under a new id. A dot in it
        // would let the same signed text be split in another way.
        let id = id.to_str().ok().filter(|id| !id.contains('.'))?;
        mac = mac.chain_update(id).chain_update(".");
    }
    let mac = mac.chain_update(timestamp).chain_update(".").chain_update(body);
    // `verify_slice` compares in constant time.
    mac.verify_slice(&signature).ok().filter(|()| age <= MAX_AGE)
}
