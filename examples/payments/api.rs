//! What the shop takes and answers, and the values that its steps store.

use axum::body::{Body, Bytes};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Checked as it is read, so a bad request never begins a step.
#[derive(Deserialize)]
pub struct Ask {
    pub cents: std::num::NonZeroU32,
}

/// The first step's value. Requests are not stored, so it holds all that the reconciler needs.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub id: String,
    pub customer: i64,
    pub cents: i64,
}

/// A declined card is an answer, so it is a value. An error is for when nobody knows.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Charge {
    Paid(String),
    Declined,
    /// The reconciler gave the payment up before it was charged.
    NotMade,
}

/// How a payment ended. The handler and the reconciler give the client the same.
pub enum Payment {
    Paid(Order),
    Declined(Order),
    Cancelled(Order),
}

impl Payment {
    pub fn response(self) -> Response<Bytes> {
        let (status, state, order) = match self {
            Self::Paid(order) => (StatusCode::CREATED, "paid", order),
            Self::Declined(order) => (StatusCode::PAYMENT_REQUIRED, "declined", order),
            Self::Cancelled(order) => (StatusCode::GONE, "cancelled", order),
        };
        let body = json!({ "order": order.id, "cents": order.cents, "state": state });
        let mut response = Response::new(body.to_string().into());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        response
    }
}

impl IntoResponse for Payment {
    fn into_response(self) -> Response {
        self.response().map(Body::from)
    }
}

pub fn random_id() -> String {
    hex::encode(rand::random::<[u8; 16]>())
}
