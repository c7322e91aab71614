//! A client of an application under test.

use std::error::Error;

use axum::Router;
use axum::body::{Body, to_bytes};
use http::{Request, StatusCode};
use testbed::eventually;
use tower::ServiceExt;
use tower_once::Rejection;

#[derive(Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub body: String,
    pub is_replay: bool,
    /// What the log says of a refusal.
    pub cause: String,
}

impl Reply {
    /// The code of a refusal.
    pub fn code(&self) -> Option<String> {
        let problem: serde_json::Value = serde_json::from_str(&self.body).ok()?;
        Some(problem["code"].as_str()?.to_owned())
    }

    #[track_caller]
    pub fn assert_refused(&self, code: &str) {
        assert_eq!(self.code().as_deref(), Some(code), "{self:?}");
    }

    #[track_caller]
    pub fn assert_booked(&self, key: &str) {
        assert_eq!((self.status.as_u16(), &*self.body), (200, &*format!("booked {key}")));
    }
}

/// Posts `key` as the key and as the body, for one and the same user.
pub fn submit(app: &Router, key: &str) -> impl Future<Output = Reply> + use<> {
    submit_as(app, "user", key)
}

pub fn submit_as(app: &Router, user: &str, key: &str) -> impl Future<Output = Reply> + use<> {
    let request = Request::post("/").header("x-user", user).header("idempotency-key", key);
    let response = app.clone().oneshot(request.body(Body::from(key.to_owned())).unwrap());
    async move {
        let (head, body) = response.await.unwrap().into_parts();
        let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
        let is_replay = head.headers.contains_key("idempotent-replayed");
        let cause = head.extensions.get::<Rejection>().and_then(Error::source);
        let causes = std::iter::successors(cause, |&cause| cause.source());
        let cause = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
        Reply { status: head.status, body, is_replay, cause }
    }
}

/// Submits until the answer is one that a client would not retry.
pub async fn retry(app: &Router, key: &str) -> Reply {
    eventually("a retry gets a final answer", async || {
        let reply = submit(app, key).await;
        let is_passing = matches!(reply.code().as_deref(), Some("in-flight" | "store-unavailable"));
        (!is_passing).then_some(reply)
    })
    .await
}
