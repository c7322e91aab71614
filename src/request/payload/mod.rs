//! Digests of what a request carries.
//!
//! A digest is stored, so its value can never change. `docs/payloads.md` specifies it.

mod fields;
mod form;
mod json;
mod long_header;
mod media;
mod multipart;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use sha2::{Digest, Sha256};

use fields::{Fields, hash_framed};
use media::{Media, Syntax};

/// Offsets into a body's canonical form are 32 bits wide. A longer body is hashed as bytes.
const MAX_PARSED_LEN: usize = 1 << 28;

/// How the payloads of two requests are compared: their queries, media types and bodies.
///
/// The handler always gets the original bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Payload {
    /// By value. Ignores JSON whitespace, member order and escapes, the order and
    /// percent-encoding of form and query fields, multipart boundaries, and the spelling of
    /// `Content-Type`.
    ///
    /// Numbers are compared by their text, and repeated names keep their order. A body that does
    /// not parse as its type is compared byte for byte.
    #[default]
    Canonical,
    /// Byte for byte: the query, `Content-Type`, `Content-Encoding` and the body.
    Bytes,
    /// Not at all. A key that is reused for something else gets the first request's response.
    Ignore,
    /// By what a function returns. [`Payload::from_fn`] makes one.
    Custom(PayloadFn),
}

/// The function inside [`Payload::Custom`].
#[derive(Clone)]
pub struct PayloadFn(Arc<DigestFn>);

type DigestFn = dyn Fn(&Parts, &[u8]) -> [u8; 32] + Send + Sync;

impl fmt::Debug for PayloadFn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PayloadFn").finish_non_exhaustive()
    }
}

impl Payload {
    /// Compares what `f` returns for a request's head and body, and nothing else.
    ///
    /// ```
    /// use tower_once::Payload;
    ///
    /// // The query holds only a cache buster, so the body alone counts.
    /// let payload = Payload::from_fn(|_head, body| body.to_vec());
    /// ```
    pub fn from_fn<T: AsRef<[u8]>>(f: impl Fn(&Parts, &[u8]) -> T + Send + Sync + 'static) -> Self {
        Self::Custom(PayloadFn(Arc::new(move |head, body| {
            Kind::Custom.hasher().chain_update(f(head, body)).finalize().into()
        })))
    }

    /// The digest of a request's payload, or `None` for [`Payload::Ignore`].
    pub(crate) fn digest(&self, head: &Parts, body: &Bytes) -> Option<[u8; 32]> {
        match self {
            Self::Canonical => Some(canonical_digest(head, body)),
            Self::Bytes => Some(exact_digest(head, body)),
            Self::Ignore => None,
            Self::Custom(PayloadFn(f)) => Some(f(head, body)),
        }
    }
}

/// Whether the body is of a type that [`form_fields`] reads.
pub(crate) fn is_form(head: &Parts) -> bool {
    matches!(Media::of(&head.headers).syntax(), Syntax::Form | Syntax::Multipart { .. })
}

/// The values of every non-file field called `name` in a URL-encoded or multipart body.
pub(crate) fn form_fields(head: &Parts, body: &Bytes, name: &str) -> Vec<Vec<u8>> {
    match Media::of(&head.headers).syntax() {
        Syntax::Form => form::values(body, name),
        Syntax::Multipart { boundary } => multipart::values(body, boundary, name),
        Syntax::Json | Syntax::Opaque => Vec::new(),
    }
}

/// The first byte that is hashed. It keeps digests that were made in different ways apart.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Kind {
    Json = b'J',
    Form = b'F',
    Multipart = b'M',
    Opaque = b'O',
    Exact = b'B',
    Custom = b'C',
}

impl Kind {
    fn hasher(self) -> Sha256 {
        Sha256::new_with_prefix([self as u8])
    }
}

fn canonical_digest(head: &Parts, body: &Bytes) -> [u8; 32] {
    let media = Media::of(&head.headers);
    let begin = |kind: Kind| {
        let mut hasher = kind.hasher();
        form::fields(head.uri.query().unwrap_or_default().as_bytes()).hash_into(&mut hasher);
        media.fields(kind).hash_into(&mut hasher);
        hasher
    };
    let with_fields = |kind: Kind, fields: Fields| {
        let mut hasher = begin(kind);
        fields.hash_into(&mut hasher);
        hasher
    };
    let parsed = match media.syntax() {
        _ if body.len() > MAX_PARSED_LEN => None,
        Syntax::Json => json::canonical(body).map(|text| begin(Kind::Json).chain_update(text)),
        Syntax::Form => Some(with_fields(Kind::Form, form::fields(body))),
        Syntax::Multipart { boundary } => {
            multipart::fields(body, boundary).map(|parts| with_fields(Kind::Multipart, parts))
        }
        Syntax::Opaque => None,
    };
    parsed.unwrap_or_else(|| begin(Kind::Opaque).chain_update(body)).finalize().into()
}

fn exact_digest(head: &Parts, body: &[u8]) -> [u8; 32] {
    let mut hasher = Kind::Exact.hasher();
    hash_framed(&mut hasher, head.uri.query().unwrap_or_default().as_bytes());
    let mut headers = Fields::default();
    for name in [CONTENT_ENCODING, CONTENT_TYPE] {
        for value in head.headers.get_all(&name) {
            headers.push(name.as_ref(), value.as_bytes());
        }
    }
    headers.hash_into(&mut hasher);
    hasher.chain_update(body).finalize().into()
}
