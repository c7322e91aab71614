//! The client's half against the real layers, over real connections.

use std::net::SocketAddr;
use std::time::Duration;

use axum::{Router, routing};
use bytes::Bytes;
use http::{Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::TokioExecutor;
use tower::{ServiceBuilder, ServiceExt};
use tower_once::client::{KeyLayer, RetryPolicy};
use tower_once::store::MemoryStore;
use tower_once::{LockLayer, Scope};

use crate::examples::client::{self as example, proxy};
use crate::support::{Gate, Runs, code, is_replay, listen, once, post, send, serve};

const LONG: usize = 100_000;

/// Pays with a long receipt, once `gate` is open.
fn payments(runs: &Runs, gate: &Gate, status: StatusCode) -> Router {
    let (runs, gate) = (runs.clone(), gate.clone());
    let pay = async move || {
        runs.add();
        gate.passed().await;
        (status, "x".repeat(LONG))
    };
    Router::new().route("/payments", routing::post(pay))
}

async fn behind_proxy(status: StatusCode, losses: usize, let_through: u64) -> (SocketAddr, Runs) {
    let (runs, gate) = (Runs::default(), Gate::default());
    gate.open();
    let server = serve(payments(&runs, &gate, status).layer(once().build().unwrap())).await;
    let (listener, address) = listen().await;
    tokio::spawn(proxy::run(listener, server, losses, let_through));
    (address, runs)
}

/// Returns as soon as a response has its head.
async fn pay(
    to: SocketAddr,
    key: Option<&str>,
    attempts: Runs,
) -> Result<Response<Incoming>, Error> {
    let pause = Duration::from_millis(10);
    let policy = RetryPolicy::new().max_retries(1000).backoff(pause, pause).max_retry_after(pause);
    let client = ServiceBuilder::new()
        .layer(KeyLayer::new())
        .retry(policy)
        .map_request(move |request| {
            attempts.add();
            request
        })
        .service(Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>());
    let request =
        key.iter().fold(post(to, "/payments"), |r, key| r.header("idempotency-key", *key));
    client.oneshot(request.body(Full::default()).unwrap()).await
}

#[tokio::test]
async fn lost_responses_end_in_one_effect_and_a_success() {
    let runs = Runs::default();
    let response = example::pay_through_bad_network(runs.0.clone()).await.unwrap();
    assert_eq!((response.status(), is_replay(&response)), (StatusCode::OK, true));
    assert_eq!((response.body().as_ref(), runs.count()), (&b"payment 1"[..], 1));
}

#[tokio::test]
async fn a_lost_failure_ends_as_in_doubt_after_one_retry() {
    for status in [StatusCode::INTERNAL_SERVER_ERROR, StatusCode::SERVICE_UNAVAILABLE] {
        let (address, runs) = behind_proxy(status, 1, 0).await;
        let attempts = Runs::default();
        let response = pay(address, None, attempts.clone()).await.unwrap();
        assert_eq!((code(&response), attempts.count(), runs.count()), (Some("in-doubt"), 2, 1));
    }
}

#[tokio::test]
async fn a_handlers_own_503_goes_to_the_caller() {
    let (address, runs) = behind_proxy(StatusCode::SERVICE_UNAVAILABLE, 0, 0).await;
    let attempts = Runs::default();
    let response = pay(address, None, attempts.clone()).await.unwrap();
    assert_eq!((response.status().as_u16(), attempts.count(), runs.count()), (503, 1, 1));
}

#[tokio::test]
async fn a_body_that_breaks_off_fails_in_the_callers_hands_and_its_key_fetches_it_again() {
    let (address, runs) = behind_proxy(StatusCode::OK, 1, 1000).await;
    let attempts = Runs::default();
    let response = pay(address, Some("mine"), attempts.clone()).await.unwrap();
    assert_eq!(response.status(), 200);
    assert!(response.into_body().collect().await.is_err());
    assert_eq!(attempts.count(), 1);

    let again = pay(address, Some("mine"), attempts).await.unwrap();
    assert_eq!(again.into_body().collect().await.unwrap().to_bytes().len(), LONG);
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_body_that_is_read_inside_the_retries_is_retried() {
    let (address, runs) = behind_proxy(StatusCode::OK, 2, 1000).await;
    let response = tokio::spawn(example::pay(address)).await.unwrap().unwrap();
    assert_eq!((response.body().len(), is_replay(&response), runs.count()), (LONG, true, 1));
}

#[tokio::test]
async fn in_flight_and_busy_are_waited_out() {
    // The first has the same key, and so is in flight, or another, and so holds the lock.
    for (first_key, expected_runs) in [("mine", 1), ("another", 2)] {
        let (runs, gate, attempts) = (Runs::default(), Gate::default(), Runs::default());
        let lock = LockLayer::builder(MemoryStore::new(), Scope::shared()).build().unwrap();
        let app = payments(&runs, &gate, StatusCode::OK).layer(lock).layer(once().build().unwrap());
        let address = serve(app).await;
        tokio::spawn(send(post(address, "/payments").header("idempotency-key", first_key), ""));
        runs.reach(1).await;

        let call = tokio::spawn(pay(address, Some("mine"), attempts.clone()));
        attempts.reach(3).await;
        gate.open();
        assert_eq!(call.await.unwrap().unwrap().status(), 200);
        assert_eq!(runs.count(), expected_runs);
    }
}
