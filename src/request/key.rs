//! Idempotency keys.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName};
use sfv::{BareItem, Item, Parser};

use super::only;
use crate::response::{Rejection, RejectionKind};

pub(crate) const DEFAULT_HEADER: HeaderName = HeaderName::from_static("idempotency-key");
/// Many payment clients send the second of these, and their retries must be recognised too.
pub(crate) static HEADERS: [HeaderName; 2] =
    [DEFAULT_HEADER, HeaderName::from_static("x-idempotency-key")];
const MAX_LENGTH: usize = 255;

/// Marks a request that a transactional layer let pass only because it has no key.
#[derive(Clone)]
pub(crate) struct Keyless;

/// The key in the first of these headers that the request has.
pub(crate) fn from_header<'a>(
    headers: &'a HeaderMap,
    names: &[HeaderName],
) -> Result<Option<Cow<'a, str>>, Rejection> {
    let mut lines = names.iter().map(|name| headers.get_all(name));
    let Some(lines) = lines.find(|lines| lines.iter().next().is_some()) else { return Ok(None) };
    let key = only(lines.iter().map(|value| unquote(value.as_bytes())))
        .map_err(|_| invalid("The request has two idempotency keys that differ."))?;
    key.map(|key| key.ok_or_else(malformed).and_then(check)).transpose()
}

/// The key that a header with this value carries.
pub(crate) fn from_text(value: &str) -> Result<Cow<'_, str>, Rejection> {
    check(unquote(value.as_bytes()).ok_or_else(malformed)?)
}

/// A bare value, or the text of a Structured Field string.
fn unquote(value: &[u8]) -> Option<Cow<'_, str>> {
    let text = first_of_equal_lines(str::from_utf8(value).ok()?.trim_ascii());
    if !text.starts_with('"') {
        return Some(text.into());
    }
    match Parser::new(text).parse::<Item>().ok()?.bare_item {
        BareItem::String(key) => Some(String::from(key).into()),
        _ => None,
    }
}

/// A proxy may join equal header lines with commas. A key may hold commas too, so each is tried.
fn first_of_equal_lines(text: &str) -> &str {
    let repeats = |line: &&str| {
        let mut rest = text.strip_prefix(line);
        while let Some(next) = rest.and_then(|rest| rest.trim_ascii_start().strip_prefix(',')) {
            rest = next.trim_ascii_start().strip_prefix(line);
        }
        !line.is_empty() && rest == Some("")
    };
    let lines = text.match_indices(',').map(|(end, _)| text[..end].trim_ascii_end());
    // Quoting can double a key's length.
    lines.take_while(|line| line.len() <= 2 * MAX_LENGTH + 2).find(repeats).unwrap_or(text)
}

pub(crate) fn check(key: Cow<'_, str>) -> Result<Cow<'_, str>, Rejection> {
    // With no early exit, the compiler checks many bytes at a time.
    let printable = key.bytes().fold(true, |all, byte| all & matches!(byte, b' '..=b'~'));
    if printable && (1..=MAX_LENGTH).contains(&key.len()) { Ok(key) } else { Err(malformed()) }
}

pub(crate) fn missing() -> Rejection {
    Rejection::new(RejectionKind::KeyMissing, "This request needs an idempotency key.")
}

fn malformed() -> Rejection {
    invalid("An idempotency key is 1 to 255 printable ASCII characters, bare or in double quotes.")
}

fn invalid(detail: &'static str) -> Rejection {
    Rejection::new(RejectionKind::KeyInvalid, detail)
}
