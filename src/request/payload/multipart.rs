//! The parts of a `multipart/form-data` body, read with the parser that axum uses.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use multer::{Field, Multipart};
use sha2::{Digest, Sha256};

use super::fields::{Fields, hash_framed, hash_number};
use super::long_header::LongHeader;
use super::media::Parameterized;

const TYPE_LINE: &[u8] = b"content-type:";
/// No media type begins with it.
const MASK: u8 = b'@';

/// Each part's name, with a digest of its headers and content. `None` if the body is malformed.
pub(super) fn fields(body: &Bytes, boundary: &str) -> Option<Fields> {
    let mut fields = Fields::default();
    for_each_part(body, boundary, |part| {
        let name = part.field.name().unwrap_or_default().to_owned();
        let mut hasher = Sha256::new();
        part.hash_headers(&mut hasher);
        part.read(|chunk| hasher.update(chunk))?;
        fields.push(name.as_bytes(), &hasher.finalize());
        Some(())
    })?;
    Some(fields)
}

/// The contents of the parts called `wanted` that are not files. None if the body is malformed.
pub(super) fn values(body: &Bytes, boundary: &str, wanted: &str) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    let whole = for_each_part(body, boundary, |part| {
        if part.field.name() == Some(wanted) && part.field.file_name().is_none() {
            let mut value = Vec::new();
            part.read(|chunk| value.extend_from_slice(chunk))?;
            values.push(value);
        }
        Some(())
    });
    whole.map(|()| values).unwrap_or_default()
}

fn for_each_part(
    body: &Bytes,
    boundary: &str,
    mut visit: impl FnMut(Part<'_>) -> Option<()>,
) -> Option<()> {
    // The parser spends 32 bytes on each parameter of a part's type, which is not needed here. So
    // where there could be very many, each type is masked, and the parser gives up on it at once.
    let semicolons = body.iter().filter(|byte| **byte == b';').count();
    let is_masked = semicolons > (body.len() / 128).max(64);
    let body = if is_masked { mask_types(body) } else { body.clone() };
    // The whole body is at hand, so the parser never has to wait, and a content is one chunk.
    let mut parts = Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    while let Some(field) = parts.next_field().now_or_never()?.ok()? {
        // RFC 7578 requires it, and the parser drops content from a part with no headers.
        field.headers().get(CONTENT_DISPOSITION)?;
        visit(Part { field, is_masked })?;
    }
    Some(())
}

fn mask_types(body: &[u8]) -> Bytes {
    let masks = lines(body).filter(|(name, _)| !name.is_empty()).count();
    let mut masked = Vec::with_capacity(body.len() + masks);
    for (name, rest) in lines(body) {
        masked.extend_from_slice(name);
        masked.extend((!name.is_empty()).then_some(MASK));
        masked.extend_from_slice(rest);
    }
    masked.into()
}

/// Each line in two: `Content-Type:` if it begins so, and the rest.
fn lines(text: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    text.split_inclusive(|byte| *byte == b'\n').map(|line| {
        let halves = line.split_at_checked(TYPE_LINE.len());
        halves.filter(|(name, _)| name.eq_ignore_ascii_case(TYPE_LINE)).unwrap_or((&[], line))
    })
}

fn unmask(text: &[u8]) -> &[u8] {
    text.strip_prefix(&[MASK]).unwrap_or(text)
}

struct Part<'a> {
    field: Field<'a>,
    is_masked: bool,
}

impl Part<'_> {
    fn read(mut self, mut take: impl FnMut(&[u8])) -> Option<()> {
        while let Some(chunk) = self.field.chunk().now_or_never()?.ok()? {
            if !self.is_masked {
                take(&chunk);
                continue;
            }
            for (name, rest) in lines(&chunk) {
                take(name);
                take(if name.is_empty() { rest } else { unmask(rest) });
            }
        }
        Some(())
    }

    /// As [`Fields`] would, but with no copy of the values. The parser keeps one for each name.
    fn hash_headers(&self, hasher: &mut Sha256) {
        let mut headers: Vec<_> = self.field.headers().iter().collect();
        headers.sort_by_key(|(name, _)| name.as_str());
        hash_number(hasher, headers.len());
        for (name, value) in headers {
            hash_framed(hasher, name.as_ref());
            let value = value.as_bytes();
            match *name {
                CONTENT_DISPOSITION => hash_spelled(hasher, value, Parameterized::disposition),
                CONTENT_TYPE => {
                    let value = if self.is_masked { unmask(value).trim_ascii() } else { value };
                    hash_spelled(hasher, value, Parameterized::media_type);
                }
                _ => hash_framed(hasher, value),
            }
        }
    }
}

/// Hashes a header's one spelling or, if it is malformed, the header as it came.
fn hash_spelled(hasher: &mut Sha256, value: &[u8], parse: fn(&[u8]) -> Option<Parameterized>) {
    let hashed = if LongHeader::is_long(value) {
        LongHeader::parse(value, parse).map(|header| header.hash_into(hasher))
    } else {
        parse(value).map(|header| hash_framed(hasher, header.text(None).as_bytes()))
    };
    hashed.unwrap_or_else(|| hash_framed(hasher, value));
}
