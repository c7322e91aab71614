//! The tokens of one visit to the shop, which live in its address.
//!
//! Back may load a page again. Were tokens issued with the page, its forms would then be new ones.

use std::fmt;

use axum::extract::Query;
use axum::http::request::Parts;
use serde::Deserialize;
use tower_once::{OnceLayer, Rejection};

use super::ledger::{Counter, Run};

/// A token for each protected form. It displays as the query that holds them.
#[derive(Deserialize)]
pub struct Tokens {
    pub order: String,
    pub withdrawal: String,
}

impl Tokens {
    pub async fn issue(once: &OnceLayer, head: &Parts) -> Result<Self, Rejection> {
        let (order, withdrawal) = tokio::try_join!(once.issue_token(head), once.issue_token(head))?;
        Ok(Self { order: order.to_string(), withdrawal: withdrawal.to_string() })
    }

    /// Anyone can write an address, so only text that could be a token counts.
    pub fn in_address(head: &Parts) -> Option<Self> {
        let Query(tokens) = Query::<Self>::try_from_uri(&head.uri).ok()?;
        (is_token(&tokens.order) && is_token(&tokens.withdrawal)).then_some(tokens)
    }

    pub fn of(&self, counter: Counter) -> Option<&str> {
        match counter {
            Counter::Unprotected => None,
            Counter::Protected => Some(&self.order),
            Counter::Wallet => Some(&self.withdrawal),
        }
    }

    /// Whether `run` came from one of this visit's forms.
    pub fn led_to(&self, run: &Run) -> bool {
        run.token.is_some() && run.token.as_deref() == self.of(run.counter)
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "order={}&withdrawal={}", self.order, self.withdrawal)
    }
}

pub fn is_token(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
