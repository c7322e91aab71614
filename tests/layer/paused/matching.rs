//! Headers that count, paths from elsewhere, and paths that are left out.

use axum::Router;
use http::request::Parts;
use tower_once::{Identity, Payload};

use crate::kit::{Handler, Stores, keyed, once, order};

#[tokio::test]
async fn a_compared_header_is_part_of_the_payload() {
    for payload in [Payload::Canonical, Payload::Bytes, Payload::Ignore] {
        let app = Handler::default().behind(once().payload(payload).compare_header("X-Account"));
        let to = |account: &str| keyed().header("x-account", account);
        assert_eq!(to("1, 2").send(&app).await, "201 run 1");
        assert_eq!(to(" 1").also("x-account", "2").send(&app).await, "201 run 1 again");
        for other in [to("2"), to(""), keyed()] {
            assert_eq!(other.send(&app).await, "422 key-reused");
        }
        assert_eq!(keyed().key("bare").send(&app).await, "201 run 2");
        assert_eq!(to("").key("bare").send(&app).await, "422 key-reused");
    }

    let app = Handler::default().behind(once().compare_header("x-account"));
    for (account, expected) in [("1", "201 run 1"), ("2", "201 run 2"), ("1", "409 duplicate")] {
        assert_eq!(order().header("x-account", account).send(&app).await, expected);
    }
    let error = once().compare_header("a b").build().unwrap_err();
    assert!(error.to_string().contains("compare_header"), "{error}");
}

#[tokio::test]
async fn digests_depend_only_on_the_compared_headers_that_a_request_has() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let plain = handler.behind(stores.once(0));
    let ab = handler.behind(stores.once(0).compare_header("a").compare_header("b"));
    let ba = stores.once(1).compare_header("b").compare_header("a").compare_header("B");
    assert_eq!(keyed().send(&plain).await, "201 run 1");
    assert_eq!(keyed().send(&ab).await, "201 run 1 again");
    let both = keyed().key("both").header("a", "1").header("b", "2");
    assert_eq!(both.send(&ab).await, "201 run 2");
    assert_eq!(both.send(&handler.behind(ba)).await, "201 run 2 again");
    assert_eq!(both.header("a", "2").header("b", "1").send(&ab).await, "422 key-reused");
}

#[tokio::test]
async fn the_path_can_come_from_elsewhere() {
    let app = Handler::default().behind(once().path_from(|head| head.extensions.get().cloned()));
    let under = |path: &str| {
        let mut submit = keyed();
        submit.0.extensions_mut().insert(path.to_owned());
        submit
    };
    assert_eq!(under("/a/orders").send(&app).await, "201 run 1");
    assert_eq!(under("/b/orders").send(&app).await, "201 run 2");
    assert_eq!(keyed().to("POST", "/a/orders").send(&app).await, "201 run 1 again");
}

#[tokio::test]
async fn skipped_paths_add_up_and_match_as_routes_do() {
    let builder = once().identity(Identity::Key).skip(|head| head.uri == "/other");
    let builder =
        builder.skip_path("/login").skip_path("/carts/{id}/items").skip_path("/x/{*rest}");
    let app = Handler::default().behind(builder);
    for path in ["/login", "/login?next=1", "/carts/7/items", "/x/a", "/x/a/b", "/other"] {
        assert_eq!(order().to("POST", path).send(&app).await.status, 201, "{path}");
    }
    for path in ["/", "/login/", "/logins", "/a/login", "/carts//items", "/carts/7", "/x", "/x/"] {
        assert_eq!(order().to("POST", path).send(&app).await, "400 key-missing", "{path}");
    }
    for bad in ["", "login", "/a/*", "/a{b}", "/{*a}/b", "/a?b"] {
        let error = once().skip_path(bad).build().unwrap_err();
        assert!(error.to_string().contains("skip_path"), "{error}");
    }
}

#[tokio::test]
async fn both_layers_compare_a_skipped_path_with_the_whole_path() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let whole = |head: &Parts| Some(head.headers.get("x-path")?.to_str().ok()?.to_owned());
    let once = stores.once(0).path_from(whole).skip_path("/login").build().unwrap();
    let lock = stores.lock(0).path_from(whole).skip_path("/login").build().unwrap();
    for routes in [handler.router().layer(once), handler.router().layer(lock)] {
        let app = Router::new().nest("/admin", routes.clone()).merge(routes);
        for (uri, path, status) in [
            ("/login", None, 201),
            ("/admin/login", None, 401),
            ("/login", Some("/admin/login"), 401),
            ("/", Some("/login"), 201),
        ] {
            let nobody = order().without("x-user").to("POST", uri);
            let nobody = path.iter().fold(nobody, |it, path| it.header("x-path", path));
            assert_eq!(nobody.send(&app).await.status, status, "{uri} {path:?}");
        }
    }
    assert_eq!(handler.runs(), 4);
}

#[tokio::test]
async fn a_layer_built_from_another_guards_the_paths_that_one_skips() {
    let (handler, stores) = (Handler::default(), Stores::memory());
    let once = stores.once(0).skip_path("/orders").skip(|_| true).build().unwrap();
    let lock = stores.lock(0).skip_path("/orders").skip(|_| true).build().unwrap();
    let nobody = order().without("x-user");
    let skipping = handler.router().layer(lock.clone()).layer(once.clone());
    assert_eq!(nobody.send(&skipping).await, "201 run 1");
    let locked = handler.router().layer(lock.to_builder().build().unwrap());
    for app in [handler.behind(once.to_builder()), locked] {
        assert_eq!(nobody.send(&app).await, "401 scope-missing");
    }
}

#[tokio::test]
async fn the_final_refusals_can_be_chosen() {
    let app = Handler::default().behind(once().final_refusals([402, 404]));
    for (status, is_final) in [("402", true), ("404", true), ("409", false), ("422", false)] {
        let submit = keyed().key(status).doing(status);
        submit.send(&app).await;
        assert_eq!(submit.send(&app).await.summary().ends_with("again"), is_final, "{status}");
    }
    for status in [200, 408, 499, 500] {
        let error = once().final_refusals([status]).build().unwrap_err();
        assert!(error.to_string().contains("final_refusals"), "{error}");
    }
}
