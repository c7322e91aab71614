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
use axum::response::{IntoResponse, Redirect, Response, Result};
use axum::routing::{get, post};
use axum::{Extension, Form, Router, middleware};
pub use ledger::Ledger;
use ledger::{Counter, Deed, Run};
use pages::{Draft, ExpiredPage, History, OrderForm, Receipt, ShopPage, html};
use session::Session;
use tokens::{Tokens, is_token};
use tower_once::store::Store;
use tower_once::{ConfigError, Identity, LockLayer, OnceLayer, Outcome, Rejection, Scope};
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
    pub fn new(store: impl Store + Clone, ledger: Ledger, pace: Pace) -> Result<Self, ConfigError> {
        let refusals_at = |counter: Counter| {
            move |rejection: &Rejection, head: &Parts| refusal::page(rejection, head, counter)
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
            // A browser is sent to these three after a refusal.
            .route("/orders/first", get(first_order))
            .route("/orders/expired", post(new_form).layer(Extension(Counter::Protected)))
            .route("/wallet/expired", post(new_form).layer(Extension(Counter::Wallet)))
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

    async fn page(&self, session: Session, head: &Parts, tokens: Tokens) -> Result<ShopPage> {
        let (words, runs) = (Words::for_visitor(head), self.runs(session, head).await?);
        Ok(ShopPage {
            words,
            unprotected: OrderForm::blank(words),
            protected: OrderForm::blank(words),
            unprotected_orders: History::at(Counter::Unprotected, &runs, &tokens),
            protected_orders: History::at(Counter::Protected, &runs, &tokens),
            withdrawals: History::at(Counter::Wallet, &runs, &tokens),
            wallet_terms: with_seconds(words.wallet.1, self.pace.cooldown.as_secs()),
            tokens,
        })
    }

    async fn runs(&self, session: Session, head: &Parts) -> Result<Vec<Run>> {
        self.ledger.runs(session).await.map_err(|error| {
            tracing::error!(%error, "cannot read the ledger");
            refusal::plain(StatusCode::SERVICE_UNAVAILABLE, head, |words| words.failed).into()
        })
    }

    /// The visitor's run that came from the form which the request's address names.
    async fn run_of_form(
        &self,
        session: Session,
        counter: Counter,
        head: &Parts,
    ) -> Result<Option<Run>> {
        let Some(tokens) = Tokens::in_address(head) else { return Ok(None) };
        let mut runs = self.runs(session, head).await?.into_iter();
        Ok(runs.find(|run| run.counter == counter && tokens.led_to(run)))
    }

    async fn new_tokens(&self, head: &Parts) -> Result<Tokens> {
        Tokens::issue(&self.once, head).await.map_err(|rejection| {
            match refusal::page(&rejection, head, Counter::Protected) {
                Some(page) => page.map(Body::from).into(),
                None => rejection.into(),
            }
        })
    }
}

async fn home(State(shop): State<Shop>, session: Session, head: Parts) -> Result<Response> {
    if let Some(tokens) = Tokens::in_address(&head) {
        return Ok(html(&shop.page(session, &head, tokens).await?));
    }
    let tokens = shop.new_tokens(&head).await?;
    if accept::accepts_html(&head) {
        // A browser's history then keeps the tokens, whatever becomes of its caches.
        return Ok(uncached(Redirect::to(&format!("/?{tokens}"))));
    }
    Ok(html(&shop.page(session, &head, tokens).await?))
}

async fn order(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    session: Session,
    head: Parts,
    Form(draft): Form<Draft>,
) -> Response {
    match draft.check() {
        Ok(deed) => carry_out(&shop, session, counter, &head, deed).await,
        Err(field) => {
            let form = OrderForm { draft, wrong: Some(field) };
            // Nothing was ordered, even if showing the form fails. So the token is valid again.
            (Outcome::Failed, send_back(&shop, session, counter, &head, form).await).into_response()
        }
    }
}

/// Shows a form that has a wrong field, with the token that it came with.
async fn send_back(
    shop: &Shop,
    session: Session,
    counter: Counter,
    head: &Parts,
    form: OrderForm,
) -> Result<Response> {
    let tokens = match Tokens::in_address(head) {
        Some(tokens) => tokens,
        None => match (shop.new_tokens(head).await?, form.draft.token.clone()) {
            (tokens, Some(order)) if is_token(&order) => Tokens { order, ..tokens },
            (tokens, _) => tokens,
        },
    };
    let mut page = shop.page(session, head, tokens).await?;
    match counter {
        Counter::Protected => page.protected = form,
        _ => page.unprotected = form,
    }
    Ok((StatusCode::UNPROCESSABLE_ENTITY, html(&page)).into_response())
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
    let token = Tokens::in_address(head).and_then(|all| all.of(counter).map(str::to_owned));
    match shop.ledger.record(session, counter, token, deed).await {
        Ok(run) => {
            tokio::time::sleep(shop.pace.delay).await;
            html(&Receipt { words: Words::for_visitor(head), run })
        }
        // The write may have reached Redis. A 500 tells the layer not to run this form again.
        Err(error) => {
            tracing::error!(%error, "cannot write to the ledger");
            refusal::plain(StatusCode::INTERNAL_SERVER_ERROR, head, |words| words.in_doubt)
        }
    }
}

/// A receipt's address, opened again.
async fn receipt(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    session: Session,
    head: Parts,
) -> Result<Response> {
    Ok(match shop.run_of_form(session, counter, &head).await? {
        Some(run) => html(&Receipt { words: Words::for_visitor(&head), run }),
        None => nothing_here(StatusCode::NOT_FOUND, &head),
    })
}

/// `key-reused` does not say how the first submit ended. Only the ledger knows.
async fn first_order(State(shop): State<Shop>, session: Session, head: Parts) -> Result<Response> {
    let first = shop.run_of_form(session, Counter::Protected, &head).await?;
    Ok(refusal::already_sent(first, &head))
}

/// Shows what an expired form held in a new form. It orders nothing.
async fn new_form(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    session: Session,
    head: Parts,
    Form(draft): Form<Draft>,
) -> Result<Response> {
    let Some(tokens) = Tokens::in_address(&head) else {
        // As on the front page, the tokens go in the address, so that Back finds the same form.
        let tokens = shop.new_tokens(&head).await?;
        return Ok(uncached(Redirect::temporary(&format!("{}/expired?{tokens}", counter.path()))));
    };
    let history = History::at(counter, &shop.runs(session, &head).await?, &tokens);
    let order = (counter == Counter::Protected).then_some(OrderForm { draft, wrong: None });
    Ok(html(&ExpiredPage { words: Words::for_visitor(&head), tokens, order, history }))
}

fn uncached(redirect: Redirect) -> Response {
    ([(CACHE_CONTROL, "no-store")], redirect).into_response()
}

fn nothing_here(status: StatusCode, head: &Parts) -> Response {
    refusal::plain(status, head, |words| words.not_found)
}
