//! The parts of a `multipart/form-data` body, read with the parser that axum uses.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use multer::{Field, Multipart};
use sha2::{Digest, Sha256};

use super::fields::{Fields, hash_framed, hash_number};
use super::media::Parameterized;

/// More than any client sends. The parsers take some thirty times the size of a parameter.
const MAX_PARAMETERS: usize = 64;

/// Whether a part has a header with more than [`MAX_PARAMETERS`].
pub(super) fn has_long_header(body: &[u8], boundary: &str) -> bool {
    let is_long = |text: &[u8]| text.iter().filter(|byte| **byte == b';').count() > MAX_PARAMETERS;
    let mut is_in_headers = false;
    is_long(body)
        && body.split(|byte| *byte == b'\n').any(|line| {
            let is_header = is_in_headers;
            let before = line.trim_ascii_end().strip_suffix(boundary.as_bytes());
            is_in_headers =
                (is_header && line != b"\r") || before.is_some_and(|it| it.ends_with(b"--"));
            is_header && is_long(line)
        })
}

/// Each part's name, with a digest of its headers and content. `None` if the body is malformed.
pub(super) fn fields(body: &Bytes, boundary: &str) -> Option<Fields> {
    let mut fields = Fields::default();
    for_each_part(body, boundary, |part| {
        let name = part.name().unwrap_or_default().to_owned();
        let mut hasher = Sha256::new();
        hash_headers(&part, &mut hasher);
        read(part, |chunk| hasher.update(chunk))?;
        fields.push(name.as_bytes(), &hasher.finalize());
        Some(())
    })?;
    Some(fields)
}

/// The contents of the parts called `wanted` that are not files. None if the body is malformed.
pub(super) fn values(body: &Bytes, boundary: &str, wanted: &str) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
    if has_long_header(body, boundary) {
        return values;
    }
    let whole = for_each_part(body, boundary, |part| {
        if part.name() == Some(wanted) && part.file_name().is_none() {
            let mut value = Vec::new();
            read(part, |chunk| value.extend_from_slice(chunk))?;
            values.push(value);
        }
        Some(())
    });
    whole.map(|()| values).unwrap_or_default()
}

fn for_each_part(
    body: &Bytes,
    boundary: &str,
    mut visit: impl FnMut(Field<'_>) -> Option<()>,
) -> Option<()> {
    // The whole body is at hand, so the parser never has to wait, and a content is one chunk.
    let mut parts = Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
    while let Some(part) = parts.next_field().now_or_never()?.ok()? {
        // RFC 7578 requires it, and the parser drops content from a part with no headers.
        part.headers().get(CONTENT_DISPOSITION)?;
        visit(part)?;
    }
    Some(())
}

fn read(mut part: Field<'_>, mut take: impl FnMut(&[u8])) -> Option<()> {
    while let Some(chunk) = part.chunk().now_or_never()?.ok()? {
        take(&chunk);
    }
    Some(())
}

/// As [`Fields`] would, but with no copy of the values. The parser keeps one for each name.
fn hash_headers(part: &Field<'_>, hasher: &mut Sha256) {
    let mut headers: Vec<_> = part.headers().iter().collect();
    headers.sort_by_key(|(name, _)| name.as_str());
    hash_number(hasher, headers.len());
    for (name, value) in headers {
        let parsed = match *name {
            CONTENT_DISPOSITION => Parameterized::disposition(value.as_bytes()),
            CONTENT_TYPE => Parameterized::media_type(value.as_bytes()),
            _ => None,
        };
        // A header that is malformed is hashed as it came.
        let spelled = parsed.map(|header| header.text(None));
        hash_framed(hasher, name.as_ref());
        hash_framed(hasher, spelled.as_ref().map_or(value.as_bytes(), String::as_bytes));
    }
}
