//! A handler with one effect at the provider, and the reconciler that looks it up.

use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;

use axum::response::IntoResponse;
use axum::routing::{MethodRouter, post};
use http::{Response, StatusCode};
use tower_once::{Attempt, BoxError, Doubt, Outcome, Resolution};

use crate::ledger::Kind;
use crate::limit::Trap;
use crate::provider::{Provider, booking};
use crate::work;

pub const FOUND: &str = "reconciled as done";

pub fn handler(provider: Arc<Provider>, trap: Option<Trap>) -> MethodRouter {
    post(|attempt: Attempt, submit: String| async move {
        let (id, submit) = (attempt.downstream_id(), submit.parse().unwrap());
        if trap.is_some_and(|trap| trap.pause_if_set()) {
            // With no await since the pause, at which the layer could drop the run.
            let mut provider = TcpStream::connect((Ipv4Addr::LOCALHOST, provider.port)).unwrap();
            provider.write_all(booking(&id, submit, Kind::Charge).as_bytes()).unwrap();
            return StatusCode::BAD_GATEWAY.into_response();
        }
        work().await;
        if rand::random_ratio(1, 50) {
            return (StatusCode::SERVICE_UNAVAILABLE, Outcome::Failed, ()).into_response();
        }
        let receipt = provider.book(id, submit, Kind::Charge).await;
        work().await;
        // As a proxy in front of the provider would answer, whether or not the call was booked.
        let relayed = StatusCode::SERVICE_UNAVAILABLE;
        receipt.map(|receipt| receipt.to_string()).map_err(|_| relayed).into_response()
    })
}

pub async fn reconcile(provider: Arc<Provider>, doubt: Doubt) -> Result<Resolution, BoxError> {
    let (Some("/"), Some(id)) = (doubt.path(), doubt.downstream_id()) else {
        return Err("not a charge".into());
    };
    let Some(receipt) = provider.find(id).await? else {
        provider.count("reconciler found nothing").await;
        return Ok(Resolution::NoEffect);
    };
    provider.count(FOUND).await;
    Ok(Resolution::Done(Response::new(receipt.to_string().into())))
}
