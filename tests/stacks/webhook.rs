//! The webhook example.

use std::future::pending;
use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use http::Response;
use sha2::Sha256;

use crate::examples::webhook::serve;
use crate::support::{Runs, code, is_replay, listen, post, send};

const SECRET: &str = "the test's secret";
const EVENT: &str = r#"{"id":"evt_1","type":"invoice.paid","attempt":1}"#;

async fn start() -> (SocketAddr, Runs) {
    let ((listener, address), runs) = (listen().await, Runs::default());
    tokio::spawn(serve(listener, SECRET, runs.0.clone(), pending::<()>()));
    (address, runs)
}

async fn deliver_signed(to: SocketAddr, event: &str, secret: &str, age: u64) -> Response<Bytes> {
    let timestamp = UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    let signature = mac.chain_update(format!("{timestamp}.{event}")).finalize().into_bytes();
    let request = post(to, "/events")
        .header("content-type", "application/json")
        .header("x-timestamp", timestamp)
        .header("x-signature", hex::encode(signature));
    send(request, event.to_owned()).await
}

async fn deliver(to: SocketAddr, event: &str) -> Response<Bytes> {
    deliver_signed(to, event, SECRET, 0).await
}

#[tokio::test]
async fn a_redelivery_is_known_by_its_event_id_alone() {
    let (address, runs) = start().await;
    let first = deliver(address, EVENT).await;
    let again =
        deliver(address, r#"{ "attempt": 2, "type": "invoice.paid", "id": "evt_1" }"#).await;
    assert_eq!((again.status().as_u16(), again.body()), (200, first.body()));
    assert_eq!((is_replay(&again), runs.count()), (true, 1));

    let other = deliver(address, &EVENT.replace("evt_1", "evt_2")).await;
    assert_eq!((is_replay(&other), runs.count()), (false, 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_deliveries_run_once() {
    let (address, runs) = start().await;
    for response in join_all((0..16).map(|_| deliver(address, EVENT))).await {
        assert!(response.status() == 200 || code(&response) == Some("in-flight"));
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn a_bad_signature_neither_takes_an_id_nor_reads_its_response() {
    let (address, runs) = start().await;
    for runs_so_far in [0, 1] {
        let unsigned = send(post(address, "/events"), EVENT).await;
        let wrong = deliver_signed(address, EVENT, "another secret", 0).await;
        let stale = deliver_signed(address, EVENT, SECRET, 3600).await;
        for refused in [unsigned, wrong, stale] {
            assert_eq!((refused.status().as_u16(), refused.body().len()), (401, 0));
        }
        assert_eq!(runs.count(), runs_so_far);
        assert_eq!(deliver(address, EVENT).await.body(), "event 1 handled\n");
    }
}

#[tokio::test]
async fn an_event_with_no_usable_id_is_refused() {
    let (address, runs) = start().await;
    for (event, refusal) in [
        (r#"{"type":"invoice.paid"}"#, "key-missing"),
        ("not JSON", "key-missing"),
        (r#"{"id":"","type":"invoice.paid"}"#, "key-invalid"),
    ] {
        assert_eq!(code(&deliver(address, event).await), Some(refusal));
    }
    assert_eq!(runs.count(), 0);
}
