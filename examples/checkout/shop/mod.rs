//! The shop's routes, their layers and their handlers.

mod accept;
mod ledger;
mod pages;
mod refusal;
mod session;
mod tokens;
mod words;

use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Form, Router, middleware};
use ledger::{Counter, Deed, Ledger};
use pages::{Draft, History, OrderForm, Receipt, ShopPage, html};
use session::Session;
use tokens::{Tokens, is_token};
use tower_once::store::Store;
use tower_once::{ConfigError, Identity, LockLayer, OnceLayer, Rejection, Scope};
use words::{Words, with_seconds};

#[derive(Clone, Copy)]
pub struct Pace {
    /// How long a handler takes to answer.
    pub delay: Duration,
    /// How long the wallet rests after a withdrawal.
    pub cooldown: Duration,
}

#[derive(Clone)]
pub struct Shop {
    once: OnceLayer,
    wallet_once: OnceLayer,
    lock: LockLayer,
    ledger: Ledger,
    pace: Pace,
}

impl Shop {
    pub fn new(store: impl Store + Clone, pace: Pace) -> Result<Self, ConfigError> {
        let ledger = Ledger::default();
        let refusals_at = |counter: Counter| {
            let ledger = ledger.clone();
            move |rejection: &Rejection, head: &Parts| {
                refusal::page(rejection, head, counter, &ledger)
            }
        };
        let once = OnceLayer::builder(store.clone(), Scope::extension(Session::id))
            .namespace("checkout")
            .identity(Identity::Token)
            .on_reject(refusals_at(Counter::Protected))
            .build()?;
        let wallet_once = once.to_builder().on_reject(refusals_at(Counter::Wallet)).build()?;
        let lock = LockLayer::builder(store, Scope::extension(Session::id))
            .namespace("checkout")
            .name("withdraw")
            .cooldown(pace.cooldown)
            .on_reject(refusals_at(Counter::Wallet))
            .build()?;
        Ok(Self { once, wallet_once, lock, ledger, pace })
    }

    pub fn router(&self) -> Router {
        let orders = post(order).route_layer(self.once.clone());
        let withdrawals = post(withdraw).route_layer(self.lock.clone());
        // The token goes outside the lock, so that a repeat gets its receipt and not a refusal.
        let wallet = withdrawals.clone().route_layer(self.wallet_once.clone());
        Router::new()
            .route("/", get(home))
            .route("/unprotected/orders", post(order).layer(Extension(Counter::Unprotected)))
            .route("/orders", orders.get(receipt).layer(Extension(Counter::Protected)))
            .route("/wallet", wallet.get(receipt).layer(Extension(Counter::Wallet)))
            // The lock alone, for comparison: after the cooldown, a repeat withdraws again.
            .route("/withdrawals", withdrawals)
            .fallback(async |head: Parts| nothing_here(StatusCode::NOT_FOUND, &head))
            .method_not_allowed_fallback(async |head: Parts| {
                nothing_here(StatusCode::METHOD_NOT_ALLOWED, &head)
            })
            // Outermost, so that the other layers find the session.
            .layer(middleware::from_fn(session::attach))
            .with_state(self.clone())
    }

    /// Waits for the handlers whose clients have gone.
    pub async fn drain(&self) {
        self.once.drain().await;
        self.lock.drain().await;
    }

    fn page(&self, session: Session, head: &Parts, tokens: Tokens) -> ShopPage {
        let words = Words::for_visitor(head);
        let history = |counter| History {
            runs: self.ledger.runs(session, counter),
            form_is_spent: self.ledger.run_of_form(counter, head).is_some(),
        };
        ShopPage {
            words,
            tokens,
            unprotected: OrderForm::blank(words),
            protected: OrderForm::blank(words),
            unprotected_orders: history(Counter::Unprotected),
            protected_orders: history(Counter::Protected),
            withdrawals: history(Counter::Wallet),
            wallet_terms: with_seconds(words.wallet.1, self.pace.cooldown.as_secs()),
        }
    }

    fn refuse(&self, rejection: Rejection, head: &Parts) -> Response {
        match refusal::page(&rejection, head, Counter::Protected, &self.ledger) {
            Some(page) => page.map(Body::from),
            None => rejection.into_response(),
        }
    }
}

async fn home(State(shop): State<Shop>, session: Session, head: Parts) -> Response {
    if let Some(tokens) = Tokens::in_address(&head) {
        return html(&shop.page(session, &head, tokens));
    }
    match Tokens::issue(&shop.once, &head).await {
        // A browser's history then keeps the tokens, whatever becomes of its caches.
        Ok(tokens) if accept::accepts_html(&head) => {
            ([(CACHE_CONTROL, "no-store")], Redirect::to(&format!("/?{tokens}"))).into_response()
        }
        Ok(tokens) => html(&shop.page(session, &head, tokens)),
        Err(rejection) => shop.refuse(rejection, &head),
    }
}

async fn order(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    session: Session,
    head: Parts,
    Form(draft): Form<Draft>,
) -> Response {
    let wrong = match draft.check() {
        Ok(deed) => return carry_out(&shop, session, counter, &head, deed).await,
        Err(field) => field,
    };
    // A 422 makes the token valid again, so the form goes back with the one it came with.
    let tokens = match Tokens::in_address(&head) {
        Some(tokens) => tokens,
        None => match (Tokens::issue(&shop.once, &head).await, draft.token.clone()) {
            (Ok(tokens), Some(order)) if is_token(&order) => Tokens { order, ..tokens },
            (Ok(tokens), _) => tokens,
            (Err(rejection), _) => return shop.refuse(rejection, &head),
        },
    };
    let mut page = shop.page(session, &head, tokens);
    let protected = counter == Counter::Protected;
    let form = if protected { &mut page.protected } else { &mut page.unprotected };
    *form = OrderForm { draft, wrong: Some(wrong) };
    (StatusCode::UNPROCESSABLE_ENTITY, html(&page)).into_response()
}

async fn withdraw(State(shop): State<Shop>, session: Session, head: Parts) -> Response {
    carry_out(&shop, session, Counter::Wallet, &head, Deed::Withdrawal).await
}

async fn carry_out(
    shop: &Shop,
    session: Session,
    counter: Counter,
    head: &Parts,
    deed: Deed,
) -> Response {
    let run = shop.ledger.record(session, counter, head, deed);
    tokio::time::sleep(shop.pace.delay).await;
    html(&Receipt { words: Words::for_visitor(head), run })
}

/// A receipt's address, opened again.
async fn receipt(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    head: Parts,
) -> Response {
    match shop.ledger.run_of_form(counter, &head) {
        Some(run) => html(&Receipt { words: Words::for_visitor(&head), run }),
        None => nothing_here(StatusCode::NOT_FOUND, &head),
    }
}

fn nothing_here(status: StatusCode, head: &Parts) -> Response {
    refusal::plain(status, head, |words| words.not_found)
}
