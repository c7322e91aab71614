//! A header or a field that a request may repeat.

/// The one value among `values`. A repeat is harmless, but two that differ are ambiguous.
pub(crate) fn only<T: PartialEq>(
    values: impl IntoIterator<Item = T>,
) -> Result<Option<T>, Ambiguous> {
    let mut values = values.into_iter();
    let first = values.next();
    if values.all(|other| first.as_ref() == Some(&other)) { Ok(first) } else { Err(Ambiguous) }
}

pub(crate) struct Ambiguous;
