//! The settings that both layers have.

use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Response, request, response};

use crate::engine::{ConfigError, Limits};
use crate::request::{full_path, route};
use crate::{Outcome, Rejection, Scope};

type Classify = dyn Fn(&response::Parts) -> Option<Outcome> + Send + Sync;
pub(super) type OnReject =
    dyn Fn(&Rejection, &request::Parts) -> Option<Response<Bytes>> + Send + Sync;
type Skip = dyn Fn(&request::Parts) -> bool + Send + Sync;

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) scope: Scope,
    pub(crate) namespace: String,
    pub(crate) limits: Limits,
    pub(crate) classify: Option<Arc<Classify>>,
    /// The statuses that are replayed for a key, though they had no effect.
    pub(crate) final_refusals: Vec<u16>,
    pub(crate) on_reject: Option<Arc<OnReject>>,
    pub(crate) skip: Option<Arc<Skip>>,
    pub(crate) skipped_paths: Vec<String>,
}

impl Settings {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            scope,
            namespace: "once".to_owned(),
            limits: Limits::default(),
            classify: None,
            final_refusals: vec![402, 409, 410, 422],
            on_reject: None,
            skip: None,
            skipped_paths: Vec::new(),
        }
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        if self.namespace.is_empty() {
            return Err(ConfigError::new("namespace", "must not be empty"));
        }
        if !self.skipped_paths.iter().all(|path| route::is_valid(path)) {
            let problem = "must be a path such as `/login`, `/carts/{id}` or `/public/{*rest}`";
            return Err(ConfigError::new("skip_path", problem));
        }
        if !self.final_refusals.iter().all(|status| (400..499).contains(status) && *status != 408) {
            let problem = "must be 4xx statuses other than 408 and 499, which can follow an effect";
            return Err(ConfigError::new("final_refusals", problem));
        }
        self.scope.check()?;
        self.limits.check()
    }

    /// `CONNECT` only opens a tunnel, such as a WebSocket over HTTP/2, so it is no submit.
    pub(crate) fn skips(&self, head: &request::Parts) -> bool {
        head.method == Method::CONNECT
            || self.skipped_paths.iter().any(|path| route::matches(path, full_path(head)))
            || self.skip.as_ref().is_some_and(|skip| skip(head))
    }
}

/// The builder methods for the engine's limits, for a builder with [`Settings`] at this path.
macro_rules! limit_settings {
    ($($settings:ident).+) => {
        /// Separates applications that share a store. The default is `"once"`.
        pub fn namespace(mut self, namespace: &str) -> Self {
            self.$($settings).+.namespace = namespace.to_owned();
            self
        }

        /// How long a claim stands without a sign of life. It is renewed every third of this while
        /// the handler runs. The default is 30 s.
        pub fn lease(mut self, lease: std::time::Duration) -> Self {
            self.$($settings).+.limits.lease = lease;
            self
        }

        /// How long a run may take, its response's body included. Then it is dropped, and the
        /// answer is `in-doubt`. The default is 10 min.
        pub fn max_run(mut self, max_run: std::time::Duration) -> Self {
            self.$($settings).+.limits.max_run = max_run;
            self
        }

        /// The deadline on each call to the store, reconnecting included. The default is 1 s.
        pub fn store_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.$($settings).+.limits.store_timeout = timeout;
            self
        }

        /// How many may wait for a running one at a time. Others are refused as if they had
        /// waited. The default is 16,384.
        pub fn max_waiters(mut self, max_waiters: usize) -> Self {
            self.$($settings).+.limits.max_waiters = max_waiters;
            self
        }

        /// How many background tasks there may be before new work is refused as
        /// `store-unavailable`: runs whose caller has left, streamed responses, and writes that
        /// are being retried. The default is 16,384.
        pub fn max_detached(mut self, max_detached: usize) -> Self {
            self.$($settings).+.limits.max_detached = max_detached;
            self
        }
    };
}

/// The builder methods for the callbacks, for a builder with [`Settings`] at this path.
macro_rules! http_settings {
    ($($settings:ident).+) => {
        /// Judges a response by its head. `None` keeps the defaults of
        /// [`Outcome`](crate::Outcome), and an outcome that the handler states comes first.
        pub fn classify(
            mut self,
            classify: impl Fn(&http::response::Parts) -> Option<$crate::Outcome> + Send + Sync + 'static,
        ) -> Self {
            self.$($settings).+.classify = Some(std::sync::Arc::new(classify));
            self
        }

        /// Makes the response for a refusal. `None` keeps the default one. `Once-Code` and
        /// `Retry-After` are added either way.
        ///
        /// It is also asked when a handler or an extractor answers with one of this crate's errors,
        /// unless a layer further in has an `on_reject` too.
        pub fn on_reject(
            mut self,
            respond: impl Fn(&$crate::Rejection, &http::request::Parts) -> Option<http::Response<bytes::Bytes>>
            + Send
            + Sync
            + 'static,
        ) -> Self {
            self.$($settings).+.on_reject = Some(std::sync::Arc::new(respond));
            self
        }

        /// Lets the requests for one path pass untouched. Call it once for each path.
        ///
        /// Give the whole path, with the prefix of a nested router. As in a router, `{name}` stands
        /// for any one segment, and a last `{*name}` for the rest. It covers every path that fits,
        /// even one that has a route of its own. `to_builder` does not carry it over.
        pub fn skip_path(mut self, path: &str) -> Self {
            self.$($settings).+.skipped_paths.push(path.to_owned());
            self
        }

        /// Lets the requests for which `skip` is true pass untouched.
        pub fn skip(
            mut self,
            skip: impl Fn(&http::request::Parts) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.$($settings).+.skip = Some(std::sync::Arc::new(skip));
            self
        }
    };
}

pub(crate) use {http_settings, limit_settings};
