//! The shop's pages, and the order form that they hold.

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use serde::Deserialize;

use super::ledger::Run;

pub const ITEMS: &[&str] = &["Dragon Well", "Iron Goddess", "Silver Needle"];

/// An order form as the visitor filled it in.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Draft {
    #[serde(rename = "_once")]
    pub token: Option<String>,
    item: String,
    recipient: String,
}

impl Draft {
    /// The order in a few words, or what is wrong with it.
    pub fn summary(&self) -> Result<String, &'static str> {
        let recipient = self.recipient.trim();
        if !ITEMS.contains(&self.item.as_str()) {
            Err("Choose one of our teas.")
        } else if !(1..=60).contains(&recipient.chars().count()) {
            Err("Give a name of 1 to 60 characters.")
        } else {
            Ok(format!("{} to {recipient}", self.item))
        }
    }
}

pub struct OrderForm {
    pub draft: Draft,
    pub error: Option<&'static str>,
    runs: Vec<Run>,
}

impl OrderForm {
    pub fn blank(runs: Vec<Run>) -> Self {
        let draft = Draft { recipient: "Front desk".into(), ..Draft::default() };
        Self { draft, error: None, runs }
    }
}

#[derive(Template)]
#[template(path = "shop.html", config = "examples/checkout/askama.toml")]
pub struct ShopPage {
    pub items: &'static [&'static str],
    pub unprotected: OrderForm,
    pub protected: OrderForm,
    pub withdrawals: Vec<Run>,
    pub cooldown_seconds: u64,
}

#[derive(Template)]
#[template(path = "receipt.html", config = "examples/checkout/askama.toml")]
pub struct Receipt {
    pub noun: &'static str,
    pub run: Run,
}

pub fn html(page: &impl Template) -> Response {
    page.render().map(Html).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR).into_response()
}
