//! The hyper example.

use std::future::pending;
use std::net::SocketAddr;

use futures_util::future::join_all;
use http::{Version, request};
use tokio::time::timeout;

use crate::examples::hyper::{serve, sign_in::Users};
use crate::support::{Gate, PATIENCE, Runs, code, is_replay, listen, post, send};

fn users() -> Users {
    Users::new(&[("7", "token-7"), ("8", "token-8")])
}

async fn start() -> (SocketAddr, Runs) {
    let ((listener, address), runs) = (listen().await, Runs::default());
    tokio::spawn(serve(listener, users(), runs.0.clone(), pending::<()>()));
    (address, runs)
}

fn order(address: SocketAddr, user: &str) -> request::Builder {
    post(address, "/orders").header("authorization", format!("Bearer token-{user}"))
}

#[tokio::test]
async fn a_retry_is_replayed_over_either_protocol() {
    let (address, runs) = start().await;
    let keyed = || order(address, "7").header("idempotency-key", "a1");
    let first = send(keyed(), "two teas").await;
    assert_eq!((first.status().as_u16(), is_replay(&first)), (201, false));
    assert_eq!(first.body(), "order 1: two teas\n");
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let retry = send(keyed().version(version), "two teas").await;
        assert_eq!((retry.version(), retry.status()), (version, first.status()));
        assert_eq!((retry.body(), is_replay(&retry)), (first.body(), true));
    }
    assert_eq!(code(&send(keyed(), "three teas").await), Some("key-reused"));
    assert_eq!(runs.count(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_clicks_run_once_for_each_user() {
    let (address, runs) = start().await;
    let users = ["7", "8"].into_iter().cycle().take(16);
    let responses = join_all(users.map(|user| send(order(address, user), "tea"))).await;
    // A click that comes after the first has ended is refused.
    assert!(responses.iter().all(|it| it.status() == 201 || code(it) == Some("duplicate")));
    assert_eq!(responses.iter().filter(|it| it.status() == 201 && !is_replay(it)).count(), 2);
    assert_eq!(code(&send(post(address, "/orders"), "tea").await), Some("scope-missing"));
    assert_eq!(send(order(address, "9"), "tea").await.status(), 401);
    assert_eq!(runs.count(), 2);
}

#[tokio::test]
async fn the_server_stops_when_told() {
    let ((listener, address), stop) = (listen().await, Gate::default());
    let server = tokio::spawn(serve(listener, users(), Runs::default().0, stop.clone().passed()));
    assert_eq!(send(order(address, "7"), "tea").await.status(), 201);
    stop.open();
    timeout(PATIENCE, server).await.unwrap().unwrap().unwrap();
}
