//! The work behind every route. It counts each user's runs, and does as the request says.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use testbed::eventually;
use tokio::sync::watch;

/// A longer body or job's value is not stored.
pub const MAX_STORED: usize = 200;

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

#[derive(Clone, Default)]
pub struct Handler {
    runs: Arc<Mutex<HashMap<String, usize>>>,
    released: watch::Sender<bool>,
}

impl Handler {
    /// Obeys `x-do`, which is no part of the payload: `hold`, `large`, or a status.
    pub async fn run(&self, headers: &HeaderMap, downstream_id: &str) -> (StatusCode, String) {
        let (user, order) = (header(headers, "x-user"), header(headers, "x-do"));
        *self.runs.lock().unwrap().entry(user.to_owned()).or_default() += 1;
        if order == "hold" {
            self.released.subscribe().wait_for(|released| *released).await.unwrap();
        }
        let padding = if order == "large" { ".".repeat(MAX_STORED) } else { String::new() };
        let body = format!("{} {downstream_id}{padding}", header(headers, "x-name"));
        (order.parse().unwrap_or(StatusCode::CREATED), body)
    }

    pub async fn respond(&self, headers: &HeaderMap, downstream_id: &str) -> Response {
        let (status, body) = self.run(headers, downstream_id).await;
        let mut response = (status, body).into_response();
        for receipt in ["one", "two"] {
            response.headers_mut().append("x-receipt", receipt.parse().unwrap());
        }
        response
    }

    pub fn runs(&self, user: &str) -> usize {
        self.runs.lock().unwrap().get(user).copied().unwrap_or(0)
    }

    pub async fn has_started(&self, user: &str) {
        let what = format!("the run of {user} starts");
        eventually(&what, || async { (self.runs(user) > 0).then_some(()) }).await;
    }

    /// Lets every run that holds go on.
    pub fn release(&self) {
        self.released.send_replace(true);
    }
}
