//! What makes two requests the same: whose they are, their key, and what they carry.

pub(crate) mod buffer;
pub(crate) mod host;
pub(crate) mod key;
mod only;
pub(crate) mod payload;
pub(crate) mod route;
mod scope;

use http::request::Parts;

pub(crate) use self::buffer::Budget;
pub(crate) use self::only::{Ambiguous, only};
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
