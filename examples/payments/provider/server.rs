//! A payment provider, in a process of its own so that it outlives the shop's crashes.
//!
//! It charges and refunds as often as it is asked to, so its ledger would show a double. Only a
//! receipt is sent once for one reference. To make customer 1's next charge fail:
//!
//! ```sh
//! curl $PROVIDER_URL/faults --json '{"customer": 1, "fault": "lost-reply"}'
//! ```

use std::collections::HashMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tower_once::BoxError;

use crate::api::{Charge, random_id};

/// A larger amount is declined.
pub const CARD_LIMIT: i64 = 100_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub charges: Vec<Entry>,
    pub declines: Vec<Entry>,
    pub refunds: Vec<Entry>,
    pub receipts: Vec<Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(default = "random_id")]
    pub id: String,
    /// The caller's own id for it.
    pub reference: String,
    pub customer: i64,
    #[serde(default)]
    pub cents: i64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fault {
    /// It neither charges nor answers.
    Timeout,
    /// It charges, and cuts the connection.
    LostReply,
}

#[derive(Default)]
struct Books {
    ledger: Ledger,
    faults: HashMap<i64, Fault>,
}

type Shared = State<Arc<Mutex<Books>>>;

pub async fn serve() -> Result<(), BoxError> {
    let app = Router::new()
        .route("/charges", post(charge))
        .route("/charges/{reference}", get(find_charge))
        .route("/refunds", post(refund))
        .route("/refunds/{reference}", get(find_refund))
        .route("/receipts", post(send_receipt))
        .route("/faults", post(set_fault))
        .route("/ledger", get(async |books: Shared| Json(books.lock().ledger.clone())))
        .with_state(Arc::default());
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}

async fn charge(books: Shared, Json(entry): Json<Entry>) -> Response {
    let fault = books.lock().faults.remove(&entry.customer);
    if matches!(fault, Some(Fault::Timeout)) {
        tokio::time::sleep(Duration::from_secs(60)).await;
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    let ledger = &mut books.lock().ledger;
    let (list, charge) = match entry.cents {
        1..=CARD_LIMIT => (&mut ledger.charges, Charge::Paid(entry.id.clone())),
        _ => (&mut ledger.declines, Charge::Declined),
    };
    list.push(entry);
    if matches!(fault, Some(Fault::LostReply)) {
        let cut = Err::<Bytes, _>(io::Error::from(io::ErrorKind::ConnectionReset));
        return Response::new(Body::from_stream(futures_util::stream::iter([cut])));
    }
    Json(charge).into_response()
}

async fn find_charge(books: Shared, Path(reference): Path<String>) -> Json<Option<Charge>> {
    let ledger = &books.lock().ledger;
    let declined = find(&ledger.declines, &reference).map(|_| Charge::Declined);
    Json(find(&ledger.charges, &reference).map(Charge::Paid).or(declined))
}

#[derive(Deserialize)]
struct Refund {
    reference: String,
    charge: String,
}

async fn refund(books: Shared, Json(ask): Json<Refund>) -> Result<Json<String>, StatusCode> {
    let ledger = &mut books.lock().ledger;
    let charge = ledger.charges.iter().find(|charge| charge.id == ask.charge);
    let charge = charge.ok_or(StatusCode::UNPROCESSABLE_ENTITY)?;
    let id = random_id();
    ledger.refunds.push(Entry { id: id.clone(), reference: ask.reference, ..*charge });
    Ok(Json(id))
}

async fn find_refund(books: Shared, Path(reference): Path<String>) -> Json<Option<String>> {
    Json(find(&books.lock().ledger.refunds, &reference))
}

async fn send_receipt(books: Shared, Json(entry): Json<Entry>) -> Json<()> {
    let receipts = &mut books.lock().ledger.receipts;
    if find(receipts, &entry.reference).is_none() {
        receipts.push(entry);
    }
    Json(())
}

#[derive(Deserialize)]
struct Switch {
    customer: i64,
    fault: Fault,
}

async fn set_fault(books: Shared, Json(switch): Json<Switch>) -> Json<()> {
    books.lock().faults.insert(switch.customer, switch.fault);
    Json(())
}

fn find(entries: &[Entry], reference: &str) -> Option<String> {
    entries.iter().find(|entry| entry.reference == reference).map(|entry| entry.id.clone())
}
