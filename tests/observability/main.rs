//! What an operator sees, as `docs/operations.md` describes it.
//!
//! Each test has a runtime on its own thread, so what a thread records belongs to one test.

mod alerts;
#[path = "../doubles/faulty.rs"]
mod faulty;
mod logs;
#[cfg(feature = "metrics")]
mod metrics;

use std::cell::RefCell;
use std::io;
use std::sync::Once;
use std::time::Duration;

use axum::body::Body;
use axum::{Extension, Router, routing::post};
use http::{Request, Response, StatusCode, request};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_once::{Attempt, OnceBuilder, OnceLayer, Scope};

use self::faulty::Faulty;

const SECOND: Duration = Duration::from_secs(1);
/// Part of everything that must stay out of logs and labels.
const SECRET: &str = "hunter2";

thread_local!(static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

struct ThreadLog;

impl io::Write for ThreadLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The subscriber is global, since tracing caches across threads whether an event is wanted.
fn builder() -> (OnceBuilder<Faulty>, Faulty) {
    static SUBSCRIBE: Once = Once::new();
    SUBSCRIBE.call_once(|| {
        let format = tracing_subscriber::fmt().with_ansi(false).without_time();
        format.with_max_level(tracing::Level::TRACE).with_writer(|| ThreadLog).init();
    });
    let store = Faulty::memory();
    (OnceLayer::builder(store.clone(), Scope::cookie("session")), store)
}

/// `/slow` takes a minute and `/broken` ends in doubt. Both write to the log.
fn routes() -> Router {
    let slow = async |Extension(attempt): Extension<Attempt>| {
        sleep(60 * SECOND).await;
        tracing::info!("slow is done with {attempt:?}");
    };
    let ok = async || ([("set-cookie", format!("next={SECRET}"))], format!("receipt {SECRET}"));
    let broken = async || {
        tracing::info!("broken is done");
        (StatusCode::INTERNAL_SERVER_ERROR, SECRET)
    };
    Router::new().route("/ok", post(ok)).route("/slow", post(slow)).route("/broken", post(broken))
}

fn request(path: &str) -> request::Builder {
    Request::post(format!("{path}?card={SECRET}"))
        .header("cookie", format!("session={SECRET}"))
        .header("authorization", format!("Bearer {SECRET}"))
        .header("content-type", "application/json")
}

fn keyed(path: &str) -> request::Builder {
    request(path).header("idempotency-key", format!("key-{SECRET}"))
}

async fn send(app: &Router, request: request::Builder) -> Response<Body> {
    let body = format!(r#"{{"password":"{SECRET}"}}"#);
    app.clone().oneshot(request.body(Body::from(body)).unwrap()).await.unwrap()
}
