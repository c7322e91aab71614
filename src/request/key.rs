//! Idempotency keys.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};
use sfv::{BareItem, Item, Parser};

use super::only;
use crate::response::{Rejection, RejectionKind};

pub(crate) const DEFAULT_HEADER: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_LENGTH: usize = 255;

pub(crate) fn from_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Result<Option<Cow<'a, str>>, Rejection> {
    let key = only(headers.get_all(name).iter().map(|value| unquote(value.as_bytes())))
        .map_err(|_| invalid("The request has two idempotency keys that differ."))?;
    key.map(|key| key.ok_or_else(malformed).and_then(check)).transpose()
}

/// The key that a header with this value carries.
pub(crate) fn from_text(value: &str) -> Result<Cow<'_, str>, Rejection> {
    check(unquote(value.as_bytes()).ok_or_else(malformed)?)
}

/// A bare value, or the text of a Structured Field string.
fn unquote(value: &[u8]) -> Option<Cow<'_, str>> {
    let text = str::from_utf8(value).ok()?.trim_ascii();
    if !text.starts_with('"') {
        return Some(text.into());
    }
    match Parser::new(text).parse::<Item>().ok()?.bare_item {
        BareItem::String(key) => Some(String::from(key).into()),
        _ => None,
    }
}

pub(crate) fn check(key: Cow<'_, str>) -> Result<Cow<'_, str>, Rejection> {
    // With no early exit, the compiler checks many bytes at a time.
    let printable = key.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if printable && (1..=MAX_LENGTH).contains(&key.len()) { Ok(key) } else { Err(malformed()) }
}

fn malformed() -> Rejection {
    invalid("An idempotency key is 1 to 255 printable ASCII characters, bare or in double quotes.")
}

fn invalid(detail: &'static str) -> Rejection {
    Rejection::new(RejectionKind::KeyInvalid, detail)
}
