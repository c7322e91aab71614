//! Telling a client what became of its submit, without running or writing anything.

use axum::body::Body as AxumBody;
use axum::response::Response;
use bytes::Bytes;
use http::header::CACHE_CONTROL;
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method};

use super::layer::{OnceInner, OnceLayer};
use super::options::{Identity, Options};
use super::service::other_host;
use super::token;
use crate::engine::machine::{Wish, observe};
use crate::engine::{Kind, Verdict};
use crate::format::Origin;
use crate::guard::{Refuser, rejection_for};
use crate::request::{host, key};
use crate::response::replay::{Replays, replay};
use crate::response::stored::Stored;
use crate::{Body, Rejection, RejectionKind};

impl OnceLayer {
    /// The response for a GET request that asks what became of a submit.
    ///
    /// Needs the feature `axum`.
    ///
    /// The user and the key come from `head`. `method` and `path` are those of the submit, and the
    /// path is the whole path as it was sent. Call it on the layer that guards that route.
    ///
    /// The answer is the stored response, or `in-flight`, `in-doubt` or `duplicate` as a retry
    /// would get them, or 404 `not-found` if the submit is unknown or had no effect. It only reads
    /// the store, does not wait for a run, and has `Cache-Control: no-store`. See the
    /// [manual](crate::manual::results).
    ///
    /// ```
    /// use axum::{Router, extract::State, response::Response, routing::get};
    /// use http::{Method, request::Parts};
    /// use tower_once::OnceLayer;
    ///
    /// async fn payment_result(State(once): State<OnceLayer>, head: Parts) -> Response {
    ///     once.result_of(&head, &Method::POST, "/payments").await
    /// }
    /// # let _: Router<OnceLayer> = Router::new().route("/payments/result", get(payment_result));
    /// ```
    pub async fn result_of(&self, head: &Parts, method: &Method, path: &str) -> Response {
        let mut response = match stored_response(&self.0, head, method, path).await {
            Ok(response) => response,
            Err(rejection) => Refuser::new(&self.0.options.http, head).refuse(rejection),
        };
        forbid_caching(response.headers_mut());
        response.map(Body::into_axum)
    }
}

async fn stored_response(
    layer: &OnceInner,
    head: &Parts,
    method: &Method,
    path: &str,
) -> Result<Response<Body<AxumBody>>, Rejection> {
    let options = &layer.options;
    let user = options.http.scope.find(head)?;
    let (kind, key) = key_of(options, head)?;
    let id = options.record_id(&user, method, path, &key);
    let host = options.is_host_bound.then(|| host::tag(head)).flatten();
    let wish = Wish { origin: Origin { host, order: None }, ..Wish::default() };

    let found = layer.records.read(id).await.map_err(Rejection::unavailable)?;
    let done = match found.and_then(|found| observe(&layer.engine(kind).terms, wish, &found)) {
        Some(Verdict::Done(done)) => done,
        Some(Verdict::OtherHost(answer)) => return Err(other_host(id, answer.as_ref())),
        Some(verdict) => return Err(rejection_for(id, verdict)),
        None => return Err(not_found()),
    };
    // Where strangers share a scope, a retry must know the payload too. This request shows none.
    if !options.replays() || !user.is_person() {
        let stored = Stored::decode(&done.answer).ok_or_else(|| Rejection::in_doubt(id))?;
        return Err(Rejection::duplicate(stored.status));
    }
    let response = replay(id, &done, Replays::Always, &head.headers)?;
    Ok(response.map(|(data, trailers)| Body::buffered(data, trailers)))
}

/// The submit's key or token.
fn key_of(options: &Options, head: &Parts) -> Result<(Kind, Vec<u8>), Rejection> {
    // A `key_from` that looks in the body finds nothing here, so the header takes its place.
    let find_key = || match options.key_from.as_ref().and_then(|find| find(head, &[])) {
        Some(key) => key::check(key.into()).map(Some),
        None => options.key_in(&head.headers),
    };
    match options.identity {
        Identity::Content => Err(Rejection::misconfigured(
            "`result_of` finds a submit by its key, which `Identity::Content` ignores: \
             use another identity",
        )),
        Identity::Token => Ok((Kind::Token, token::find(head, &Bytes::new(), find_key)?)),
        _ => Ok((Kind::Key, find_key()?.ok_or_else(key::missing)?.as_bytes().to_vec())),
    }
}

fn not_found() -> Rejection {
    let detail = "No request with this key is known to have taken effect. It may still be on its \
                  way, so send it again with the same key, and not with a new one.";
    Rejection::new(RejectionKind::NotFound, detail)
}

/// One URL serves every user and key, and the stored response may allow caching.
fn forbid_caching(headers: &mut HeaderMap) {
    // CDNs and proxies obey these before `Cache-Control`.
    let allows_caching = |name: &&HeaderName| {
        name.as_str().ends_with("-cache-control")
            || matches!(
                name.as_str(),
                "expires" | "surrogate-control" | "edge-control" | "x-accel-expires"
            )
    };
    for name in Vec::from_iter(headers.keys().filter(allows_caching).cloned()) {
        headers.remove(name);
    }
    // Fails only for a map that is already as large as a map can be.
    let _ = headers.try_insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
