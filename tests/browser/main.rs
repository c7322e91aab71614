//! The checkout example, as a visitor meets it in Chromium and as an API client does.
#![cfg(all(unix, feature = "axum"))]

mod api;
mod driver;
#[allow(dead_code, reason = "only the example itself drains")]
#[path = "../../examples/checkout/shop/mod.rs"]
mod shop;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::extract::Request;
use driver::Browser;
use http::Method;
use shop::Shop;
use tokio::net::TcpListener;
use tower_once::store::MemoryStore;

/// Leaves time for a second click, even on a loaded machine.
const SLOW: Duration = Duration::from_secs(5);
const QUICK: Duration = Duration::ZERO;

/// A browser on the front page of a shop of its own.
struct Visit {
    browser: Browser,
    url: String,
    submits: Arc<AtomicUsize>,
}

impl Visit {
    async fn start(languages: &str, handler_delay: Duration) -> Self {
        let submits = Arc::new(AtomicUsize::new(0));
        let counted = submits.clone();
        let count = move |request: Request| {
            counted.fetch_add(usize::from(request.method() == Method::POST), Ordering::SeqCst);
            request
        };
        let shop = Shop::new(MemoryStore::new(), handler_delay).unwrap();
        let app = shop.router().layer(tower::util::MapRequestLayer::new(count));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());

        let browser = Browser::start(languages).await;
        browser.open(&url).await;
        Self { browser, url, submits }
    }

    /// How many submits have reached the server.
    fn submits(&self) -> usize {
        self.submits.load(Ordering::SeqCst)
    }

    async fn heading(&self) -> String {
        self.browser.text("h1").await.concat()
    }

    async fn refusal(&self) -> String {
        self.browser.text("#refusal .badge").await.concat()
    }

    /// Opens the front page, and reads what really ran in one section.
    async fn runs(&self, section: &str) -> Vec<String> {
        self.browser.open(&self.url).await;
        self.browser.text(&format!("{section} .runs li")).await
    }

    async fn order(&self, recipient: &str) {
        self.browser.fill("#protected [name=recipient]", recipient).await;
        self.browser.click("#protected button", 1).await;
    }
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_double_click_orders_twice_without_the_layer() {
    let visit = Visit::start("en", SLOW).await;
    visit.browser.click("#unprotected button", 2).await;
    assert_eq!(visit.heading().await, "Order #2");
    assert_eq!(visit.runs("#unprotected").await.len(), 2);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_double_click_orders_once_and_shows_that_order() {
    let visit = Visit::start("en", SLOW).await;
    visit.browser.click("#protected button", 2).await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Order #1"));
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Front desk"]);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn reloading_the_receipt_shows_it_again() {
    let visit = Visit::start("en", QUICK).await;
    visit.order("Room 1").await;
    visit.browser.reload().await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Order #1"));
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Room 1"]);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn back_and_resubmit_replays_and_an_edited_form_is_refused() {
    let visit = Visit::start("en", QUICK).await;
    visit.order("Room 1").await;

    visit.browser.back().await;
    visit.order("Room 1").await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Order #1"));

    visit.browser.back().await;
    visit.order("Room 2").await;
    assert_eq!(visit.refusal().await, "key-reused");
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Room 1"]);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn two_tabs_order_in_either_order() {
    let visit = Visit::start("en", QUICK).await;
    let tabs = [visit.browser.current_tab().await, visit.browser.new_tab().await];
    let mut number = 0;
    for order_of_submits in [[0, 1], [1, 0]] {
        for tab in &tabs {
            visit.browser.switch_to(tab).await;
            visit.browser.open(&visit.url).await;
        }
        for tab in order_of_submits {
            visit.browser.switch_to(&tabs[tab]).await;
            visit.order("Room 1").await;
            number += 1;
            assert_eq!(visit.heading().await, format!("Order #{number}"));
        }
    }
    assert_eq!(visit.runs("#protected").await.len(), 4);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_corrected_form_goes_through_with_its_first_token() {
    let visit = Visit::start("en", QUICK).await;
    let token = visit.browser.read("[name=_once]", "value").await;
    assert_eq!(token.len(), 1);

    let markup = r#""><i>前台</i>"#;
    let too_long = markup.repeat(6);
    visit.order(&too_long).await;
    assert_eq!(
        visit.browser.text("#protected .error").await,
        ["Give a name of 1 to 60 characters."]
    );
    assert_eq!(visit.browser.read("#protected [name=recipient]", "value").await, [too_long]);
    assert_eq!(visit.browser.read("[name=_once]", "value").await, token);

    visit.order(markup).await;
    assert_eq!(visit.heading().await, "Order #1");
    assert_eq!(visit.runs("#protected").await, [format!("#1 Dragon Well to {markup}")]);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn a_double_click_on_withdraw_is_refused_in_chinese() {
    let visit = Visit::start("zh-CN,zh,en", SLOW).await;
    visit.browser.click("#wallet button", 2).await;
    assert_eq!(visit.refusal().await, "busy");
    assert_eq!(visit.heading().await, "提现中，请勿重复点击");
    assert_eq!(visit.runs("#wallet").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn the_cooldown_is_explained_in_chinese() {
    let visit = Visit::start("zh-CN,zh,en", QUICK).await;
    visit.browser.click("#wallet button", 1).await;
    assert_eq!(visit.heading().await, "Withdrawal #1");
    visit.browser.reload().await;
    assert_eq!(visit.refusal().await, "cooling-down");
    assert_eq!(visit.heading().await, "提现过于频繁");
    assert_eq!(visit.browser.read("html", "lang").await, ["zh-Hans"]);
    assert_eq!(visit.runs("#wallet").await.len(), 1);
}
