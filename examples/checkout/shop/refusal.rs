//! Refusals as pages in the visitor's language.

use askama::Template;
use axum::body::{Body, Bytes};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, LOCATION, VARY};
use axum::http::request::Parts;
use axum::http::{self, StatusCode};
use axum::response::{IntoResponse, Response};
use tower_once::{Rejection, RejectionKind};

use super::accept::accepts_html;
use super::ledger::{Counter, Run};
use super::pages::html;
use super::tokens::Tokens;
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
    /// The list that the way back leads to.
    list: Option<Counter>,
}

/// A page for a browser. Other clients keep the default, which is problem JSON.
pub fn page(
    rejection: &Rejection,
    head: &Parts,
    counter: Counter,
) -> Option<http::Response<Bytes>> {
    use RejectionKind::*;
    if !accepts_html(head) {
        return None;
    }
    let (words, is_wallet) = (Words::for_visitor(head), counter == Counter::Wallet);
    let (title, advice) = match (rejection.kind(), Tokens::in_address(head)) {
        // `on_reject` cannot wait for the store or the ledger, so handlers make these two pages.
        // After a 307 the browser sends the form's fields again, so nothing that was typed is lost.
        (TokenInvalid, _) => {
            return redirect(StatusCode::TEMPORARY_REDIRECT, format!("{}/expired", counter.path()));
        }
        (KeyReused, Some(tokens)) if !is_wallet => {
            return redirect(StatusCode::SEE_OTHER, format!("/orders/first?{tokens}"));
        }
        (InFlight, _) if is_wallet => words.withdrawing,
        (InFlight, _) => words.ordering,
        (Busy, _) => words.wallet_busy,
        (CoolingDown, _) => words.cooling_down,
        (KeyReused | Duplicate, _) => words.already_sent,
        (ScopeMissing, _) => words.no_session,
        (InDoubt, _) => words.in_doubt,
        // A reload sends the same token, so it is safe even if an earlier click went through.
        _ => words.failed,
    };
    let advice = with_seconds(advice, rejection.retry_after().unwrap_or_default().as_secs());
    RefusalPage { words, code: rejection.code(), title, advice, first: None, list: Some(counter) }
        .with_status(rejection.status())
}

fn redirect(status: StatusCode, location: String) -> Option<http::Response<Bytes>> {
    let response = http::Response::builder().status(status).header(LOCATION, location);
    response.header(CACHE_CONTROL, "no-store").body(Bytes::new()).ok()
}

/// For an order form that was changed and sent again. `first` is the order that it had placed.
pub fn already_sent(first: Option<Run>, head: &Parts) -> Response {
    let words = Words::for_visitor(head);
    let (title, advice) = if first.is_some() { words.went_through } else { words.already_sent };
    let receipt = Tokens::in_address(head).map(|tokens| format!("/orders?{tokens}"));
    let (code, list) = (RejectionKind::KeyReused.code(), Some(Counter::Protected));
    html(&RefusalPage {
        words,
        code,
        title,
        advice: advice.into(),
        first: first.zip(receipt),
        list,
    })
}

/// A refusal that is the shop's own: a page for a browser, and a line of text for other clients.
pub fn plain(status: StatusCode, head: &Parts, passage: fn(&Words) -> Passage) -> Response {
    let words = Words::for_visitor(head);
    let ((title, advice), code) = (passage(words), status.as_str());
    let page = RefusalPage { words, code, title, advice: advice.into(), first: None, list: None };
    match page.with_status(status).filter(|_| accepts_html(head)) {
        Some(page) => page.map(Body::from),
        None => (status, format!("{title}\n{advice}\n")).into_response(),
    }
}

impl RefusalPage<'_> {
    fn with_status(&self, status: StatusCode) -> Option<http::Response<Bytes>> {
        http::Response::builder()
            .status(status)
            .header(CONTENT_TYPE, "text/html; charset=utf-8")
            .header(VARY, "accept, accept-language")
            .body(self.render().ok()?.into())
            .ok()
    }
}
