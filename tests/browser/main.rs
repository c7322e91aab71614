//! The checkout example, as a visitor meets it in Chromium and as an API client does.
#![cfg(all(unix, feature = "axum", feature = "redis"))]

mod api;
mod driver;
mod pages;
mod repeats;
mod restarts;
#[allow(dead_code, reason = "only the example itself drains")]
#[path = "../../examples/checkout/shop/mod.rs"]
mod shop;
mod visit;

use std::panic::AssertUnwindSafe;

use driver::Browser;
use futures_util::FutureExt;
use serde_json::json;
use testbed::eventually;
use tokio::sync::Mutex;
use visit::Visit;

/// Browsers are heavy, so the cases share one, and only one runs at a time.
static TURN: Mutex<()> = Mutex::const_new(());

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn with_the_back_forward_cache() {
    every_case(true).await;
}

#[tokio::test]
#[ignore = "needs chromium and chromedriver"]
async fn without_the_back_forward_cache() {
    every_case(false).await;
}

async fn every_case(back_forward_cache: bool) {
    let _turn = TURN.lock().await;
    let browser = Browser::start(back_forward_cache).await;
    // Under load, Chromium may drop a page that it would otherwise keep.
    let as_asked =
        || async { (back_keeps_the_page(&browser).await == back_forward_cache).then_some(()) };
    eventually("the back/forward cache is as asked", as_asked).await;

    let mut failed = Vec::new();
    macro_rules! run {
        ($($case:path),* $(,)?) => {$(
            browser.start_afresh().await;
            if AssertUnwindSafe(Box::pin($case(&browser))).catch_unwind().await.is_err() {
                failed.push(stringify!($case));
            }
        )*};
    }
    run![
        repeats::a_double_click_orders_twice_without_the_layer,
        repeats::a_double_click_runs_once_and_shows_the_receipt,
        repeats::a_double_click_keeps_the_cookie_that_its_handler_sets,
        repeats::reload_and_back_replay_and_an_edited_form_is_refused,
        repeats::back_past_a_later_visit_gives_the_same_receipt,
        repeats::each_tab_keeps_its_own_token,
        repeats::a_withdrawal_is_not_repeated_after_the_cooldown,
        repeats::a_correction_during_the_wait_leads_to_the_first_order,
        repeats::a_withdrawal_in_a_second_tab_says_that_it_was_refused,
        restarts::an_expired_form_comes_back_new_with_its_draft,
        restarts::a_shared_address_leads_to_new_forms,
        restarts::orders_in_redis_outlast_the_shop,
        pages::a_phone_goes_from_a_receipt_to_the_list_that_has_it,
        pages::a_corrected_form_goes_through_with_its_first_token,
        pages::a_phone_shows_the_wrong_field_with_focus,
        pages::back_shows_the_true_list,
        pages::every_address_has_a_way_back,
        pages::a_long_name_wraps,
        pages::a_chinese_browser_gets_chinese_throughout,
    ];
    assert!(failed.is_empty(), "{failed:#?}");
}

async fn back_keeps_the_page(browser: &Browser) -> bool {
    let visit = Visit::start(browser).await;
    browser.run("window.kept = true", json!([])).await;
    visit.order("Room 1").await;
    browser.back().await;
    browser.run("return window.kept === true", json!([])).await == true
}
