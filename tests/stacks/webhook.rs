//! The webhook example.

use std::future::pending;
use std::net::SocketAddr;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures_util::future::join_all;
use hmac::{Hmac, KeyInit, Mac};
use http::{Response, request};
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

/// `id` is the `webhook-id` to sign. The caller sets that header.
fn sign(
    request: request::Builder,
    id: Option<&str>,
    event: &str,
    secret: &str,
    age: u64,
) -> request::Builder {
    let timestamp = UNIX_EPOCH.elapsed().unwrap().as_secs() - age;
    let id = id.map(|id| format!("{id}.")).unwrap_or_default();
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).unwrap();
    let signature = mac.chain_update(format!("{id}{timestamp}.{event}")).finalize().into_bytes();
    request
        .header("content-type", "application/json")
        .header("x-timestamp", timestamp)
        .header("x-signature", hex::encode(signature))
}

async fn deliver_signed(to: SocketAddr, event: &str, secret: &str, age: u64) -> Response<Bytes> {
    send(sign(post(to, "/events"), None, event, secret, age), event.to_owned()).await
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
        (r#"{"id":null}"#, "key-missing"),
        (r#"{"id":{"order":1}}"#, "key-missing"),
        ("not JSON", "key-missing"),
        (r#"{"id":"","type":"invoice.paid"}"#, "key-invalid"),
    ] {
        assert_eq!(code(&deliver(address, event).await), Some(refusal));
    }
    assert_eq!(runs.count(), 0);
}

#[tokio::test]
async fn a_numeric_id_keeps_every_digit() {
    let (address, runs) = start().await;
    // As floating-point numbers, the ids in each pair would be equal.
    let ids = [
        ["820982911946154508", "820982911946154509"],
        ["82098291194615450800000001", "82098291194615450800000002"],
    ];
    for (before, id) in ids.as_flattened().iter().enumerate() {
        let first = deliver(address, &format!(r#"{{"id":{id}}}"#)).await;
        assert_eq!((first.status().as_u16(), is_replay(&first)), (200, false), "{id}");
        let again = deliver(address, &format!(r#"{{ "attempt": 2, "id": {id} }}"#)).await;
        assert_eq!((is_replay(&again), runs.count()), (true, before + 1), "{id}");
    }
}

#[tokio::test]
async fn each_update_to_one_object_runs_once() {
    let (address, runs) = start().await;
    for (update, runs_so_far) in [
        (r#"{"id":7,"state":"open","updated_at":100,"attempt":1}"#, 1),
        (r#"{"id":7,"state":"paid","updated_at":100,"attempt":1}"#, 2),
        (r#"{ "attempt": 2, "updated_at": 100, "state": "open", "id": 7 }"#, 2),
        (r#"{"id":7,"state":"open","updated_at":101,"attempt":1}"#, 3),
    ] {
        let response = send(sign(post(address, "/updates"), None, update, SECRET, 0), update).await;
        assert_eq!((response.status().as_u16(), runs.count()), (200, runs_so_far), "{update}");
    }
}

#[tokio::test]
async fn a_signed_webhook_id_header_names_the_event() {
    let (address, runs) = start().await;
    for (sent, signed, status, runs_so_far) in [
        (Some("msg_1"), Some("msg_1"), 200, 1),
        (Some("msg_1"), Some("msg_1"), 200, 1),
        (Some("msg_2"), Some("msg_2"), 200, 2),
        (Some("msg_3"), Some("msg_2"), 401, 2),
        (Some("msg_3"), None, 401, 2),
        (None, None, 400, 2),
    ] {
        let request = sign(post(address, "/messages"), signed, EVENT, SECRET, 0);
        let request = sent.iter().fold(request, |request, id| request.header("webhook-id", *id));
        let response = send(request, EVENT).await;
        assert_eq!((response.status().as_u16(), runs.count()), (status, runs_so_far), "{sent:?}");
    }
}

#[test]
fn the_manuals_recipe_is_the_tested_one() {
    let example = include_str!("../../examples/webhook.rs");
    for name in ["fn event_id(", "fn update_digest("] {
        let (function, _) = example.split_once(name).unwrap().1.split_once("\n}\n").unwrap();
        assert!(include_str!("../../docs/stacks.md").contains(function), "{name}");
    }
}
