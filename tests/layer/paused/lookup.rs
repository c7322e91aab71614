//! From a user and a key to the record's id, and that id as text.

use http::Method;
use tower_once::store::MemoryStore;
use tower_once::{Attempt, Identity, JobFailure, Jobs, OnceLayer, RecordId, RejectionKind, Scope};

use crate::kit::{Handler, form, keyed, once, order, users};

#[tokio::test]
async fn support_gets_the_id_that_the_handler_had() {
    let visitor = || keyed().without("x-user").header("cookie", "sid=ann");
    let at_host = |submit: crate::kit::Submit| submit.header("host", "a.example");
    let or_cookie = || users().or(Scope::cookie("sid"));
    for (scope, submit, user) in [
        (users(), keyed(), &["ann"][..]),
        (Scope::shared(), keyed(), &[]),
        (or_cookie(), keyed(), &["ann"]),
        (or_cookie(), visitor(), &["", "ann"]),
        (users().or(Scope::shared()), visitor(), &[""]),
        (Scope::host().and(users()), at_host(keyed()), &["A.example:443", "ann"]),
        (or_cookie().and(Scope::host()), at_host(visitor()), &["", "ann", "a.example"]),
    ] {
        let layer = OnceLayer::builder(MemoryStore::new(), scope).namespace("shop");
        let (handler, layer) = (Handler::default(), layer.build().unwrap());
        assert_eq!(submit.send(&handler.router().layer(layer.clone())).await, "201 run 1");
        for (path, key) in [("/orders", "k"), ("/orders?page=2", "\"k\"")] {
            let id = layer.record_id(user, &Method::POST, path, key).unwrap();
            assert_eq!(id, handler.attempt(1).record_id(), "{user:?}");
        }
    }
}

#[tokio::test]
async fn a_token_is_looked_up_as_a_key() {
    let (handler, layer) = (Handler::default(), once().identity(Identity::Token).build().unwrap());
    let token = layer.issue_token(&order().head()).await.unwrap();
    form(&token, "tea").send(&handler.router().layer(layer.clone())).await;
    let id = layer.record_id(&["ann"], &Method::POST, "/orders", token.as_str());
    assert_eq!(id.unwrap(), handler.attempt(1).record_id());
}

#[test]
fn a_lookup_that_no_request_could_match_is_an_error() {
    let layer = once().build().unwrap();
    let kind = |user, key| layer.record_id(user, &Method::POST, "/", key).unwrap_err().kind();
    for user in [&[][..], &[""], &["a.example", "ann"]] {
        assert_eq!(kind(user, "k"), RejectionKind::ScopeMissing);
    }
    assert_eq!(kind(&["ann"], ""), RejectionKind::KeyInvalid);
}

#[test]
fn with_serde_an_id_is_its_hexadecimal_text() {
    let (id, json) = (RecordId::from_bytes([0xab; 32]), format!("\"{}\"", "ab".repeat(32)));
    assert_eq!(serde_json::to_string(&id).unwrap(), json);
    assert_eq!(serde_json::from_reader::<_, RecordId>(json.as_bytes()).unwrap(), id);
    let error = serde_json::from_str::<RecordId>("\"ab\"").unwrap_err();
    assert!(error.to_string().contains("64 hexadecimal digits"), "{error}");
}

#[tokio::test]
async fn a_jobs_id_comes_from_its_scope_and_key() {
    let jobs = Jobs::builder(MemoryStore::new()).namespace("shop").build().unwrap();
    let job = async |attempt: Attempt| Ok::<_, JobFailure<std::io::Error>>(attempt.record_id());
    let id = jobs.run("payouts", "m-1", job).await.unwrap().value;
    assert_eq!(jobs.record_id("payouts", "m-1"), id);
    assert_ne!(jobs.record_id("payouts", "m-2"), id);
}
