//! A tab on the front page of a shop of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::Response;
use http::Method;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tower::ServiceExt;
use tower_once::store::MemoryStore;

use crate::driver::Browser;
use crate::shop::{Ledger, Pace, Shop};

/// Handlers answer at once, and no cooldown ends within a test.
pub const QUICK: Pace = Pace { delay: Duration::ZERO, cooldown: Duration::from_secs(3600) };
/// A second click usually finds the handler still running.
pub const SLOW: Pace = Pace { delay: Duration::from_secs(1), ..QUICK };

pub fn shop_in_memory(pace: Pace) -> Shop {
    Shop::new(MemoryStore::new(), Ledger::in_memory(), pace).unwrap()
}

pub struct Visit<'a> {
    browser: &'a Browser,
    pub url: String,
    wire: Arc<Wire>,
}

#[derive(Default)]
struct Wire {
    shop: Mutex<Router>,
    submits: AtomicUsize,
    holds_next_answer: AtomicBool,
}

impl<'a> Visit<'a> {
    pub async fn start(browser: &'a Browser) -> Self {
        Self::at_pace(browser, QUICK).await
    }

    pub async fn at_pace(browser: &'a Browser, pace: Pace) -> Self {
        Self::to(browser, shop_in_memory(pace)).await
    }

    pub async fn to(browser: &'a Browser, shop: Shop) -> Self {
        Self::to_router(browser, shop.router()).await
    }

    pub async fn to_router(browser: &'a Browser, shop: Router) -> Self {
        let wire = Arc::new(Wire { shop: shop.into(), ..Wire::default() });
        let app = Router::new().fallback(tap).with_state(wire.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        browser.open(&url).await;
        Self { browser, url, wire }
    }

    /// Puts another shop at the same URL, as a restart does.
    pub fn restart_as(&self, shop: Shop) {
        *self.wire.shop.lock() = shop.router();
    }

    /// The next submit's answer never arrives, so even a slow machine has time to submit again.
    pub fn hold_next_answer(&self) {
        self.wire.holds_next_answer.store(true, Ordering::SeqCst);
    }

    /// How many submits have reached the server.
    pub fn submits(&self) -> usize {
        self.wire.submits.load(Ordering::SeqCst)
    }

    pub async fn heading(&self) -> String {
        self.browser.text("h1").await.concat()
    }

    pub async fn refusal(&self) -> String {
        self.browser.text("#refusal .badge").await.concat()
    }

    /// Opens the front page, and reads what really ran in one section.
    pub async fn runs(&self, section: &str) -> Vec<String> {
        self.browser.open(&self.url).await;
        self.browser.text(&format!("{section} .runs li")).await
    }

    pub async fn order(&self, recipient: &str) {
        self.order_in("#protected", recipient).await;
    }

    pub async fn order_in(&self, section: &str, recipient: &str) {
        self.browser.fill(&format!("{section} [name=recipient]"), recipient).await;
        self.browser.click(&format!("{section} button"), 1).await;
    }
}

async fn tap(State(wire): State<Arc<Wire>>, request: Request) -> Response {
    let is_submit = request.method() == Method::POST;
    wire.submits.fetch_add(usize::from(is_submit), Ordering::SeqCst);
    let is_held = is_submit && wire.holds_next_answer.swap(false, Ordering::SeqCst);
    let shop = wire.shop.lock().clone();
    let Ok(response) = shop.oneshot(request).await;
    if is_held { std::future::pending().await } else { response }
}
