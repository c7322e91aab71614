//! Digests of what a request carries.
//!
//! A digest is stored, so its value can never change. `docs/stored-format.md` specifies it.
//! This module imports nothing from the crate, so that its benchmark can include it.

mod fields;
mod form;
mod json;
mod media;
mod multipart;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::request::Parts;
use sha2::Digest;

use self::fields::{Fields, HashedAs, hash_framed};
use self::media::{Media, Syntax};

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
    /// Numbers are compared by their text, and repeated names keep their order. If other fields
    /// stand between the values of a repeated name, the order of all the fields counts. A body that
    /// does not parse as its type is compared byte for byte.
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
            HashedAs::Custom.hasher().chain_update(f(head, body)).finalize().into()
        })))
    }

    pub(crate) fn fingerprint(
        &self,
        head: &Parts,
        body: &Bytes,
    ) -> Result<Fingerprint, LongHeader> {
        let digest = match self {
            Self::Canonical => {
                let media = Media::of(&head.headers);
                if let Syntax::Multipart { boundary } = media.syntax()
                    && multipart::has_long_header(body, boundary)
                {
                    return Err(LongHeader);
                }
                let (digest, order) = canonical(head.uri.query().unwrap_or_default(), &media, body);
                return Ok(Fingerprint { digest: Some(digest), order });
            }
            Self::Bytes => Some(exact_digest(head, body)),
            Self::Ignore => None,
            Self::Custom(PayloadFn(f)) => Some(f(head, body)),
        };
        Ok(Fingerprint { digest, order: None })
    }
}

/// A header of a multipart field has too many parameters to parse quickly.
#[derive(Debug)]
pub(crate) struct LongHeader;

/// What two requests with the same payload share.
pub(crate) struct Fingerprint {
    /// `None` for [`Payload::Ignore`].
    pub(crate) digest: Option<[u8; 32]>,
    /// The order of the fields, if a name is repeated. It is stored beside the digest.
    pub(crate) order: Option<[u8; 8]>,
}

/// The digest of a request that has this JSON body and nothing else.
pub(crate) fn json_digest(json: &Bytes) -> [u8; 32] {
    canonical("", &Media::PlainJson, json).0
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

fn canonical(query: &str, media: &Media<'_>, body: &Bytes) -> ([u8; 32], Option<[u8; 8]>) {
    let (mut json, mut fields) = (None, None);
    let kind = match media.syntax() {
        _ if body.len() > MAX_PARSED_LEN => HashedAs::Opaque,
        Syntax::Json => {
            json = json::canonical(body);
            json.as_ref().map_or(HashedAs::Opaque, |_| HashedAs::Json)
        }
        Syntax::Form => {
            fields = Some(form::fields(body));
            HashedAs::Form
        }
        Syntax::Multipart { boundary } => {
            fields = multipart::fields(body, boundary);
            fields.as_ref().map_or(HashedAs::Opaque, |_| HashedAs::Multipart)
        }
        Syntax::Opaque => HashedAs::Opaque,
    };
    let (mut hasher, mut order) = (kind.hasher(), None);
    form::fields(query.as_bytes()).hash_into(&mut hasher).hash_order(&mut order);
    media.fields(kind).hash_into(&mut hasher);
    match (json, fields) {
        (Some(text), _) => hasher.update(text),
        (_, Some(fields)) => fields.hash_into(&mut hasher).hash_order(&mut order),
        (None, None) => hasher.update(body),
    }
    (hasher.finalize().into(), order.and_then(|order| order.finalize().first_chunk().copied()))
}

fn exact_digest(head: &Parts, body: &[u8]) -> [u8; 32] {
    let mut hasher = HashedAs::Exact.hasher();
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
