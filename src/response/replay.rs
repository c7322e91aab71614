//! Answering a duplicate with the stored response.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use sfv::{BareItem, List, ListEntry, Parser};

use super::rejection::Rejection;
use super::stored::{Stored, is_redirect, take_fields};
use crate::RecordId;
use crate::engine::Replay;

/// A fast handler can finish between the two clicks of a double click.
const DOUBLE_CLICK: Duration = Duration::from_secs(1);
const REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// Each field that names a response's compression, with the request's field that must allow it.
static CODINGS: [(HeaderName, HeaderName); 2] = [
    (CONTENT_ENCODING, ACCEPT_ENCODING),
    (HeaderName::from_static("grpc-encoding"), HeaderName::from_static("grpc-accept-encoding")),
];

/// Which repeats of a finished submit get its response.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replays {
    Never,
    /// With no key, a later repeat may be meant, as in add, remove, add. A replay would then report
    /// a success that did not happen.
    DoubleClicks,
    Always,
}

pub(crate) fn is_double_click(replay: &Replay) -> bool {
    replay.overlapped || replay.age.is_some_and(|age| age < DOUBLE_CLICK)
}

/// The response's body is its data and its trailers.
pub(crate) fn replay(
    id: RecordId,
    replay: &Replay,
    replays: Replays,
    request: &HeaderMap,
) -> Result<Response<(Bytes, Option<HeaderMap>)>, Rejection> {
    let Stored { status, content } =
        Stored::decode(&replay.answer).ok_or_else(|| Rejection::in_doubt(id))?;
    let is_same_submit = replay.overlapped || (is_redirect(status) && is_double_click(replay));
    let content = match replays {
        Replays::Never => return Err(Rejection::not_run(Some(status))),
        Replays::DoubleClicks if !is_same_submit => return Err(Rejection::not_run(Some(status))),
        _ => content.filter(|content| can_read(request, &content.headers)),
    };
    let mut content = content.ok_or_else(|| Rejection::duplicate(status))?;
    // Fails only for a map that is already as large as a map can be.
    let _ = content.headers.try_insert(REPLAYED, HeaderValue::from_static("true"));
    let mut response = Response::new((content.body, content.trailers));
    *response.status_mut() = status;
    *response.headers_mut() = content.headers;
    Ok(response)
}

/// Adds the cookies that a run has put aside.
pub(crate) fn add_cookies(headers: &mut HeaderMap, cookies: &Bytes) {
    for (name, value) in &take_fields(cookies, cookies).unwrap_or_default().0 {
        let _ = headers.try_append(name, value.clone());
    }
}

fn can_read(request: &HeaderMap, response: &HeaderMap) -> bool {
    CODINGS.iter().all(|(used, allowed)| {
        // Responses have few fields, so this is quicker than hashing the name.
        if !response.keys().any(|name| name == used) {
            return true;
        }
        let allowed = codings(request, allowed).unwrap_or_default();
        let is_allowed = |coding: &str| {
            let listed = |name: &str| allowed.iter().find(|(listed, _)| listed == name);
            coding == "identity"
                || listed(coding).or(listed("*")).is_some_and(|(_, wanted)| *wanted)
        };
        codings(response, used)
            .is_some_and(|used| used.iter().all(|(coding, _)| is_allowed(coding)))
    })
}

/// The codings that a field lists, each with whether its weight is above zero.
fn codings(headers: &HeaderMap, name: &HeaderName) -> Option<Vec<(String, bool)>> {
    let lines: Vec<_> = headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
    let mut text = lines.join(&b',').to_ascii_lowercase();
    // These fields are Structured Field lists, but for allowing space anywhere.
    text.retain(|byte| !byte.is_ascii_whitespace());
    let list: List = Parser::new(&text).parse().ok()?;
    let coding = |entry: &ListEntry| {
        let ListEntry::Item(item) = entry else {
            return None;
        };
        let wanted = match item.params.get("q") {
            Some(BareItem::Integer(weight)) => i64::from(*weight) > 0,
            Some(BareItem::Decimal(weight)) => f64::from(*weight) > 0.0,
            _ => true,
        };
        Some((item.bare_item.as_token()?.as_str().to_owned(), wanted))
    };
    list.iter().map(coding).collect()
}
