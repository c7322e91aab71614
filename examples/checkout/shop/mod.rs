//! The shop's routes, their layers and their handlers.

mod ledger;
mod pages;
mod refusal;
mod session;

use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CACHE_CONTROL;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Form, Router, middleware};
use ledger::{Counter, Ledger};
use pages::{Draft, ITEMS, OrderForm, Receipt, ShopPage, html};
use session::Session;
use tower_once::store::Store;
use tower_once::{ConfigError, Identity, LockLayer, OnceLayer, Scope};

const COOLDOWN: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Shop {
    once: OnceLayer,
    lock: LockLayer,
    ledger: Ledger,
    delay: Duration,
}

impl Shop {
    /// A shop whose handlers take `delay` to answer.
    pub fn new(store: impl Store + Clone, delay: Duration) -> Result<Self, ConfigError> {
        let once = OnceLayer::builder(store.clone(), Scope::extension(Session::id))
            .namespace("checkout")
            .identity(Identity::Token)
            .on_reject(refusal::page)
            .build()?;
        let lock = LockLayer::builder(store, Scope::extension(Session::id))
            .namespace("checkout")
            .name("withdraw")
            .cooldown(COOLDOWN)
            .on_reject(refusal::page)
            .build()?;
        Ok(Self { once, lock, ledger: Ledger::default(), delay })
    }

    pub fn router(&self) -> Router {
        let orders = |counter: Counter| post(order).layer(Extension(counter));
        Router::new()
            .route("/", get(home))
            .route("/unprotected/orders", orders(Counter::Unprotected))
            .route("/orders", orders(Counter::Protected).route_layer(self.once.clone()))
            .route("/withdrawals", post(withdraw).route_layer(self.lock.clone()))
            // Outermost, so that both layers find the session.
            .layer(middleware::from_fn(session::attach))
            .with_state(self.clone())
    }

    /// Waits for the handlers whose clients have gone.
    pub async fn drain(&self) {
        self.once.drain().await;
        self.lock.drain().await;
    }

    fn page(&self, session: Session) -> ShopPage {
        ShopPage {
            items: ITEMS,
            unprotected: OrderForm::blank(self.ledger.runs(session, Counter::Unprotected)),
            protected: OrderForm::blank(self.ledger.runs(session, Counter::Protected)),
            withdrawals: self.ledger.runs(session, Counter::Wallet),
            cooldown_seconds: COOLDOWN.as_secs(),
        }
    }

    /// Sends `page`, with a new token unless its protected form has one.
    async fn show(&self, head: &Parts, status: StatusCode, mut page: ShopPage) -> Response {
        if page.protected.draft.token.is_none() {
            match self.once.issue_token(head).await {
                Ok(token) => page.protected.draft.token = Some(token.to_string()),
                Err(rejection) => {
                    return match refusal::page(&rejection, head) {
                        Some(page) => page.map(Body::from),
                        None => rejection.into_response(),
                    };
                }
            }
        }
        // A visit gets a new token, and Back gets the old one. With `no-store` Back would not.
        (status, [(CACHE_CONTROL, "private, no-cache")], html(&page)).into_response()
    }
}

async fn home(State(shop): State<Shop>, session: Session, head: Parts) -> Response {
    shop.show(&head, StatusCode::OK, shop.page(session)).await
}

async fn order(
    State(shop): State<Shop>,
    Extension(counter): Extension<Counter>,
    session: Session,
    head: Parts,
    Form(draft): Form<Draft>,
) -> Response {
    match draft.summary() {
        Ok(summary) => {
            let run = shop.ledger.record(session, counter, summary);
            tokio::time::sleep(shop.delay).await;
            html(&Receipt { noun: "Order", run })
        }
        Err(error) => {
            let mut page = shop.page(session);
            let protected = counter == Counter::Protected;
            let form = if protected { &mut page.protected } else { &mut page.unprotected };
            (form.draft, form.error) = (draft, Some(error));
            // A 422 makes the token valid again, so the form goes back with the one it came with.
            shop.show(&head, StatusCode::UNPROCESSABLE_ENTITY, page).await
        }
    }
}

async fn withdraw(State(shop): State<Shop>, session: Session) -> Response {
    let run = shop.ledger.record(session, Counter::Wallet, "¥100 to your bank".into());
    tokio::time::sleep(shop.delay).await;
    html(&Receipt { noun: "Withdrawal", run })
}
