//! What a retry meets when the settings change under it, as `docs/operations.md` lists.

use axum::{Router, routing};
use tower_once::store::MemoryStore;
use tower_once::{Identity, OnceLayer, Payload, Scope};

use crate::support::{Runs, code, post, send, serve};

#[tokio::test]
async fn only_the_listed_changes_hide_a_record() {
    let (store, runs) = (MemoryStore::new(), Runs::default());
    let on = |scope| OnceLayer::builder(store.clone(), scope);
    let same = || on(Scope::header("x-user"));
    let minute = std::time::Duration::from_mins(1);
    let deploys = [
        ("the first", same(), "/v1", 1, None),
        ("limits", same().lease(minute).retention(minute).wait(minute), "/v1", 0, None),
        ("a source at the end", on(Scope::header("x-user").or(Scope::shared())), "/v1", 0, None),
        ("a required key", same().identity(Identity::Key), "/v1", 0, None),
        ("an ignored payload", same().payload(Payload::Ignore), "/v1", 0, None),
        ("another payload", same().payload(Payload::Bytes), "/v1", 0, Some("key-reused")),
        ("namespace", same().namespace("new"), "/v1", 1, None),
        ("source", on(Scope::cookie("user")), "/v1", 1, None),
        ("prefix", same(), "/v2", 1, None),
        ("identity", same().identity(Identity::Content), "/v1", 1, None),
        (
            "keyless payload",
            same().identity(Identity::Content).payload(Payload::Bytes),
            "/v1",
            1,
            None,
        ),
    ];
    for (change, once, prefix, new_runs, refusal) in deploys {
        let (before, counter) = (runs.count(), runs.clone());
        let pay = routing::post(async move || counter.add().to_string());
        let app = Router::new().route("/pay", pay).layer(once.build().unwrap());
        let address = serve(Router::new().nest(prefix, app)).await;
        let request = post(address, &format!("{prefix}/pay")).header("idempotency-key", "k");
        let response = send(request.header("x-user", "7").header("cookie", "user=7"), "500").await;
        assert_eq!((runs.count() - before, code(&response)), (new_runs, refusal), "{change}");
    }
}
