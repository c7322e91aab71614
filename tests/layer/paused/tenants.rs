//! Scopes for tenants and visitors, and locks that know a user by id.

use tower_once::store::{MemoryStore, Store};
use tower_once::{LockLayer, OnceLayer, Scope};

use crate::kit::{Handler, Submit, keyed, order, users};

fn behind(scope: Scope) -> axum::Router {
    Handler::default().behind(OnceLayer::builder(MemoryStore::new(), scope))
}

#[tokio::test]
async fn each_host_has_its_own_records_however_it_is_spelled() {
    let app = behind(Scope::host().and(users()));
    let at = |host: &str| keyed().header("host", host);
    assert_eq!(at("a.example").send(&app).await, "201 run 1");
    assert_eq!(at("b.example").send(&app).await, "201 run 2");
    assert_eq!(at("a.example:8080").send(&app).await, "201 run 3");
    assert_eq!(at("a.example").user("bob").send(&app).await, "201 run 4");
    for host in ["A.Example", "a.example:443", "a.example:80", "a.example.", " a.example "] {
        assert_eq!(at(host).send(&app).await, "201 run 1 again", "{host}");
    }
    let over_http2 = keyed().to("POST", "https://A.example:443/orders");
    assert_eq!(over_http2.send(&app).await, "201 run 1 again");
    assert_eq!(over_http2.clone().header("host", "a.example").send(&app).await, "201 run 1 again");

    for unclear in [
        keyed(),
        at(""),
        at("a example"),
        at("a.example").without("x-user"),
        at("a.example").also("host", "b.example"),
        over_http2.header("host", "b.example"),
    ] {
        assert_eq!(unclear.send(&app).await, "401 scope-missing");
    }
}

#[tokio::test]
async fn no_two_pairs_are_one_user() {
    let header = |name: &'static str| {
        Scope::from_fn(move |head| Some(head.headers.get(name)?.to_str().ok()?.to_owned()))
    };
    let app = behind(header("x-a").and(header("x-b")).or(header("x-c").and(header("x-d"))));
    let pairs: [Submit; 4] = [
        keyed().header("x-a", "1/2").header("x-b", "3"),
        keyed().header("x-a", "1").header("x-b", "2/3"),
        keyed().header("x-a", "2/3").header("x-b", "1"),
        keyed().header("x-c", "1").header("x-d", "2/3"),
    ];
    for (run, pair) in (1..).zip(pairs) {
        assert_eq!(pair.send(&app).await, &*format!("201 run {run}"));
        assert_eq!(pair.send(&app).await, &*format!("201 run {run} again"));
    }
    let bad = users().and(Scope::header("a b"));
    assert!(OnceLayer::builder(MemoryStore::new(), bad).build().is_err());
}

#[tokio::test]
async fn layers_that_lock_by_user_id_exclude_each_other_whatever_their_scopes() {
    let from_fn = || Scope::from_fn(|head| head.headers["x-user"].to_str().ok().map(str::to_owned));
    for (by_user_id, expected) in [(true, "409 busy"), (false, "201 run 2")] {
        let (handler, store) = (Handler::default(), MemoryStore::new());
        let [first, second] = [users(), from_fn()].map(|scope| {
            let lock = LockLayer::builder(store.clone(), scope);
            let lock = if by_user_id { lock.by_user_id() } else { lock };
            handler.router().layer(lock.build().unwrap())
        });
        let holder = order().doing("hold").spawn(&first);
        handler.has_started(1).await;
        assert_eq!(order().send(&second).await, expected);
        assert_eq!(order().user("bob").send(&second).await.status, 201);
        handler.release();
        assert_eq!(holder.await.unwrap(), "201 run 1");
    }
}

#[tokio::test]
async fn a_visitor_with_no_key_never_gets_anothers_response() {
    let signed_in = || order().header("host", "a.example");
    let visitor = || signed_in().without("x-user");
    for scope in [
        users().or(Scope::shared()),
        users().or(Scope::host()),
        Scope::host().and(users().or(Scope::shared())),
        Scope::header("host").and(users()).or(Scope::header("host").and(Scope::shared())),
    ] {
        let (handler, store) = (Handler::default(), MemoryStore::new());
        let app = handler.behind(OnceLayer::builder(store.clone(), scope));
        assert_eq!(visitor().send(&app).await, "201 run 1");
        assert_eq!(visitor().send(&app).await, "409 duplicate");
        let record = store.read(handler.attempt(1).record_id()).await.unwrap().unwrap();
        assert!(!record.value.windows(5).any(|bytes| bytes == b"run 1"));
        for (run, submit) in [(2, visitor().key("k")), (3, signed_in())] {
            assert_eq!(submit.send(&app).await, &*format!("201 run {run}"));
            assert_eq!(submit.send(&app).await, &*format!("201 run {run} again"));
        }
    }
}

#[tokio::test]
async fn a_visitor_does_not_get_a_response_that_another_instance_stored() {
    let (handler, store) = (Handler::default(), MemoryStore::new());
    let [storing, falling_back] = [Scope::shared(), users().or(Scope::shared())]
        .map(|scope| handler.behind(OnceLayer::builder(store.clone(), scope)));
    let visitor = order().without("x-user");
    assert_eq!(visitor.send(&storing).await, "201 run 1");
    assert_eq!(visitor.send(&storing).await, "201 run 1 again");
    assert_eq!(visitor.send(&falling_back).await, "409 duplicate");
}
