//! Which requests are the same.

use axum::routing::post;
use axum::{Extension, Router};
use tokio::time::sleep;
use tower_once::store::MemoryStore;
use tower_once::{Identity, LockLayer, OnceLayer, Payload, Scope};

use crate::kit::{Handler, SECOND, Submit, keyed, once, order, users};

/// Sends each twice, and says of each whether the second was kept from running.
async fn guarded<const N: usize>(app: &Router, submits: [Submit; N]) -> [bool; N] {
    let mut guarded = [false; N];
    for (submit, guarded) in submits.iter().zip(&mut guarded) {
        let first = submit.send(app).await.summary();
        let run: usize =
            first.strip_prefix("201 run ").and_then(|run| run.parse().ok()).expect(&first);
        let second = submit.send(app).await;
        *guarded = second != &*format!("201 run {}", run + 1);
        if *guarded && second != &*format!("{first} again") {
            assert_eq!(second, "409 duplicate");
            assert!(
                submit.0.method() != "POST" || !submit.0.headers().contains_key("idempotency-key")
            );
        }
    }
    guarded
}

#[tokio::test]
async fn each_identity_guards_what_it_says() {
    let grpc = || order().body("application/grpc+proto", "call");
    let cases = [
        (Identity::KeyOrContent, [true, true, true, false, false, true, false]),
        (Identity::KeyIfPresent, [true, false, true, false, false, true, false]),
        (Identity::Content, [true, true, true, true, true, true, false]),
    ];
    for (identity, expected) in cases {
        let submits = [
            keyed().to("POST", "/a"),
            order().to("POST", "/b"),
            keyed().to("DELETE", "/c"),
            order().to("PUT", "/d"),
            grpc().to("POST", "/e"),
            grpc().key("k").to("POST", "/f"),
            keyed().to("GET", "/g"),
        ];
        let app = Handler::default().behind(once().identity(identity));
        assert_eq!(guarded(&app, submits).await, expected, "{identity:?}");
    }
}

#[tokio::test]
async fn keys_methods_paths_and_queries_tell_submits_apart() {
    let app = Handler::default().behind(once());
    let submits = [
        keyed(),
        order().key("K"),
        order(),
        keyed().to("PUT", "/orders"),
        keyed().to("POST", "/orders/1"),
        order().to("POST", "/orders?gift=1"),
        order().user("an").key("nk"),
    ];
    assert_eq!(guarded(&app, submits).await, [true; 7]);
    assert_eq!(keyed().to("POST", "/orders?gift=1").send(&app).await, "422 key-reused");
}

#[tokio::test]
async fn a_key_is_the_same_bare_quoted_or_repeated() {
    let handler = Handler::default();
    let app = handler.behind(once());
    assert_eq!(order().key(r#""a\"b c""#).send(&app).await, "201 run 1");
    assert_eq!(handler.attempt(1).key(), Some(r#"a"b c"#));
    assert_eq!(order().key(r#"a"b c"#).send(&app).await, "201 run 1 again");
    let both = order().key(r#"a"b c"#).also("idempotency-key", r#" "a\"b c" "#);
    assert_eq!(both.send(&app).await, "201 run 1 again");
    assert_eq!(order().key("x".repeat(255)).send(&app).await, "201 run 2");
}

#[tokio::test]
async fn nested_routers_keep_their_prefixes() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    let counted = handler.clone();
    let pay =
        Router::new().route("/pay", post(move |request| counted.handle(request))).layer(layer);
    let app = Router::new().nest("/a", pay.clone()).nest("/b", pay);
    assert_eq!(
        guarded(&app, ["/a/pay", "/b/pay"].map(|path| keyed().to("POST", path))).await,
        [true; 2]
    );
    assert_eq!(handler.runs(), 2);
}

#[tokio::test]
async fn equal_ids_from_different_sources_are_different_users() {
    let scope = Scope::extension(|id: &u64| *id)
        .or(Scope::extension(|id: &u32| *id))
        .or(Scope::cookie("id"))
        .or(Scope::header("ID"))
        .or(Scope::shared());
    let handler = Handler::default();
    let app = handler.behind(OnceLayer::builder(MemoryStore::new(), scope));
    assert_eq!(guarded(&app.clone().layer(Extension(42_u64)), [keyed()]).await, [true]);
    assert_eq!(guarded(&app.clone().layer(Extension(42_u32)), [keyed()]).await, [true]);
    let submits = [keyed().header("cookie", "id=42"), keyed().header("id", "42"), keyed()];
    assert_eq!(guarded(&app, submits).await, [true; 3]);

    let among_others =
        keyed().header("cookie", b"name=Jos\xe9;xid=1").also("cookie", "a=b;  id=\"42\"");
    assert_eq!(among_others.send(&app).await, "201 run 3 again");
    assert_eq!(keyed().header("cookie", "id=42; id=43").send(&app).await, "401 scope-missing");
    assert_eq!(handler.runs(), 5);
}

#[tokio::test]
async fn namespaces_share_a_store_and_nothing_else() {
    let (handler, layer) = (Handler::default(), once().build().unwrap());
    assert_eq!(keyed().send(&handler.behind(layer.to_builder())).await, "201 run 1");
    assert_eq!(keyed().send(&handler.behind(layer.to_builder())).await, "201 run 1 again");
    assert_eq!(keyed().send(&handler.behind(layer.to_builder().namespace("b"))).await, "201 run 2");
}

#[tokio::test]
async fn the_key_can_come_from_another_header_or_the_body() {
    let app = Handler::default().behind(once().identity(Identity::Key).key_header("X-Request-Id"));
    assert_eq!(keyed().send(&app).await, "400 key-missing");
    assert_eq!(guarded(&app, [order().header("x-request-id", "1")]).await, [true]);

    let event_id = |_: &http::request::Parts, body: &[u8]| {
        Some(serde_json::from_slice::<serde_json::Value>(body).ok()?["id"].as_str()?.to_owned())
    };
    let handler = Handler::default();
    let app = handler.behind(once().key_from(event_id).payload(Payload::Ignore));
    assert_eq!(order().json(r#"{"id":"e1","try":1}"#).send(&app).await, "201 run 1");
    assert_eq!(order().json(r#"{"id":"e1","try":2}"#).send(&app).await, "201 run 1 again");
    assert_eq!(order().json(r#"{"id":""}"#).send(&app).await, "400 key-invalid");
    assert_eq!(guarded(&app, [order()]).await, [false]);
    assert_eq!(handler.body(2), order().0.body());
}

#[tokio::test]
async fn the_payload_setting_decides_what_is_compared() {
    let respelled = || keyed().json(r#"{"count":2,"sku":"tea"}"#);
    let length = Payload::from_fn(|_, body| body.len().to_string());
    for (payload, respelling, change) in [
        (Payload::Bytes, "422 key-reused", "422 key-reused"),
        (Payload::Ignore, "201 run 1 again", "201 run 1 again"),
        (length, "201 run 1 again", "422 key-reused"),
    ] {
        let app = Handler::default().behind(once().payload(payload));
        assert_eq!(keyed().send(&app).await, "201 run 1");
        assert_eq!(respelled().send(&app).await, respelling);
        assert_eq!(keyed().json("{}").send(&app).await, change);
    }
}

#[tokio::test]
async fn an_ignored_payload_is_not_buffered_and_is_no_identity() {
    let app = Handler::default().behind(once().payload(Payload::Ignore).max_request_body(1));
    assert_eq!(guarded(&app, [keyed(), order()]).await, [true, false]);
}

#[tokio::test]
async fn skipped_requests_need_no_user() {
    let app = Handler::default().behind(once().skip(|head| head.uri.path() == "/login"));
    let login = keyed().to("POST", "/login").without("x-user");
    assert_eq!(login.send(&app).await, "201 run 1");
    assert_eq!(guarded(&app, [login, keyed()]).await, [false, true]);
}

#[tokio::test(start_paused = true)]
async fn keys_last_a_day_and_content_ten_seconds() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let forever = handler.behind(once().retain_forever());
    assert_eq!(guarded(&app, [keyed(), order()]).await, [true; 2]);
    assert_eq!(keyed().send(&forever).await, "201 run 3");
    sleep(9 * SECOND).await;
    assert_eq!(order().send(&app).await, "409 duplicate");
    sleep(2 * SECOND).await;
    assert_eq!(order().send(&app).await, "201 run 4");
    sleep(86_388 * SECOND).await;
    assert_eq!(keyed().send(&app).await, "201 run 1 again");
    sleep(2 * SECOND).await;
    assert_eq!(keyed().send(&app).await, "201 run 5");
    assert_eq!(keyed().send(&forever).await, "201 run 3 again");
}

#[tokio::test(start_paused = true)]
async fn the_downstream_id_is_the_same_on_a_retry_and_new_for_a_repeat() {
    let handler = Handler::default();
    let app = handler.behind(once());
    for submit in [
        order().doing("429"),
        order(),
        keyed().doing("429"),
        keyed().doing("400"),
        keyed().json("{}"),
    ] {
        submit.send(&app).await;
    }
    sleep(11 * SECOND).await;
    assert_eq!(order().send(&app).await, "201 run 6");
    let ids = [1, 2, 3, 4, 5, 6].map(|run| handler.attempt(run).downstream_id());
    assert_eq!((&ids[0], &ids[2]), (&ids[1], &ids[3]));
    assert_eq!(std::collections::HashSet::<&String>::from_iter(&ids).len(), 4);
}

/// Records outlive releases, so these values can never change.
#[tokio::test]
async fn record_ids_are_pinned() {
    let handler = Handler::default();
    let app = handler.behind(once());
    let by_cookie = OnceLayer::builder(MemoryStore::new(), Scope::cookie("id").or(Scope::shared()));
    let by_cookie = handler.behind(by_cookie);
    let by_function =
        handler.behind(OnceLayer::builder(MemoryStore::new(), Scope::from_fn(|_| Some(42))));
    let lock =
        |scope| LockLayer::builder(MemoryStore::new(), scope).name("withdraw").build().unwrap();
    keyed().send(&app).await;
    order().send(&app).await;
    keyed().header("cookie", "id=42").send(&by_cookie).await;
    keyed().send(&by_cookie).await;
    keyed().send(&by_function).await;
    order().send(&handler.router().layer(lock(users().or(Scope::shared())))).await;
    order().send(&handler.router().layer(lock(users()))).await;
    let ids = [1, 2, 3, 4, 5, 6, 7].map(|run| handler.attempt(run).record_id().to_string());
    assert_eq!(
        ids,
        [
            "1de456865b438dca2a1c7f8d55d3f7ddaa3d932295b481faea26e736e68f5366",
            "951fb00a1345c8bff319b05cd4f74fdc4400ae00dc9518bd9a958cbb0c707111",
            "b9c4f15fc6dbaead05d9892df9add5f8992e61e7bd3f256a397dbf086644f182",
            "8853d309751bb4e0fbc0f58b92a2ff5e2983969b87dd4c7c108d0ee68752aba9",
            "84cc2178720e7324b7343f7acda63dedca69be171057612e9f39274d9546c08e",
            "10febb2204a0648b68d915f0918fbd23294943a1b0815800cb243dc2f31a4fdb",
            "8eabd7a4baf65dce3ea007b86a406f2b3519a6405e4ef13649be207192462d21",
        ]
    );
    assert_eq!(handler.attempt(1).downstream_id(), "0a8df74cffc0303f813c0c0d8a932ce0");
}
