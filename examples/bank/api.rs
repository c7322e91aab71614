//! What the bank takes and answers, whatever its database.

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Json, http::StatusCode, http::header::ETAG};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tower_once::TxError;

use crate::sign_in::Users;

const MAX_AMOUNT: i64 = 1_000_000_000;

pub async fn authenticate(
    State(users): State<Users>,
    mut request: Request,
) -> Result<Request, Refusal> {
    let user = users.sign_in(request.headers()).ok_or(Refusal::NoUser)?;
    request.extensions_mut().insert(user);
    Ok(request)
}

#[derive(Deserialize)]
pub struct Transfer {
    pub request_id: String,
    pub amount: i64,
}

impl Transfer {
    pub fn check(&self) -> Result<(), Refusal> {
        if (1..=MAX_AMOUNT).contains(&self.amount) { Ok(()) } else { Err(Refusal::BadAmount) }
    }
}

#[derive(Serialize)]
pub struct Account {
    pub balance: i64,
    pub version: i64,
}

impl Account {
    pub fn etag(&self) -> String {
        format!("\"{}\"", self.version)
    }
}

impl IntoResponse for Account {
    fn into_response(self) -> Response {
        ([(ETAG, self.etag())], Json(self)).into_response()
    }
}

/// Each of these rolls the handler's writes back. The status decides what a retry gets.
pub enum Refusal {
    NoUser,
    BadAmount,
    /// 412 leaves the key free, so the client can look at the account and send the same request.
    Changed,
    /// 409 is final: a retry gets the same answer.
    AlreadyBooked,
    /// So is 422, even after a deposit. Another try needs another `request_id`.
    InsufficientFunds,
    /// In a transaction even a 500 leaves the key free.
    Database(sqlx::Error),
    NoTransaction(TxError),
}

impl From<sqlx::Error> for Refusal {
    fn from(error: sqlx::Error) -> Self {
        match error.as_database_error() {
            Some(error) if error.is_unique_violation() => Self::AlreadyBooked,
            _ => Self::Database(error),
        }
    }
}

impl From<TxError> for Refusal {
    fn from(error: TxError) -> Self {
        Self::NoTransaction(error)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, error) = match self {
            Self::NoUser => (StatusCode::UNAUTHORIZED, "send a valid bearer token"),
            Self::BadAmount => (StatusCode::BAD_REQUEST, "amount must be 1 to 1,000,000,000"),
            Self::Changed => (StatusCode::PRECONDITION_FAILED, "the account has changed"),
            Self::AlreadyBooked => (StatusCode::CONFLICT, "this request_id is already booked"),
            Self::InsufficientFunds => (StatusCode::UNPROCESSABLE_ENTITY, "insufficient funds"),
            Self::Database(error) => {
                tracing::error!(%error, "a statement failed");
                (StatusCode::INTERNAL_SERVER_ERROR, "nothing was booked; try again")
            }
            Self::NoTransaction(error) => return error.into_response(),
        };
        (status, Json(json!({ "error": error }))).into_response()
    }
}
