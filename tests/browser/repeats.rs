//! The ways in which a visitor sends a form twice.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::Request;
use axum::response::{Html, Redirect};
use axum::{Router, routing};
use http::HeaderMap;
use serde_json::json;
use testbed::eventually;
use tokio::sync::watch;
use tower::util::MapRequestLayer;
use tower_once::store::MemoryStore;
use tower_once::{OnceLayer, Scope};

use crate::driver::Browser;
use crate::shop::Pace;
use crate::visit::{QUICK, SLOW, Visit};

pub async fn a_double_click_orders_twice_without_the_layer(browser: &Browser) {
    let visit = Visit::at_pace(browser, SLOW).await;
    visit.hold_next_answer();
    browser.click("#unprotected button", 2).await;
    assert_eq!(visit.heading().await, "Order #2");
    assert_eq!(visit.runs("#unprotected").await.len(), 2);
}

pub async fn a_double_click_runs_once_and_shows_the_receipt(browser: &Browser) {
    for (section, receipt, run) in [
        ("#protected", "Order #1", "#1 Dragon Well to Front desk"),
        ("#wallet", "Withdrawal #1", "#1 ¥100 to your bank"),
    ] {
        let visit = Visit::at_pace(browser, SLOW).await;
        visit.hold_next_answer();
        browser.click(&format!("{section} button"), 2).await;
        assert_eq!((visit.submits(), &*visit.heading().await), (2, receipt));
        assert_eq!(visit.runs(section).await, [run]);
    }
}

pub async fn a_double_click_keeps_the_cookie_that_its_handler_sets(browser: &Browser) {
    let (clicks, runs) = (watch::Sender::new(0), Arc::new(AtomicUsize::new(0)));
    let (mut seen, counted) = (clicks.subscribe(), Arc::clone(&runs));
    let add = async move || {
        let run = counted.fetch_add(1, SeqCst) + 1;
        seen.wait_for(|clicks| *clicks == 2).await.unwrap();
        ([("set-cookie", format!("cart={run}"))], Redirect::to("/cart"))
    };
    let cart = async |headers: HeaderMap| {
        let cookies = headers.get("cookie").map_or("", |cookies| cookies.to_str().unwrap());
        Html(format!("<h1>{cookies}</h1>"))
    };
    let count_click = MapRequestLayer::new(move |request: Request| {
        clicks.send_modify(|clicks| *clicks += 1);
        request
    });
    let once = OnceLayer::builder(MemoryStore::new(), Scope::from_fn(|_| Some("ann")));
    let add = routing::post(add).layer::<_, Infallible>(once.build().unwrap()).layer(count_click);
    let form = Html("<form method=post action=/add><button>Add</button></form>");
    let shop = Router::new().route("/", routing::get(form)).route("/add", add);
    let visit = Visit::to_router(browser, shop.route("/cart", routing::get(cart))).await;

    visit.hold_next_answer();
    browser.click("button", 2).await;
    let cookies = visit.heading().await;
    assert!(cookies.split("; ").any(|cookie| cookie == "cart=1"), "{cookies}");
    assert_eq!(runs.load(SeqCst), 1);
}

pub async fn reload_and_back_replay_and_an_edited_form_is_refused(browser: &Browser) {
    let visit = Visit::start(browser).await;
    visit.order("Room 1").await;
    browser.reload().await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Order #1"));

    browser.back().await;
    visit.order("Room 1").await;
    assert_eq!((visit.submits(), &*visit.heading().await), (3, "Order #1"));

    browser.back().await;
    visit.order("Room 2").await;
    assert_eq!(visit.refusal().await, "key-reused");
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Room 1"]);
}

pub async fn back_past_a_later_visit_gives_the_same_receipt(browser: &Browser) {
    let visit = Visit::start(browser).await;
    visit.order("Room 1").await;
    for loses_the_page in [false, true] {
        browser.click("#receipt a", 1).await;
        browser.back().await;
        if loses_the_page {
            browser.clear_http_cache().await;
        }
        browser.back().await;
        browser.click("#protected button", 1).await;
        assert_eq!(visit.heading().await, "Order #1");
    }
    assert_eq!(visit.submits(), 3);
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Room 1"]);
}

pub async fn each_tab_keeps_its_own_token(browser: &Browser) {
    let visit = Visit::start(browser).await;
    let (first, second) = (browser.current_tab().await, browser.new_tab().await);
    visit.order("Room 1").await;
    browser.switch_to(&second).await;
    browser.open(&visit.url).await;

    browser.switch_to(&first).await;
    browser.back().await;
    visit.order("Room 1").await;
    assert_eq!(visit.heading().await, "Order #1");

    // The younger of two open forms goes first.
    browser.open(&visit.url).await;
    visit.order("Room 1").await;
    assert_eq!(visit.heading().await, "Order #2");
    browser.switch_to(&second).await;
    visit.order("Room 1").await;
    assert_eq!(visit.heading().await, "Order #3");
    assert_eq!(visit.runs("#protected").await.len(), 3);
}

pub async fn a_withdrawal_is_not_repeated_after_the_cooldown(browser: &Browser) {
    let cooldown = Duration::from_millis(100);
    let visit = Visit::at_pace(browser, Pace { cooldown, ..QUICK }).await;
    browser.click("#wallet button", 1).await;
    tokio::time::sleep(2 * cooldown).await;
    browser.reload().await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Withdrawal #1"));
    browser.back().await;
    browser.click("#wallet button", 1).await;
    assert_eq!((visit.submits(), &*visit.heading().await), (3, "Withdrawal #1"));
    assert_eq!(visit.runs("#wallet").await.len(), 1);

    // The cooldown was indeed over, for a new form goes through.
    browser.click("#wallet button", 1).await;
    assert_eq!(visit.heading().await, "Withdrawal #2");
}

pub async fn a_correction_during_the_wait_leads_to_the_first_order(browser: &Browser) {
    let visit = Visit::at_pace(browser, SLOW).await;
    visit.hold_next_answer();
    browser.fill("#protected [name=recipient]", "Room 1").await;
    browser.enter_each(&["", "2"]).await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Your first order went through"));

    browser.click("#first a", 1).await;
    assert_eq!(visit.heading().await, "Order #1");
    assert_eq!(browser.text("#receipt p").await, ["Dragon Well to Room 1"]);
    assert_eq!(visit.runs("#protected").await, ["#1 Dragon Well to Room 1"]);
}

pub async fn a_withdrawal_in_a_second_tab_says_that_it_was_refused(browser: &Browser) {
    for (delay, code) in [(Duration::from_secs(3600), "busy"), (Duration::ZERO, "cooling-down")] {
        let visit = Visit::at_pace(browser, Pace { delay, ..QUICK }).await;
        let second = browser.new_tab().await;
        if delay.is_zero() {
            browser.click("#wallet button", 1).await;
        } else {
            // A click would wait for the receipt.
            let script = "const form = document.querySelector('#wallet form');
                fetch(form.action, {method: 'POST', body: new URLSearchParams(new FormData(form))})";
            browser.run(script, json!([])).await;
        }
        browser.switch_to(&second).await;
        eventually("the first has begun", || async { visit.runs("#wallet").await.pop() }).await;

        browser.click("#wallet button", 1).await;
        assert_eq!(visit.refusal().await, code);
        assert_eq!(visit.heading().await, "This withdrawal was refused");
        assert_eq!(visit.runs("#wallet").await.len(), 1);
    }
}
