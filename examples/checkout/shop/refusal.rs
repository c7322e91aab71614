//! The layers' refusals as pages in the visitor's language.

use askama::Template;
use axum::body::Bytes;
use axum::http::header::{ACCEPT, ACCEPT_LANGUAGE, CONTENT_TYPE, VARY};
use axum::http::request::Parts;
use axum::http::{HeaderName, Response};
use mediatype::{MediaTypeList, ReadParams, names};
use tower_once::{Rejection, RejectionKind};

#[derive(Template)]
#[template(path = "refusal.html", config = "examples/checkout/askama.toml")]
struct RefusalPage {
    code: &'static str,
    words: Words,
}

struct Words {
    language: &'static str,
    title: &'static str,
    advice: String,
    back: &'static str,
}

/// A page for a browser. Other clients keep the default, which is problem JSON.
pub fn page(rejection: &Rejection, head: &Parts) -> Option<Response<Bytes>> {
    if !accepts_html(head) {
        return None;
    }
    let seconds = rejection.retry_after().unwrap_or_default().as_secs();
    let translate = if prefers_chinese(head) { chinese } else { english };
    let page = RefusalPage { code: rejection.code(), words: translate(rejection.kind(), seconds) };
    Response::builder()
        .status(rejection.status())
        .header(CONTENT_TYPE, "text/html; charset=utf-8")
        .header(VARY, "accept, accept-language")
        .body(page.render().ok()?.into())
        .ok()
}

fn english(kind: RejectionKind, seconds: u64) -> Words {
    use RejectionKind::*;
    let (title, advice) = match kind {
        Busy => ("Your withdrawal is under way", "There is no need to click again."),
        CoolingDown => ("You have just withdrawn", &*format!("Try again in {seconds} s.")),
        InFlight => ("Your order is under way", "There is no need to click again."),
        KeyReused | Duplicate => ("This form was already sent", "Start a new order in the shop."),
        TokenInvalid => ("This form has expired", "Open the shop again for a new one."),
        ScopeMissing => ("Your session has ended", "Allow cookies, and open the shop again."),
        InDoubt => ("This may have gone through", "Check in the shop before you try again."),
        _ => ("That did not go through", "Please try again from the shop."),
    };
    Words { language: "en", title, advice: advice.into(), back: "Back to the shop" }
}

fn chinese(kind: RejectionKind, seconds: u64) -> Words {
    use RejectionKind::*;
    let (title, advice) = match kind {
        Busy => ("提现中，请勿重复点击", "上一笔提现正在处理。"),
        CoolingDown => ("提现过于频繁", &*format!("请在 {seconds} 秒后重试。")),
        InFlight => ("订单处理中，请勿重复提交", "请稍后查看结果。"),
        KeyReused | Duplicate => ("该表单已提交过", "如需再次下单，请返回商店。"),
        TokenInvalid => ("表单已失效", "请返回商店重新填写。"),
        ScopeMissing => ("会话已失效", "请允许 Cookie，然后重新打开商店。"),
        InDoubt => ("操作可能已生效", "请先返回商店核对，再决定是否重试。"),
        _ => ("提交未成功", "请返回商店重试。"),
    };
    Words { language: "zh-Hans", title, advice: advice.into(), back: "返回商店" }
}

/// Browsers name `text/html`. A bare `*/*` is what curl and `fetch` send.
fn accepts_html(head: &Parts) -> bool {
    lines(head, ACCEPT).flat_map(MediaTypeList::new).flatten().any(|range| {
        let refused = range.get_param(names::Q).is_some_and(|q| q.as_str().parse() == Ok(0.0));
        range.ty == names::TEXT && range.subty == names::HTML && !refused
    })
}

/// Whether Chinese of any region ranks above English. Of equals, the first wins.
fn prefers_chinese(head: &Parts) -> bool {
    // One range at a time: given a list, the library sorts it, and `q=NaN` can make that panic.
    let ranges = lines(head, ACCEPT_LANGUAGE).flat_map(|line| line.split(','));
    let (mut chinese, mut best) = (false, 0.0);
    for (tag, quality) in ranges.flat_map(accept_language::parse_with_quality) {
        let language = tag.split('-').next().unwrap_or_default().to_ascii_lowercase();
        if matches!(&*language, "zh" | "en") && quality > best {
            (chinese, best) = (language == "zh", quality);
        }
    }
    chinese
}

fn lines(head: &Parts, name: HeaderName) -> impl Iterator<Item = &str> {
    head.headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok())
}
