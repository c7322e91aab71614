//! An instance of either version, and a client for it.

use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use testbed::eventually;
use tower::ServiceExt;

use super::handler::{Handler, header};
use super::place::Place;

/// No test lasts so long.
pub const LONG_LEASE: Duration = Duration::from_hours(1);

/// The application, as built on one version of the crate.
#[derive(Clone, Copy)]
pub struct Version {
    /// Creates the table, and gives its schema.
    pub migrate: fn(Place) -> BoxFuture<'static, Option<String>>,
    /// Connects, and gives the routes, whose runs hold this lease.
    pub start: fn(Place, Handler, Duration) -> BoxFuture<'static, Router>,
}

impl Version {
    pub async fn instance(self, place: &Place, handler: &Handler) -> Router {
        (self.start)(place.clone(), handler.clone(), LONG_LEASE).await
    }

    /// Starts an instance on a runtime of its own, and ends that while the submit's handler runs.
    pub async fn crash_during(self, submit: &Submit, place: &Place, lease: Duration) {
        let (submit, place) = (submit.doing("hold"), place.clone());
        let until_the_run_starts = async move {
            let handler = Handler::default();
            let app = (self.start)(place, handler.clone(), lease).await;
            let user = submit.user.clone();
            tokio::spawn(async move { submit.send_until_answered(&app).await });
            handler.has_started(&user).await;
        };
        let crash = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.unwrap().block_on(until_the_run_starts);
        };
        tokio::task::spawn_blocking(crash).await.unwrap();
    }
}

/// A form that can be sent any number of times. Each user makes one submit.
#[derive(Clone)]
pub struct Submit {
    pub route: &'static str,
    pub user: String,
    pub token: Option<String>,
    pub cents: u32,
    /// The response's first word, which tells whose run made it.
    name: String,
    order: &'static str,
}

impl Submit {
    pub fn new(route: &'static str, user: String, token: Option<String>) -> Self {
        Self { route, user, token, cents: 100, name: "first".to_owned(), order: "" }
    }

    /// Gets a token from `app`, if the route takes one.
    pub async fn prepare(route: &'static str, user: String, app: &Router) -> Self {
        let form = Request::get("/form").header("x-user", &user).body(Body::empty()).unwrap();
        let token = if route == "token" { Some(Reply::to(form, app).await.body) } else { None };
        Self::new(route, user, token)
    }

    pub fn doing(&self, order: &'static str) -> Self {
        Self { order, ..self.clone() }
    }

    pub fn named(&self, name: impl ToString) -> Self {
        Self { name: name.to_string(), ..self.clone() }
    }

    pub async fn send(&self, app: &Router) -> Reply {
        let mut body = format!("to=b%C3%B6b&cents={}", self.cents);
        let mut request = Request::post(format!("/{}?currency=eur", self.route))
            .header("content-type", "application/x-www-form-urlencoded")
            .header("x-user", &self.user)
            .header("x-name", &self.name)
            .header("x-do", self.order);
        match (self.route, &self.token) {
            (_, Some(token)) => body += &format!("&_once={token}"),
            ("key" | "transaction", _) => request = request.header("idempotency-key", "k"),
            _ => {}
        }
        Reply::to(request.body(Body::from(body)).unwrap(), app).await
    }

    /// Retries while the layer says to.
    pub async fn send_until_answered(&self, app: &Router) -> Reply {
        let is_final = |reply: &Reply| {
            !["409 in-flight", "409 busy", "503 store-unavailable"].contains(&&*reply.summary)
        };
        let what = format!("{} gets an answer", self.user);
        eventually(&what, || async { Some(self.send(app).await).filter(is_final) }).await
    }
}

/// What a client can rely on. A refusal's wording may change, so its body is left out.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    /// Such as `201`, `201 again` or `409 in-flight`.
    pub summary: String,
    pub headers: Vec<String>,
    pub body: String,
}

impl Reply {
    async fn to(request: Request<Body>, app: &Router) -> Self {
        let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
        let body = String::from_utf8(to_bytes(body, 1 << 16).await.unwrap().into()).unwrap();
        let (status, code) = (head.status.as_u16(), header(&head.headers, "once-code"));
        if !code.is_empty() {
            let summary = format!("{status} {code}");
            return Self { summary, headers: Vec::new(), body: String::new() };
        }
        let again =
            if header(&head.headers, "idempotent-replayed") == "true" { " again" } else { "" };
        let values =
            ["content-type", "x-receipt"].iter().flat_map(|name| head.headers.get_all(*name));
        let headers = values.map(|value| value.to_str().unwrap().to_owned()).collect();
        Self { summary: format!("{status}{again}"), headers, body }
    }
}
