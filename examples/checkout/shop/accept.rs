//! What a client asks for in its `Accept` headers.

use axum::http::HeaderName;
use axum::http::header::{ACCEPT, ACCEPT_LANGUAGE};
use axum::http::request::Parts;
use mediatype::{MediaTypeList, ReadParams, names};

/// Browsers name `text/html`. A bare `*/*` is what curl and `fetch` send.
pub fn accepts_html(head: &Parts) -> bool {
    lines(head, ACCEPT).flat_map(MediaTypeList::new).flatten().any(|range| {
        let refused = range.get_param(names::Q).is_some_and(|q| q.as_str().parse() == Ok(0.0));
        range.ty == names::TEXT && range.subty == names::HTML && !refused
    })
}

/// Whether Chinese of any region ranks above English. Of equals, the first wins.
pub fn prefers_chinese(head: &Parts) -> bool {
    // One range at a time: given a list, the library sorts it, and `q=NaN` can make that panic.
    let ranges = lines(head, ACCEPT_LANGUAGE).flat_map(|line| line.split(','));
    let (mut chinese, mut best) = (false, 0.0);
    for (tag, quality) in ranges.flat_map(accept_language::parse_with_quality) {
        let language = tag.split('-').next().unwrap_or_default().to_ascii_lowercase();
        if matches!(&*language, "zh" | "en") && quality > best {
            (chinese, best) = (language == "zh", quality);
        }
    }
    chinese
}

fn lines(head: &Parts, name: HeaderName) -> impl Iterator<Item = &str> {
    head.headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok())
}
