//! Giving requests their keys.

use std::task::{Context, Poll};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Request};
use tower_layer::Layer;
use tower_service::Service;

use crate::request::key::DEFAULT_HEADER;

/// A new key: 128 random bits as 32 hexadecimal digits.
///
/// Set it on the request yourself if you may have to send that request again later, such as after
/// a restart.
pub fn new_key() -> HeaderValue {
    key_between("")
}

fn key_between(quote: &str) -> HeaderValue {
    let digits = hex::encode(rand::random::<[u8; 16]>());
    HeaderValue::try_from([quote, &digits, quote].concat())
        .expect("hexadecimal digits are a valid header value")
}

/// Gives an unsafe request, such as a POST, a [random key](new_key) if it has none.
#[derive(Clone, Debug)]
#[must_use]
pub struct KeyLayer {
    header: HeaderName,
    is_quoted: bool,
}

impl KeyLayer {
    /// A layer that sets `Idempotency-Key`.
    pub fn new() -> Self {
        Self { header: DEFAULT_HEADER, is_quoted: false }
    }

    /// The header that carries the key. Give [`RetryPolicy`](super::RetryPolicy) the same one.
    pub fn key_header(mut self, name: HeaderName) -> Self {
        self.header = name;
        self
    }

    /// Puts the keys in double quotes, for a server that insists on the IETF draft's syntax. They
    /// are bare by default, as most APIs expect. `OnceLayer` takes both for the same key.
    pub fn quoted(mut self) -> Self {
        self.is_quoted = true;
        self
    }

    pub(super) fn add_key(&self, method: &Method, headers: &mut HeaderMap) {
        if !method.is_safe() && !headers.contains_key(&self.header) {
            // Fails only for a map that is full. The request then has no key, and is not retried.
            let _ = headers
                .try_insert(&self.header, key_between(if self.is_quoted { "\"" } else { "" }));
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

/// The service that [`KeyLayer`] makes.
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
