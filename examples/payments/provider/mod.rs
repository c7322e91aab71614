//! The payment provider as the shop calls it. `server.rs` plays the provider itself.

pub mod server;

use std::time::Duration;

use reqwest_middleware::reqwest::{Client, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tower_once::BoxError;

use self::server::{Fault, Ledger};
use crate::api::{Charge, Order};
use crate::drill::stage;

#[derive(Clone)]
pub struct Provider {
    url: String,
    client: Client,
}

impl Provider {
    pub fn new(url: &str, timeout: Duration) -> Result<Self, BoxError> {
        Ok(Self {
            url: url.to_owned(),
            client: Client::builder().no_proxy().timeout(timeout).build()?,
        })
    }

    pub async fn charge(&self, id: String, order: &Order) -> Result<Charge, BoxError> {
        let body = json!({ "reference": id, "customer": order.customer, "cents": order.cents });
        stage("charge", self.post("charges", body)).await
    }

    pub async fn find_charge(&self, id: String) -> Result<Option<Charge>, BoxError> {
        self.get(&format!("charges/{id}")).await
    }

    pub async fn refund(&self, id: String, charge: &str) -> Result<String, BoxError> {
        stage("refund", self.post("refunds", json!({ "reference": id, "charge": charge }))).await
    }

    pub async fn find_refund(&self, id: String) -> Result<Option<String>, BoxError> {
        self.get(&format!("refunds/{id}")).await
    }

    pub async fn send_receipt(&self, id: String, order: &Order) -> Result<(), BoxError> {
        let body = json!({ "reference": id, "customer": order.customer });
        stage("receipt", self.post("receipts", body)).await
    }

    pub async fn ledger(&self) -> Result<Ledger, BoxError> {
        self.get("ledger").await
    }

    pub async fn fail_next_charge(&self, customer: i64, fault: Fault) -> Result<(), BoxError> {
        self.post("faults", json!({ "customer": customer, "fault": fault })).await
    }

    /// A lookup that finds nothing answers `null`. A 404 is an error, since a wrong URL gives one.
    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, BoxError> {
        send(self.client.get(format!("{}/{path}", self.url))).await
    }

    async fn post<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T, BoxError> {
        let request = self.client.post(format!("{}/{path}", self.url));
        send(request.header("content-type", "application/json").body(body.to_string())).await
    }
}

async fn send<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, BoxError> {
    Ok(serde_json::from_slice(&request.send().await?.error_for_status()?.bytes().await?)?)
}
