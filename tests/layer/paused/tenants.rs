//! Scopes for tenants and visitors, and locks that know a user by id.

use tokio::time::sleep;
use tower_once::store::{MemoryStore, Store, Write};
use tower_once::{Identity, LockLayer, OnceLayer, Scope};

use crate::kit::{Handler, SECOND, Submit, keyed, order, users};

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
async fn locks_of_one_name_exclude_each_other_unless_a_visitor_could_choose_the_id() {
    let from_fn = || Scope::from_fn(|head| head.headers["x-user"].to_str().ok().map(str::to_owned));
    let tenant = |user| Scope::host().and(user);
    for (first, second, by_user_id, expected) in [
        (users(), from_fn(), false, "409 busy"),
        (users(), Scope::extension(|id: &String| id.clone()), false, "409 busy"),
        (users(), Scope::header("x-id"), false, "409 busy"),
        (tenant(users()), tenant(from_fn()), false, "409 busy"),
        (users(), Scope::cookie("id"), false, "201 run 2"),
        (users(), Scope::header("x-none").or(from_fn()), false, "201 run 2"),
        (tenant(users()), tenant(Scope::cookie("id")), false, "201 run 2"),
        (users(), Scope::cookie("id"), true, "409 busy"),
        (users(), Scope::header("x-none").or(from_fn()), true, "409 busy"),
    ] {
        let (handler, store, case) =
            (Handler::default(), MemoryStore::new(), format!("{second:?}"));
        let first =
            handler.router().layer(LockLayer::builder(store.clone(), first).build().unwrap());
        let second = LockLayer::builder(store, second);
        let second = if by_user_id { second.by_user_id() } else { second };
        let second = handler.router().layer(second.build().unwrap());
        let from = |id: &str| {
            let mut submit =
                order().user(id).header("x-id", id).header("cookie", format!("id={id}"));
            submit.0.extensions_mut().insert(id.to_owned());
            submit.header("host", "a.example")
        };
        let holder = from("ann").doing("hold").spawn(&first);
        handler.has_started(1).await;
        assert_eq!(from("ann").send(&second).await, expected, "{case}");
        assert_eq!(from("bob").send(&second).await.status, 201);
        handler.release();
        assert_eq!(holder.await.unwrap(), "201 run 1");
    }
}

#[tokio::test(start_paused = true)]
async fn a_visitor_with_no_key_never_gets_anothers_response() {
    let signed_in = || order().header("host", "a.example");
    let visitor = || signed_in().without("x-user").doing("303");
    for scope in [
        users().or(Scope::shared()),
        users().or(Scope::host()),
        Scope::host().and(users().or(Scope::shared())),
        Scope::header("host").and(users()).or(Scope::header("host").and(Scope::shared())),
    ] {
        let (handler, store) = (Handler::default(), MemoryStore::new());
        let app = handler.behind(OnceLayer::builder(store.clone(), scope));
        assert_eq!(visitor().send(&app).await, "303 run 1");
        assert_eq!(visitor().send(&app).await, "409 duplicate");
        let record = store.read(handler.attempt(1).record_id()).await.unwrap().unwrap();
        assert!(!record.value.windows(5).any(|bytes| bytes == b"run 1"));
        for (run, submit) in [(2, visitor().key("k")), (3, signed_in().doing("303"))] {
            let first = submit.send(&app).await.summary();
            assert!(first.ends_with(&format!("run {run}")), "{first}");
            assert_eq!(submit.send(&app).await, &*format!("{first} again"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_names_no_person_shares_no_response_without_a_key() {
    for scope in [Scope::shared(), Scope::host(), Scope::host().and(Scope::shared())] {
        for identity in [Identity::KeyOrContent, Identity::Content] {
            let handler = Handler::default();
            let once = OnceLayer::builder(MemoryStore::new(), scope.clone()).identity(identity);
            let app = handler.behind(once.replay_set_cookie(true));
            let visitor = order().header("host", "a.example").doing("hold 303 cookies");
            let [first, overlapping] = [(); 2].map(|()| visitor.spawn(&app));
            sleep(SECOND).await;
            handler.release();
            assert_eq!(first.await.unwrap(), "303 run 1");
            for other in [overlapping.await.unwrap(), visitor.send(&app).await] {
                assert_eq!(other, "409 duplicate", "{scope:?}");
                assert!(other.cookies().is_empty());
            }
            assert_eq!(handler.runs(), 1);
        }
    }
}

/// A release has stored whole responses under such a scope.
#[tokio::test(start_paused = true)]
async fn a_visitor_does_not_get_a_response_that_is_stored_all_the_same() {
    let (handler, stores) = (Handler::default(), [(); 3].map(|()| MemoryStore::new()));
    let [own, shared, filled] = [(0, users()), (1, Scope::shared()), (2, Scope::shared())]
        .map(|(at, scope)| handler.behind(OnceLayer::builder(stores[at].clone(), scope)));
    for app in [&own, &shared] {
        assert_eq!(order().doing("303").send(app).await.status, 303);
    }
    let whole = stores[0].read(handler.attempt(1).record_id()).await.unwrap().unwrap();
    let write = Write::new(handler.attempt(2).record_id(), whole.value, whole.ttl);
    stores[2].insert(write).await.unwrap();
    assert_eq!(order().send(&own).await, "303 run 1 again");
    assert_eq!(order().send(&filled).await, "409 duplicate");
    assert_eq!(handler.runs(), 2);
}
