//! From what a customer can quote to the record's id.

use http::Method;

use super::{Identity, OnceLayer};
use crate::engine::Kind;
use crate::request::key;
use crate::{RecordId, Rejection};

impl OnceLayer {
    /// The record of the request that `user` sent with this method, path and key, for
    /// [`inspect`](Self::inspect) and [`resolve`](Self::resolve). It does not call the store.
    ///
    /// `user` has an id for each part of the [`Scope`](crate::Scope) as it is written, up to the
    /// part that found the user. A part that found nobody is `""`, and a shared one is left out.
    ///
    /// | Scope | `user` |
    /// |---|---|
    /// | `user` | `&["42"]` |
    /// | `Scope::host().and(user)` | `&["a.example", "42"]` |
    /// | `user.or(cookie)` | `&["42"]`, or `&["", "a1b2"]` for a visitor |
    /// | `Scope::shared()` | `&[]` |
    ///
    /// `path` is the whole path as it was sent, and a query after it is ignored. With
    /// [`Identity::Token`] the key is the token.
    ///
    /// ```
    /// # use tower_once::{BoxError, OnceLayer};
    /// # async fn support(once: OnceLayer) -> Result<(), BoxError> {
    /// let id = once.record_id(&["42"], &http::Method::POST, "/payments", "5f0c2a9e")?;
    /// println!("{:?}", once.inspect(&id).await?.state);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// `scope-missing` if `user` does not fit the scope, and `key-invalid` for a malformed key.
    pub fn record_id(
        &self,
        user: &[&str],
        method: &Method,
        path: &str,
        key: &str,
    ) -> Result<RecordId, Rejection> {
        let options = &self.0.options;
        let (user, namespace) = (options.settings.scope.named(user)?, &options.settings.namespace);
        let key = match options.key_from {
            Some(_) => key::check(key.into())?,
            None => key::from_text(key)?,
        };
        if options.identity == Identity::Token {
            return Ok(user.record_id(namespace, Kind::Token, &[key.as_bytes()]));
        }
        let path = path.split_once('?').map_or(path, |(path, _)| path);
        Ok(user.record_id(namespace, Kind::Key, &[method.as_str(), path, &key].map(str::as_bytes)))
    }
}
