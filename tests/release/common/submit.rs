//! A client's request, and what it can rely on in the reply.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Method, Request, request};
use serde::{Deserialize, Serialize};
use testbed::eventually;
use tower::ServiceExt;

use super::handler::header;

/// Where a submit goes, and what is special about it.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub route: &'static str,
    pub is_encrypted: bool,
    pub extra: Option<Extra>,
}

/// Something for which a version may store more than the release does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Extra {
    Host,
    RepeatedField,
    Cookie,
}

impl Target {
    pub fn name(self) -> String {
        let encrypted = if self.is_encrypted { "encrypted-" } else { "" };
        let extra = self.extra.map(|extra| format!("-{extra:?}")).unwrap_or_default();
        format!("{encrypted}{}{extra}", self.route)
    }

    pub fn is_known_by_content(self) -> bool {
        ["content", "keyless"].contains(&self.route)
    }

    pub fn has_steps(self) -> bool {
        ["steps", "job-steps"].contains(&self.route)
    }

    /// Whether another payload under the same key or token is refused.
    pub fn compares_payloads(self) -> bool {
        !self.is_known_by_content() && !["job", "job-steps", "lock"].contains(&self.route)
    }
}

/// A form that can be sent any number of times. Each user makes one submit.
#[derive(Clone)]
pub struct Submit {
    pub target: Target,
    pub user: String,
    pub token: Option<String>,
    pub cents: u32,
    /// The first word of each effect's value, which tells whose run made it.
    name: String,
    order: &'static str,
}

impl Submit {
    pub fn new(target: Target, user: String, token: Option<String>) -> Self {
        Self { target, user, token, cents: 100, name: "first".to_owned(), order: "" }
    }

    /// Gets a token from `app`, if the route takes one.
    pub async fn prepare(target: Target, user: String, app: &Router) -> Self {
        let mut submit = Self::new(target, user, None);
        if target.route == "token" {
            let form = submit.request(Method::GET, "form").body(Body::empty());
            submit.token = Some(Reply::to(form.unwrap(), app).await.body);
        }
        submit
    }

    pub fn doing(&self, order: &'static str) -> Self {
        Self { order, ..self.clone() }
    }

    pub fn named(&self, name: impl ToString) -> Self {
        Self { name: name.to_string(), ..self.clone() }
    }

    fn request(&self, method: Method, route: &str) -> request::Builder {
        let folder = if self.target.is_encrypted { "/encrypted" } else { "" };
        let request = Request::builder().method(method).header("x-user", &self.user);
        let request = request.uri(format!("{folder}/{route}?currency=eur"));
        match self.target.extra {
            Some(Extra::Host) => request.header("host", "shop.example"),
            Some(Extra::Cookie) => request.header("x-cookie", "cart=7; HttpOnly"),
            Some(Extra::RepeatedField) | None => request,
        }
    }

    pub async fn send(&self, app: &Router) -> Reply {
        let mut body = format!("to=b%C3%B6b&cents={}", self.cents);
        if self.target.extra == Some(Extra::RepeatedField) {
            body += "&id=1&gift=on&id=2";
        }
        let mut request = self
            .request(Method::POST, self.target.route)
            .header("content-type", "application/x-www-form-urlencoded")
            .header("x-name", &self.name)
            .header("x-do", self.order);
        if let Some(token) = &self.token {
            body += &format!("&_once={token}");
        } else if self.target.compares_payloads() {
            request = request.header("idempotency-key", "k");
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

    /// Has an operator resolve the submit's doubt as having had no effect, once the grace is over.
    pub async fn resolve(&self, app: &Router) {
        let resolve = || async {
            let request = self.request(Method::POST, "no-effect").body(Body::empty());
            (Reply::to(request.unwrap(), app).await.summary == "200").then_some(())
        };
        eventually(&format!("the doubt of {} is resolved", self.user), resolve).await;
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

    /// Whether the layer found a record and would not run the submit. A refusal for any other
    /// cause, such as a store that is down, would prove nothing.
    pub fn is_refusal(&self) -> bool {
        ["409 in-flight", "409 duplicate", "422 key-reused", "500 in-doubt"]
            .contains(&&*self.summary)
    }

    /// Whether it is `first` once more.
    pub fn replays(&self, first: &Self) -> bool {
        self.summary == "201 again" && (&self.headers, &self.body) == (&first.headers, &first.body)
    }
}
