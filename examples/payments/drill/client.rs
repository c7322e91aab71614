//! A customer's app. It keeps its key until it has a final answer.

use std::time::Duration;

use axum::http::StatusCode;
use reqwest_middleware::reqwest;
use tokio::time::sleep;
use tower_once::BoxError;

use crate::api::random_id;

pub struct Client {
    pub token: String,
    key: String,
    cents: i64,
    http: reqwest::Client,
}

impl Client {
    pub fn new(cents: i64) -> Result<Self, BoxError> {
        let http = reqwest::Client::builder().no_proxy().build()?;
        Ok(Self { token: random_id(), key: random_id(), cents, http })
    }

    /// Sends the same request until an answer has no `Retry-After`. The caller bounds the time.
    pub async fn pay(&self, shop: &str) -> StatusCode {
        loop {
            let request = (self.http.post(format!("{shop}/payments")).bearer_auth(&self.token))
                .header("idempotency-key", &self.key)
                .header("content-type", "application/json")
                .body(format!(r#"{{"cents": {}}}"#, self.cents));
            let pause = match request.send().await {
                Ok(response) => match response.headers().get("retry-after") {
                    Some(seconds) => seconds.to_str().ok().and_then(|text| text.parse().ok()),
                    None => return response.status(),
                },
                Err(_) => None,
            };
            sleep(Duration::from_secs(pause.unwrap_or(1))).await;
        }
    }
}
