//! The work behind every route. It notes each user's effects, and does as the request says.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use testbed::eventually;
use tokio::sync::watch;

/// A longer body, job's value or step's value is not stored.
pub const MAX_STORED: usize = 200;

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).map_or("", |value| value.to_str().unwrap())
}

/// What a request asks for in `x-do`, which is no part of its payload.
///
/// The first word is `hold`, `fail`, `large` or a status. The second, if there is one, is the step
/// to hold or fail in, or what the reconciler is to find: `nothing` or `unclear`.
#[derive(Clone, Default)]
pub struct Order {
    pub action: String,
    pub detail: String,
}

impl Order {
    pub fn of(headers: &HeaderMap) -> Self {
        let order = header(headers, "x-do");
        let (action, detail) = order.split_once(' ').unwrap_or((order, ""));
        Self { action: action.to_owned(), detail: detail.to_owned() }
    }

    pub fn status(&self) -> StatusCode {
        self.action.parse().unwrap_or(StatusCode::CREATED)
    }
}

#[derive(Clone, Default)]
struct Account {
    /// The downstream id of each effect.
    effects: Vec<String>,
    last_order: Order,
    has_held: bool,
}

#[derive(Clone, Default)]
pub struct Handler {
    accounts: Arc<Mutex<HashMap<String, Account>>>,
    released: watch::Sender<bool>,
}

impl Handler {
    /// One effect. Its value is the request's `x-name` and the downstream id. A handler with no
    /// steps gives the empty name for `step`.
    pub async fn run(&self, headers: &HeaderMap, step: &str, downstream_id: &str) -> String {
        let order = Order::of(headers);
        let holds = order.action == "hold" && order.detail == step;
        self.account(header(headers, "x-user"), |account| {
            account.effects.push(downstream_id.to_owned());
            account.last_order = order.clone();
            account.has_held |= holds;
        });
        if holds {
            self.released.subscribe().wait_for(|released| *released).await.unwrap();
        }
        let padding = ".".repeat(if order.action == "large" { MAX_STORED } else { 0 });
        format!("{} {downstream_id}{padding}", header(headers, "x-name"))
    }

    pub async fn respond(&self, headers: &HeaderMap, downstream_id: &str) -> Response {
        let body = self.run(headers, "", downstream_id).await;
        response(headers, Order::of(headers).status(), body)
    }

    fn account<T>(&self, user: &str, open: impl FnOnce(&mut Account) -> T) -> T {
        open(self.accounts.lock().unwrap().entry(user.to_owned()).or_default())
    }

    /// The downstream id of each of the user's effects.
    pub fn effects(&self, user: &str) -> Vec<String> {
        self.account(user, |account| account.effects.clone())
    }

    pub fn last_order(&self, user: &str) -> Order {
        self.account(user, |account| account.last_order.clone())
    }

    pub async fn holds(&self, user: &str) {
        let has_held = || async { self.account(user, |account| account.has_held).then_some(()) };
        eventually(&format!("the run of {user} holds"), has_held).await;
    }

    /// Lets every run that holds go on.
    pub fn release(&self) {
        self.released.send_replace(true);
    }
}

/// Sets the cookie that the request names in `x-cookie`, if any.
pub fn response(request: &HeaderMap, status: StatusCode, body: String) -> Response {
    let mut response = (status, body).into_response();
    for receipt in ["one", "two"] {
        response.headers_mut().append("x-receipt", HeaderValue::from_static(receipt));
    }
    if let Some(cookie) = request.get("x-cookie") {
        response.headers_mut().insert("set-cookie", cookie.clone());
    }
    response
}
