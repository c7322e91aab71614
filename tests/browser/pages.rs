//! What the pages show, on a phone and in Chinese too.

use serde_json::json;
use testbed::eventually;

use crate::driver::Browser;
use crate::visit::Visit;

pub async fn a_corrected_form_goes_through_with_its_first_token(browser: &Browser) {
    let visit = Visit::start(browser).await;
    let tokens = browser.read("[name=_once]", "value").await;
    assert_eq!(tokens.len(), 2);

    let markup = r#""><i>前台</i>"#;
    let too_long = markup.repeat(6);
    visit.order(&too_long).await;
    assert_eq!(browser.text("#protected .error").await, ["Give a name of 1 to 60 characters."]);
    assert_eq!(browser.read("#protected [name=recipient]", "value").await, [too_long]);
    assert_eq!(browser.read("[name=_once]", "value").await, tokens);

    visit.order(markup).await;
    assert_eq!(visit.heading().await, "Order #1");
    assert_eq!(visit.runs("#protected").await, [format!("#1 Dragon Well to {markup}")]);
}

pub async fn a_phone_shows_the_wrong_field_with_focus(browser: &Browser) {
    let script = "
        const field = document.querySelector(arguments[0] + ' [name=recipient]');
        const message = document.querySelector(arguments[0] + ' .error');
        const boxes = [field, message].map(element => element.getBoundingClientRect());
        return innerWidth === 390 && document.activeElement === field
            && boxes.every(box => box.height > 0 && box.top >= 0 && box.bottom <= innerHeight)";
    browser.use_phone().await;
    let visit = Visit::start(browser).await;
    for section in ["#protected", "#unprotected"] {
        visit.order_in(section, "").await;
        let shown =
            || async { (browser.run(script, json!([section])).await == true).then_some(()) };
        eventually("the field has focus, and is in view with its message", shown).await;
    }
}

pub async fn a_phone_goes_from_a_receipt_to_the_list_that_has_it(browser: &Browser) {
    let script = "
        const list = document.querySelector(arguments[0] + ' .runs');
        const boxes = [...list.querySelectorAll('h3, li')].map(one => one.getBoundingClientRect());
        return innerWidth === 390 && boxes.length === 2
            && boxes.every(box => box.top >= 0 && box.bottom <= innerHeight)";
    let follow = async |link: &str, section: &str| {
        browser.click(link, 1).await;
        let shown =
            || async { (browser.run(script, json!([section])).await == true).then_some(()) };
        eventually(&format!("the list in {section} is in view"), shown).await;
    };
    browser.use_phone().await;
    Visit::start(browser).await;
    for section in ["#protected", "#unprotected", "#wallet"] {
        browser.click(&format!("{section} button"), 1).await;
        follow("#receipt a", section).await;
    }
    // The wallet is cooling down, and the way back from its refusal leads to its list too.
    browser.click("#wallet button", 1).await;
    follow("#refusal a", "#wallet").await;
}

pub async fn back_shows_the_true_list(browser: &Browser) {
    let visit = Visit::start(browser).await;
    visit.order("Room 1").await;
    browser.back().await;
    let listed = || async { browser.text("#protected .runs li").await.pop() };
    assert_eq!(eventually("the order is listed", listed).await, "#1 Dragon Well to Room 1");
    assert_eq!(browser.read("#protected [name=recipient]", "value").await, ["Room 1"]);

    browser.click("#protected .spent a", 1).await;
    visit.order("Room 1").await;
    assert_eq!(visit.heading().await, "Order #2");
}

pub async fn every_address_has_a_way_back(browser: &Browser) {
    const NOTHING: &str = "There is nothing at this address";
    let visit = Visit::start(browser).await;
    let mut addresses = vec![(format!("{}no/such/page", visit.url), NOTHING)];
    addresses.push((format!("{}orders", visit.url), NOTHING));
    for (section, heading) in
        [("#protected", "Order #1"), ("#wallet", "Withdrawal #2"), ("#unprotected", NOTHING)]
    {
        browser.click(&format!("{section} button"), 1).await;
        addresses.push((browser.read("html", "baseURI").await.concat(), heading));
        browser.open(&visit.url).await;
    }
    for (address, heading) in addresses {
        browser.open(&address).await;
        assert_eq!(visit.heading().await, heading, "{address}");
        browser.click("main a", 1).await;
        assert_eq!(visit.heading().await, "Go on, click twice");
    }
    assert_eq!(visit.submits(), 3);
}

pub async fn a_long_name_wraps(browser: &Browser) {
    let script = "return [...document.querySelectorAll('html, .card')]
        .filter(box => box.scrollWidth > box.clientWidth).length";
    let name = "W".repeat(60);
    let assert_wraps = async || {
        assert!(browser.text("main").await.concat().contains(&name));
        assert_eq!(browser.run(script, json!([])).await, 0);
    };
    browser.use_phone().await;
    let visit = Visit::start(browser).await;
    visit.order(&name).await;
    assert_wraps().await;
    browser.back().await;
    visit.order("Room 2").await;
    assert_wraps().await;
    browser.open(&visit.url).await;
    assert_wraps().await;
}

pub async fn a_chinese_browser_gets_chinese_throughout(browser: &Browser) {
    browser.ask_for("zh-CN,zh,en").await;
    let visit = Visit::start(browser).await;
    assert_chinese(browser, "来，点两下试试").await;
    visit.order("").await;
    assert_chinese(browser, "请填写 1 至 60 个字符的名称。").await;
    visit.order("小李").await;
    assert_chinese(browser, "龙井，送至小李").await;

    browser.open(&visit.url).await;
    browser.click("#wallet button", 1).await;
    assert_chinese(browser, "提现 #2").await;
    browser.back().await;
    let note = || async { browser.text("#wallet .spent").await.pop() };
    eventually("the form is shown as sent", note).await;
    assert_chinese(browser, "¥100 转入您的银行账户").await;
    browser.click("#wallet .spent a", 1).await;
    browser.click("#wallet button", 1).await;
    assert_eq!(visit.refusal().await, "cooling-down");
    assert_chinese(browser, "提现过于频繁").await;
    assert_eq!(visit.runs("#wallet").await.len(), 1);

    browser.open(&format!("{}?order=1f&withdrawal=2e", visit.url)).await;
    visit.order("小李").await;
    assert_chinese(browser, "请先核对下方记录").await;

    browser.open(&format!("{}nowhere", visit.url)).await;
    assert_chinese(browser, "此地址没有内容").await;
}

/// The page says `expected`, and has no Latin letters but in names and codes.
async fn assert_chinese(browser: &Browser, expected: &str) {
    assert_eq!(browser.read("html", "lang").await, ["zh-Hans"]);
    let mut text = browser.read("title, body, option", "innerText").await.concat();
    text += &browser.read("[name=recipient]", "value").await.concat();
    for name in ["Once & Only", "tower-once", "OnceLayer", "LockLayer", "cooling-down"] {
        text = text.replace(name, "");
    }
    assert!(text.contains(expected), "{text}");
    assert!(!text.contains(|letter: char| letter.is_ascii_alphabetic()), "{text}");
}
