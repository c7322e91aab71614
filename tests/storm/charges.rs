//! A handler with one effect at the provider, and the reconciler that looks it up.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, TcpStream};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::Arc;

use axum::routing::{MethodRouter, post};
use http::{Response, StatusCode};
use tower_once::{Attempt, BoxError, Doubt, Resolution};

use crate::ledger::Kind;
use crate::provider::{Provider, booking};
use crate::server::work;

pub const FOUND: &str = "reconciled as done";

/// If the file `trap` exists, the first run removes it and pauses its process before its call.
pub fn handler(provider: Arc<Provider>, trap: Option<PathBuf>) -> MethodRouter {
    post(|attempt: Attempt, submit: String| async move {
        let (id, submit) = (attempt.downstream_id(), submit.parse().unwrap());
        if trap.is_some_and(|trap| fs::remove_file(trap).is_ok()) {
            pause_and_then_send(provider.port, &booking(&id, submit, Kind::Charge));
            return Err(StatusCode::BAD_GATEWAY);
        }
        work().await;
        if rand::random_ratio(1, 50) {
            return Err(StatusCode::SERVICE_UNAVAILABLE);
        }
        let receipt = provider.book(id, submit, Kind::Charge).await;
        work().await;
        receipt.map(|receipt| receipt.to_string()).map_err(|_| StatusCode::BAD_GATEWAY)
    })
}

/// With no await in between, at which the layer could drop the run.
fn pause_and_then_send(port: u16, call: &str) {
    let mut provider = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    let stop = format!("kill -STOP {}", process::id());
    Command::new("sh").args(["-c", &stop]).status().unwrap();
    provider.write_all(call.as_bytes()).unwrap();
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
