//! The shop over plain HTTP.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use http::request::Builder;
use http::response::Parts;
use http::{Request, StatusCode};
use tower::ServiceExt;
use tower_once::store::MemoryStore;

use crate::shop::{Ledger, Pace, Shop};

fn shop() -> Shop {
    let pace = Pace { delay: Duration::from_secs(1), cooldown: Duration::from_secs(30) };
    Shop::new(MemoryStore::new(), Ledger::in_memory(), pace).unwrap()
}

async fn post(shop: &Shop, path: &str, accept: &str, languages: &str) -> (Parts, String) {
    let request = Request::post(path).header("accept", accept).header("accept-language", languages);
    send(shop, request, "").await
}

async fn send(shop: &Shop, request: Builder, form: &str) -> (Parts, String) {
    let request = request
        .header("cookie", "theme=dark; checkout_session=1f")
        .header("content-type", "application/x-www-form-urlencoded");
    let request = request.body(Body::from(form.to_owned())).unwrap();
    let response = shop.router().oneshot(request).await.unwrap();
    let (head, body) = response.into_parts();
    (head, String::from_utf8(to_bytes(body, 1 << 20).await.unwrap().into()).unwrap())
}

/// The tokens in a page: the order's, then the withdrawal's.
fn tokens(page: &str) -> Vec<&str> {
    let fields = page.split(r#"name="_once" value=""#).skip(1);
    fields.map(|rest| rest.split_once('"').unwrap().0).collect()
}

async fn front_page(shop: &Shop) -> String {
    let (head, page) = send(shop, Request::get("/"), "").await;
    assert_eq!(head.status, StatusCode::OK);
    page
}

async fn runs(shop: &Shop) -> usize {
    front_page(shop).await.matches("<li ").count()
}

fn order_form(token: &str, recipient: &str) -> String {
    format!("_once={token}&item=Iron+Goddess&recipient={recipient}")
}

#[tokio::test]
async fn an_api_client_gets_the_problem_json() {
    for accept in ["*/*", "application/json", "application/json, text/html;q=0", ""] {
        let (head, body) = post(&shop(), "/orders", accept, "zh").await;
        assert_eq!(head.status, StatusCode::BAD_REQUEST);
        assert_eq!(head.headers["content-type"], "application/problem+json");
        assert_eq!(body.parse::<serde_json::Value>().unwrap()["code"], "token-invalid");
    }
}

#[tokio::test]
async fn a_page_is_in_the_most_preferred_language() {
    for (languages, expected) in [
        ("zh-CN,zh;q=0.9,en;q=0.8", "zh-Hans"),
        ("en-GB, zh", "en"),
        ("en;q=0.5, ZH-tw", "zh-Hans"),
        ("fr, zh;q=0.1", "zh-Hans"),
        ("zh;q=0", "en"),
        ("zh;q=NaN, en;q=0.1", "en"),
        ("fr", "en"),
        ("", "en"),
    ] {
        let (_, body) =
            post(&shop(), "/nowhere", "application/xml;q=0.9, Text/HTML", languages).await;
        assert!(body.contains(&format!(r#"<html lang="{expected}">"#)), "{languages}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_keeps_the_refusals_status_and_retry_after() {
    let shop = shop();
    assert_eq!(post(&shop, "/withdrawals", "text/html", "en").await.0.status, StatusCode::OK);
    let (head, body) = post(&shop, "/withdrawals", "text/html", "en").await;
    assert_eq!(head.status, StatusCode::TOO_MANY_REQUESTS);
    assert_eq!(head.headers["retry-after"], "30");
    assert!(body.contains("again in 30 s."));
}

#[tokio::test(start_paused = true)]
async fn a_script_orders_with_no_redirect_and_no_query() {
    let shop = shop();
    let page = front_page(&shop).await;
    let token = tokens(&page)[0];
    let (head, page) = send(&shop, Request::post("/orders"), &order_form(token, "")).await;
    assert_eq!((head.status, tokens(&page)[0]), (StatusCode::UNPROCESSABLE_ENTITY, token));
    for _ in 0..2 {
        let (head, page) = send(&shop, Request::post("/orders"), &order_form(token, "Li")).await;
        assert_eq!(head.status, StatusCode::OK);
        assert!(page.contains("Order #1") && page.contains("Iron Goddess to Li"));
    }
    assert_eq!(runs(&shop).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_second_form_finds_the_wallet_busy_and_goes_through_after_the_cooldown() {
    let shop = shop();
    let (first, second) = (front_page(&shop).await, front_page(&shop).await);
    let withdraw = async |page: &str| {
        let request = Request::post("/wallet").header("accept", "text/html");
        let form = format!("_once={}", tokens(page)[1]);
        send(&shop, request.header("accept-language", "zh"), &form).await
    };
    let (_, (head, page)) = tokio::join!(withdraw(&first), async {
        tokio::time::sleep(Duration::from_millis(500)).await;
        withdraw(&second).await
    });
    assert_eq!(head.headers["once-code"], "busy");
    assert!(page.contains("提现中，请勿重复点击"));

    tokio::time::sleep(Duration::from_secs(31)).await;
    assert!(withdraw(&first).await.1.contains("提现 #1"));
    assert!(withdraw(&second).await.1.contains("提现 #2"));
    assert_eq!(runs(&shop).await, 2);
}

#[tokio::test]
async fn an_address_that_holds_no_tokens_leads_to_new_ones() {
    for path in ["/", "/?order=1f", "/?order=%22%3E&withdrawal=1f", "/?order=&withdrawal="] {
        let (head, _) = send(&shop(), Request::get(path).header("accept", "text/html"), "").await;
        assert_eq!(head.status, StatusCode::SEE_OTHER, "{path}");
        assert_eq!(head.headers["cache-control"], "no-store");
    }
}

#[tokio::test(start_paused = true)]
async fn a_receipt_is_only_for_its_visitor() {
    let shop = shop();
    let page = front_page(&shop).await;
    let [order, withdrawal] = tokens(&page)[..] else { panic!("the page has two tokens") };
    let address = format!("/orders?order={order}&withdrawal={withdrawal}");
    send(&shop, Request::post(&address), &order_form(order, "Li")).await;
    assert!(send(&shop, Request::get(&address), "").await.1.contains("Order #1"));

    // Of two cookies with one name, the first counts.
    let stranger = Request::get(&address).header("cookie", "checkout_session=2e");
    assert_eq!(send(&shop, stranger, "").await.0.status, StatusCode::NOT_FOUND);
}

/// Firefox can add a key of its own to a form's POST, and a new one for each click.
#[tokio::test(start_paused = true)]
async fn the_forms_token_wins_over_a_key_that_the_browser_added() {
    let shop = shop();
    let page = front_page(&shop).await;
    let form = order_form(tokens(&page)[0], "Li");
    for (key, is_replay) in [(r#""4018529637741208853""#, false), (r#""977120465583""#, true)] {
        let request = Request::post("/orders").header("idempotency-key", key);
        let (head, page) = send(&shop, request, &form).await;
        assert_eq!(head.status, StatusCode::OK);
        assert_eq!(head.headers.contains_key("idempotent-replayed"), is_replay);
        assert!(page.contains("Order #1"));
    }
    assert_eq!(runs(&shop).await, 1);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_ledger_that_fails_leaves_an_order_in_doubt_but_not_a_wrong_form() {
    let mut redis = testbed::Redis::start().await;
    let ledger = Ledger::in_redis(&redis.url()).await.unwrap();
    let shop = Shop::new(MemoryStore::new(), ledger, crate::visit::QUICK).unwrap();
    let page = front_page(&shop).await;
    redis.kill();
    for (recipient, status, code) in
        [("", 503, None), ("Li", 500, None), ("Li", 500, Some("in-doubt"))]
    {
        let form = order_form(tokens(&page)[0], recipient);
        let (head, _) = send(&shop, Request::post("/orders"), &form).await;
        let refusal = head.headers.get("once-code").map(|code| code.to_str().unwrap());
        assert_eq!((head.status.as_u16(), refusal), (status, code));
    }
}
