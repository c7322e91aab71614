//! Adds idempotency keys to requests.

use std::task::{Context, Poll};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};
use tower_layer::Layer;
use tower_service::Service;

use crate::request::key::HEADERS;

/// Makes a new idempotency key: 128 random bits, written as 32 hexadecimal digits.
///
/// If you may have to send a request again later, such as after a restart, save this key and set
/// the header yourself.
pub fn new_key() -> HeaderValue {
    key_between("")
}

fn key_between(quote: &str) -> HeaderValue {
    let digits = hex::encode(rand::random::<[u8; 16]>());
    HeaderValue::try_from([quote, &digits, quote].concat())
        .expect("hexadecimal digits are a valid header value")
}

/// Adds a [random idempotency key](new_key) to each request that can change something, such as a
/// POST, PUT, PATCH or DELETE.
///
/// A request that already has `Idempotency-Key` is left as it is. If it has only
/// `X-Idempotency-Key`, that key is copied to `Idempotency-Key`, since not every server reads both.
#[derive(Clone, Debug)]
#[must_use]
pub struct KeyLayer {
    pub(super) header: Option<HeaderName>,
    is_quoted: bool,
}

impl KeyLayer {
    /// Creates a layer that sets `Idempotency-Key`.
    pub fn new() -> Self {
        Self { header: None, is_quoted: false }
    }

    /// Puts the key in this header, and looks for an existing key in no other header. Give
    /// [`RetryPolicy::key_header`](super::RetryPolicy::key_header) the same name.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.header = Some(name);
        self
    }

    /// Puts each key in double quotes, for a server that requires the syntax of the IETF draft.
    ///
    /// By default a key has no quotes, as most APIs expect. `OnceLayer` accepts both forms.
    pub fn quoted(mut self) -> Self {
        self.is_quoted = true;
        self
    }

    pub(super) fn add_key(&self, method: &Method, headers: &mut HeaderMap) {
        let [standard, other] = &HEADERS;
        let name = self.header.as_ref().unwrap_or(standard);
        if method.is_safe() || headers.contains_key(name) {
            return;
        }
        let mut keys = Vec::from_iter(headers.get_all(other).iter().cloned());
        if keys.is_empty() || self.header.is_some() {
            keys = vec![key_between(if self.is_quoted { "\"" } else { "" })];
        }
        for key in keys {
            // This fails only if the map is full. The request then has no key, and is not retried.
            let _ = headers.try_append(name, key);
        }
    }
}

impl Default for KeyLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for KeyLayer {
    type Service = KeyService<S>;

    fn layer(&self, inner: S) -> KeyService<S> {
        KeyService { keys: self.clone(), inner }
    }
}

/// The service that [`KeyLayer`] creates.
#[derive(Clone, Debug)]
pub struct KeyService<S> {
    keys: KeyLayer,
    inner: S,
}

impl<S: Service<Request<B>>, B> Service<Request<B>> for KeyService<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> S::Future {
        let (mut head, body) = request.into_parts();
        self.keys.add_key(&head.method, &mut head.headers);
        self.inner.call(Request::from_parts(head, body))
    }
}
