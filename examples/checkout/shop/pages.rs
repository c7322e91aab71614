//! The shop's pages, and the order form that they hold.

use askama::Template;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, VARY};
use axum::response::{Html, IntoResponse, Response};
use serde::Deserialize;

use super::ledger::{Counter, Deed, Run};
use super::tokens::Tokens;
use super::words::{TEAS, Words};

/// An order form as the visitor filled it in.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Draft {
    #[serde(rename = "_once")]
    pub token: Option<String>,
    item: String,
    recipient: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Tea,
    Recipient,
}

impl Draft {
    /// The order, or the field that is wrong.
    pub fn check(&self) -> Result<Deed, Field> {
        let tea = TEAS.iter().position(|tea| *tea == self.item).ok_or(Field::Tea)?;
        let recipient = self.recipient.trim().to_owned();
        if !(1..=60).contains(&recipient.chars().count()) {
            return Err(Field::Recipient);
        }
        Ok(Deed::Order { tea, recipient })
    }
}

pub struct OrderForm {
    pub draft: Draft,
    pub wrong: Option<Field>,
}

impl OrderForm {
    pub fn blank(words: &Words) -> Self {
        let draft = Draft { recipient: words.usual_recipient.into(), ..Draft::default() };
        Self { draft, wrong: None }
    }

    fn has_bad_tea(&self) -> bool {
        self.wrong == Some(Field::Tea)
    }

    fn has_bad_recipient(&self) -> bool {
        self.wrong == Some(Field::Recipient)
    }
}

/// What really ran at one counter.
pub struct History {
    pub counter: Counter,
    pub runs: Vec<Run>,
    /// Whether one of the runs came from the form on this page.
    pub form_is_spent: bool,
}

impl History {
    pub fn at(counter: Counter, runs: &[Run], tokens: &Tokens) -> Self {
        let runs: Vec<_> = runs.iter().filter(|run| run.counter == counter).cloned().collect();
        Self { counter, form_is_spent: runs.iter().any(|run| tokens.led_to(run)), runs }
    }
}

#[derive(Template)]
#[template(path = "shop.html", config = "examples/checkout/askama.toml")]
pub struct ShopPage {
    pub words: &'static Words,
    pub tokens: Tokens,
    pub unprotected: OrderForm,
    pub protected: OrderForm,
    pub unprotected_orders: History,
    pub protected_orders: History,
    pub withdrawals: History,
    pub wallet_terms: String,
}

#[derive(Template)]
#[template(path = "expired.html", config = "examples/checkout/askama.toml")]
pub struct ExpiredPage {
    pub words: &'static Words,
    pub tokens: Tokens,
    /// `None` for a withdrawal, which has no fields.
    pub order: Option<OrderForm>,
    pub history: History,
}

#[derive(Template)]
#[template(path = "receipt.html", config = "examples/checkout/askama.toml")]
pub struct Receipt {
    pub words: &'static Words,
    pub run: Run,
}

pub fn html(page: &impl Template) -> Response {
    let headers = [(CACHE_CONTROL, "private, no-cache"), (VARY, "accept, accept-language")];
    match page.render() {
        Ok(page) => (headers, Html(page)).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
