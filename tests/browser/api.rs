//! Which refusal a client gets, by what it asks for.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use http::response::Parts;
use http::{Request, StatusCode};
use tower::ServiceExt;
use tower_once::store::MemoryStore;

use crate::shop::Shop;

fn shop() -> Shop {
    Shop::new(MemoryStore::new(), Duration::ZERO).unwrap()
}

async fn post(shop: &Shop, path: &str, accept: &str, languages: &str) -> (Parts, String) {
    let request = Request::post(path)
        .header("cookie", "theme=dark; checkout_session=1f")
        .header("accept", accept)
        .header("accept-language", languages);
    let response = shop.router().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    (head, String::from_utf8(to_bytes(body, 1 << 20).await.unwrap().into()).unwrap())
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
            post(&shop(), "/orders", "application/xml;q=0.9, Text/HTML", languages).await;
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
