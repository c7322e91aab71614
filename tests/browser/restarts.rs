//! Forms that the shop does not know, and a shop that restarts.

use serde_json::json;
use testbed::{Redis, eventually};
use tower_once::store::RedisStore;

use crate::driver::Browser;
use crate::shop::{Ledger, Shop};
use crate::visit::{QUICK, Visit, shop_in_memory};

pub async fn an_expired_form_comes_back_new_with_its_draft(browser: &Browser) {
    let visit = Visit::start(browser).await;
    visit.restart_as(shop_in_memory(QUICK));
    browser.reload().await;
    let name = r#""><i>前台 & co"#;
    browser.run("document.querySelector('#protected select').selectedIndex = 2", json!([])).await;
    visit.order(name).await;
    assert_eq!(visit.heading().await, "This form has expired");
    assert!(browser.text(".notice").await.concat().contains("check the list below first"));
    assert_eq!(browser.read("select, [name=recipient]", "value").await, ["Silver Needle", name]);
    assert!(browser.text(".runs li").await.is_empty());

    // Neither a reload nor Back makes yet another form.
    let token = browser.read("[name=_once]", "value").await;
    browser.reload().await;
    assert_eq!(browser.read("[name=_once]", "value").await, token);
    browser.click("button", 1).await;
    assert_eq!(visit.heading().await, "Order #1");
    browser.back().await;
    let listed = || async { browser.text(".runs li").await.pop() };
    eventually("the order is listed", listed).await;
    browser.click("button", 1).await;
    assert_eq!(visit.heading().await, "Order #1");
    assert_eq!(visit.runs("#protected").await, [format!("#1 Silver Needle to {name}")]);
}

pub async fn a_shared_address_leads_to_new_forms(browser: &Browser) {
    let visit = Visit::start(browser).await;
    let shared = browser.read("html", "baseURI").await.concat();
    browser.clear_cookies().await;
    // The second time, the page lists the order that the visitor is told to check for.
    for (section, receipt, listed) in [
        ("#protected", "Order #1", 0),
        ("#protected", "Order #2", 1),
        ("#wallet", "Withdrawal #3", 0),
    ] {
        browser.open(&shared).await;
        browser.click(&format!("{section} button"), 1).await;
        assert_eq!(visit.heading().await, "This form has expired");
        assert_eq!(browser.text(".runs li").await.len(), listed);
        browser.click("button", 1).await;
        assert_eq!(visit.heading().await, receipt);
    }
}

pub async fn orders_in_redis_outlast_the_shop(browser: &Browser) {
    let redis = Redis::start().await;
    let shop = async || {
        let store = RedisStore::connect(redis.url()).await.unwrap();
        Shop::new(store, Ledger::in_redis(&redis.url()).await.unwrap(), QUICK).unwrap()
    };
    let visit = Visit::to(browser, shop().await).await;
    visit.order("Room 1").await;
    visit.restart_as(shop().await);
    browser.reload().await;
    assert_eq!((visit.submits(), &*visit.heading().await), (2, "Order #1"));

    browser.open(&visit.url).await;
    visit.order("Room 2").await;
    assert_eq!(visit.heading().await, "Order #2");
    let both = ["#1 Dragon Well to Room 1", "#2 Dragon Well to Room 2"];
    assert_eq!(visit.runs("#protected").await, both);

    browser.clear_cookies().await;
    assert!(visit.runs("#protected").await.is_empty());
}
