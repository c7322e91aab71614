//! What else tells two requests apart: headers that count, and where the path comes from.

use std::borrow::Cow;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, HeaderName};

use super::OnceBuilder;
use crate::ConfigError;
use crate::digest::{self, Digest};
use crate::request::full_path;

type FindPath = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct Matching {
    /// Sorted, so that the order of the settings changes no digest.
    headers: Vec<HeaderName>,
    bad_header: Option<Arc<http::Error>>,
    path_from: Option<Arc<FindPath>>,
}

impl<S> OnceBuilder<S> {
    /// Makes a header part of the payload, such as one that names the target account or the API
    /// version. Call it once for each header.
    ///
    /// A key that comes again with another value is `key-reused`, and a request with no key is a
    /// new one. With [`Payload::Ignore`](crate::Payload::Ignore) only these headers are compared.
    pub fn compare_header(
        mut self,
        name: impl TryInto<HeaderName, Error: Into<http::Error>>,
    ) -> Self {
        let matching = &mut self.options.matching;
        match name.try_into() {
            Ok(name) => matching.headers.push(name),
            Err(error) => matching.bad_header = Some(Arc::new(error.into())),
        }
        matching.headers.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        matching.headers.dedup();
        self
    }

    /// Says where a request's whole path is, without its query. `None` keeps the default.
    ///
    /// A nested router strips its prefix, so inside it `/a/pay` and `/b/pay` look alike, and would
    /// be one record. The feature `axum` sees through that for axum 0.8 alone. With any other
    /// router or version, or with that feature off, give the path here:
    ///
    /// ```
    /// # use tower_once::{OnceLayer, Scope, store::MemoryStore};
    /// # let builder = OnceLayer::builder(MemoryStore::new(), Scope::shared());
    /// use axum::extract::OriginalUri;
    ///
    /// let builder =
    ///     builder.path_from(|head| Some(head.extensions.get::<OriginalUri>()?.path().to_owned()));
    /// ```
    pub fn path_from(
        mut self,
        find: impl Fn(&Parts) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.options.matching.path_from = Some(Arc::new(find));
        self
    }
}

impl Matching {
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.bad_header.clone().map_or(Ok(()), |error| {
            Err(ConfigError::new("compare_header", "is not a header name").caused_by(error))
        })
    }

    pub(super) fn path<'a>(&self, head: &'a Parts) -> Cow<'a, str> {
        let found = self.path_from.as_ref().and_then(|find| find(head));
        found.map_or_else(|| full_path(head).into(), Cow::Owned)
    }

    /// Adds the compared headers to a payload's digest.
    pub(super) fn digest(&self, payload: Option<Digest>, headers: &HeaderMap) -> Option<Digest> {
        let present = || self.headers.iter().filter(|name| headers.contains_key(*name));
        // Such a request keeps its digest, so its retries survive the deploy that adds the setting.
        if self.headers.is_empty() || payload.is_some() && present().next().is_none() {
            return payload;
        }
        let mut fields = vec![b"headers".to_vec(), payload.map(Vec::from).unwrap_or_default()];
        for name in present() {
            // A proxy may join a header's lines in this way.
            let lines = headers.get_all(name).iter().map(|line| line.as_bytes().trim_ascii());
            fields.extend([name.as_str().into(), lines.collect::<Vec<_>>().join(&b", "[..])]);
        }
        Some(digest::of_fields(fields.iter().map(Vec::as_slice)))
    }
}
