//! The parts of a `multipart/form-data` body, read with the parser that axum uses.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use multer::{Field, Multipart};
use sha2::{Digest, Sha256};

use super::fields::Fields;
use super::media::Parameterized;

/// Each part's name, with a digest of its headers and content. `None` if the body is malformed.
pub(super) fn fields(body: &Bytes, boundary: &str) -> Option<Fields> {
    let mut fields = Fields::default();
    for_each_part(body, boundary, |part| {
        let name = part.name().unwrap_or_default().to_owned();
        let mut hasher = Sha256::new();
        header_fields(part.headers()).hash_into(&mut hasher);
        read(part, |chunk| hasher.update(chunk))?;
        fields.push(name.as_bytes(), &hasher.finalize());
        Some(())
    })?;
    Some(fields)
}

/// The contents of the parts called `wanted` that are not files. None if the body is malformed.
pub(super) fn values(body: &Bytes, boundary: &str, wanted: &str) -> Vec<Vec<u8>> {
    let mut values = Vec::new();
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
    // The whole body is at hand, so the parser never has to wait.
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

fn header_fields(headers: &HeaderMap) -> Fields {
    let mut fields = Fields::default();
    for (name, value) in headers {
        let parsed = match *name {
            CONTENT_DISPOSITION => Parameterized::disposition(value),
            CONTENT_TYPE => Parameterized::media_type(value),
            _ => None,
        };
        let text = parsed.map(|parsed| parsed.text(None));
        fields.push(name.as_ref(), text.as_ref().map_or(value.as_bytes(), String::as_bytes));
    }
    fields
}
