//! What makes two requests the same: whose they are, their key, and what they carry.

mod budget;
pub(crate) mod buffer;
pub(crate) mod key;
pub(crate) mod payload;
pub(crate) mod route;
mod scope;

use http::request::Parts;

pub(crate) use self::budget::Budget;
pub use self::scope::Scope;
pub(crate) use self::scope::User;

/// The path as the outermost router saw it, since nested routers strip their prefixes.
pub(crate) fn full_path(head: &Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(original) = head.extensions.get::<axum::extract::OriginalUri>() {
        return original.path();
    }
    head.uri.path()
}

/// The one value among `values`. A repeat is harmless, but two that differ are ambiguous.
pub(crate) fn only<T: PartialEq>(
    values: impl IntoIterator<Item = T>,
) -> Result<Option<T>, Ambiguous> {
    let mut values = values.into_iter();
    let first = values.next();
    if values.all(|other| first.as_ref() == Some(&other)) { Ok(first) } else { Err(Ambiguous) }
}

pub(crate) struct Ambiguous;
