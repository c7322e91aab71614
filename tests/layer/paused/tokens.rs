//! Where tokens are read from, and how long they last.

use tokio::time::sleep;
use tower_once::store::{MemoryStore, Store, Write};
use tower_once::{Identity, OnceLayer, RejectionKind};

use crate::faulty::{Fault, Faulty};
use crate::kit::{Handler, SECOND, form, once, order, users};

#[tokio::test]
async fn a_token_comes_in_a_multipart_form_or_the_header() {
    let (handler, layer) = (Handler::default(), once().identity(Identity::Token).build().unwrap());
    let app = handler.router().layer(layer.clone());
    let issue = async || layer.issue_token(&order().head()).await.unwrap();
    let token = issue().await;
    assert!(!format!("{token:?}").contains(token.as_str()));
    let part = format!(
        "--b\r\nContent-Disposition: form-data; name=\"_once\"\r\n\r\n{token}\r\n--b--\r\n"
    );
    let multipart = order().body("multipart/form-data; boundary=b", part);
    for (run, submit) in [(1, multipart), (2, order().key(issue().await.as_str()))] {
        assert_eq!(submit.send(&app).await, &*format!("201 run {run}"));
        assert_eq!(submit.send(&app).await, &*format!("201 run {run} again"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_does_not_move_the_first_expiry() {
    let (handler, layer) = (Handler::default(), once().identity(Identity::Token).build().unwrap());
    let app = handler.router().layer(layer.clone());
    let token = layer.issue_token(&order().head()).await.unwrap();
    for run in 1..=2 {
        sleep(899 * SECOND).await;
        assert_eq!(form(&token, "").doing("400").send(&app).await, &*format!("400 run {run}"));
    }
    sleep(3 * SECOND).await;
    assert_eq!(form(&token, "tea").send(&app).await, "400 token-invalid");
    assert_eq!(handler.runs(), 2);
}

#[tokio::test]
async fn issuing_costs_one_call_and_says_why_it_fails() {
    let store = Faulty::memory();
    let layer = OnceLayer::builder(store.clone(), users()).build().unwrap();
    layer.issue_token(&order().head()).await.unwrap();
    assert_eq!(store.calls(), ["insert"]);
    let nobody = layer.issue_token(&order().without("x-user").head()).await;
    assert_eq!(nobody.unwrap_err().kind(), RejectionKind::ScopeMissing);
    store.set(Fault::Down);
    let rejection = layer.issue_token(&order().head()).await.unwrap_err();
    assert_eq!(rejection.kind(), RejectionKind::StoreUnavailable);
    assert_eq!(std::error::Error::source(&rejection).unwrap().to_string(), "down");
}

#[tokio::test]
async fn a_store_error_in_a_handler_that_may_have_had_an_effect_is_no_plain_failure() {
    let store = Faulty::memory();
    store.set(Fault::Down);
    let (handler, forms) =
        (Handler::default(), OnceLayer::builder(store, users()).build().unwrap());
    let counted = handler.clone();
    let order_and_show_a_form = move |head: http::request::Parts| async move {
        counted.count(None);
        forms.issue_token(&head).await.map(|token| token.to_string())
    };
    let app = axum::Router::new().fallback(order_and_show_a_form).layer(once().build().unwrap());
    for _ in 0..2 {
        assert_eq!(order().send(&app).await, "500 in-doubt");
    }
    assert_eq!(handler.runs(), 1);
}

/// Records outlive releases, so these values can never change.
#[tokio::test]
async fn a_tokens_record_id_and_payload_are_pinned() {
    let store = MemoryStore::new();
    let id = "a4adb046da8f19b670e9534a322c97c0731421ecff9e428949400481dc399858".parse().unwrap();
    let issued = [&[1, 16][..], &[0; 16], &[2, 16], &[0; 16]].concat();
    store.insert(Write::new(id, issued.into(), 60 * SECOND)).await.unwrap();
    let app = Handler::default()
        .behind(OnceLayer::builder(store.clone(), users()).identity(Identity::Token));
    assert_eq!(order().key("t").send(&app).await, "201 run 1");
    let done = store.read(id).await.unwrap().unwrap().value;
    assert_eq!(
        hex::encode(&done[21..53]),
        "49f9a62bf6ad7834be7e03c57bec77c57ada09c1fedaf7d4421563d9eb5688a9"
    );
}
