//! Refusals as pages in the visitor's language.

use askama::Template;
use axum::body::{Body, Bytes};
use axum::http::header::{CONTENT_TYPE, VARY};
use axum::http::request::Parts;
use axum::http::{self, StatusCode};
use axum::response::{IntoResponse, Response};
use tower_once::{Rejection, RejectionKind};

use super::accept::accepts_html;
use super::ledger::{Counter, Ledger, Run};
use super::words::{Passage, Words, with_seconds};

#[derive(Template)]
#[template(path = "refusal.html", config = "examples/checkout/askama.toml")]
struct RefusalPage<'a> {
    words: &'static Words,
    code: &'a str,
    title: &'static str,
    advice: String,
    /// What the form did when it was first sent, and the address of that receipt.
    first: Option<(Run, String)>,
}

/// A page for a browser. Other clients keep the default, which is problem JSON.
pub fn page(
    rejection: &Rejection,
    head: &Parts,
    counter: Counter,
    ledger: &Ledger,
) -> Option<http::Response<Bytes>> {
    use RejectionKind::*;
    let words = Words::for_visitor(head);
    let (kind, is_wallet) = (rejection.kind(), counter == Counter::Wallet);
    // `key-reused` does not say how the first submit ended. Only the ledger knows.
    let first = ledger.run_of_form(counter, head).filter(|_| kind == KeyReused && !is_wallet);
    let (title, advice) = match kind {
        Busy | InFlight if is_wallet => words.withdrawing,
        InFlight => words.ordering,
        CoolingDown => words.cooling_down,
        KeyReused if first.is_some() => words.went_through,
        KeyReused | Duplicate => words.already_sent,
        TokenInvalid => words.expired,
        ScopeMissing => words.no_session,
        InDoubt => words.in_doubt,
        // A reload sends the same token, so it is safe even if an earlier click went through.
        _ => words.failed,
    };
    let advice = with_seconds(advice, rejection.retry_after().unwrap_or_default().as_secs());
    let first = first.map(|run| (run, format!("/orders?{}", head.uri.query().unwrap_or_default())));
    RefusalPage { words, code: rejection.code(), title, advice, first }
        .for_browser(rejection.status(), head)
}

/// A refusal that is the shop's own: a page for a browser, and a line of text for other clients.
pub fn plain(status: StatusCode, head: &Parts, passage: fn(&Words) -> Passage) -> Response {
    let words = Words::for_visitor(head);
    let (title, advice) = passage(words);
    let page =
        RefusalPage { words, code: status.as_str(), title, advice: advice.into(), first: None };
    match page.for_browser(status, head) {
        Some(page) => page.map(Body::from),
        None => (status, format!("{title}\n{advice}\n")).into_response(),
    }
}

impl RefusalPage<'_> {
    fn for_browser(&self, status: StatusCode, head: &Parts) -> Option<http::Response<Bytes>> {
        if !accepts_html(head) {
            return None;
        }
        http::Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "text/html; charset=utf-8")
            .header(VARY, "accept, accept-language")
            .body(self.render().ok()?.into())
            .ok()
    }
}
