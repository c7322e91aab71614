//! Paths as a router writes them, such as `/carts/{id}` and `/public/{*rest}`.

/// Whether it begins with `/`, has braces only around whole segments, and `{*` only in the last.
pub(crate) fn is_valid(route: &str) -> bool {
    let is_segment = |segment: &str| {
        let name = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
        !name.unwrap_or(segment).contains(['{', '}', '?']) && !segment.starts_with('*')
    };
    route.starts_with('/')
        && route.split('/').all(is_segment)
        && !route.rsplit('/').skip(1).any(|segment| segment.starts_with("{*"))
}

pub(crate) fn matches(route: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    for wanted in route.split('/') {
        match segments.next() {
            Some(segment) if wanted.starts_with("{*") => return !segment.is_empty(),
            Some(segment) if wanted.starts_with('{') && !segment.is_empty() => {}
            Some(segment) if segment == wanted => {}
            _ => return false,
        }
    }
    segments.next().is_none()
}
