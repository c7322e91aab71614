//! An anonymous session in a cookie, standing in for a real shop's login.

use axum::extract::{FromRequestParts, Request};
use axum::http::header::{COOKIE, SET_COOKIE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{AppendHeaders, IntoResponse, Response};
use cookie::{Cookie, SameSite};

use super::refusal;

const COOKIE_NAME: &str = "checkout_session";

#[derive(Clone, Copy, PartialEq)]
pub struct Session(u128);

impl Session {
    pub fn id(&self) -> String {
        format!("{:032x}", self.0)
    }

    fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let lines = headers.get_all(COOKIE).iter();
        let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
        let mut cookies = lines.flat_map(Cookie::split_parse).flatten();
        let cookie = cookies.find(|cookie| cookie.name() == COOKIE_NAME)?;
        u128::from_str_radix(cookie.value(), 16).ok().map(Self)
    }
}

impl<S: Sync> FromRequestParts<S> for Session {
    type Rejection = Response;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        let missing = || refusal::plain(StatusCode::UNAUTHORIZED, head, |words| words.no_session);
        head.extensions.get().copied().ok_or_else(missing)
    }
}

/// Puts the visitor's [`Session`] into the request's extensions.
///
/// Only a page view starts one. If a submit did, each copy of it would be another user's.
pub async fn attach(mut request: Request, next: Next) -> Response {
    let known = Session::from_headers(request.headers());
    let is_view = matches!(*request.method(), Method::GET | Method::HEAD);
    let started = (known.is_none() && is_view).then(|| Session(rand::random()));
    if let Some(session) = known.or(started) {
        request.extensions_mut().insert(session);
    }
    let set_cookie = started.map(|session| {
        let cookie = Cookie::build((COOKIE_NAME, session.id())).path("/");
        (SET_COOKIE, cookie.http_only(true).same_site(SameSite::Lax).to_string())
    });
    (AppendHeaders(set_cookie), next.run(request).await).into_response()
}
