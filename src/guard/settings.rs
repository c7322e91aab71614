//! The HTTP settings that both layers have.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Response, request, response};
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;

use crate::body::SendBody;
use crate::engine::{ConfigError, check};
use crate::request::{full_path, route};
use crate::{BoxError, Outcome, Protocol, Rejection, Scope};

type Classify = dyn Fn(&response::Parts) -> Option<Outcome> + Send + Sync;
/// A refusal as the application has made it.
pub(super) type CustomRefusal = Response<UnsyncBoxBody<Bytes, BoxError>>;
pub(super) type OnReject =
    dyn Fn(&Rejection, &request::Parts) -> Option<CustomRefusal> + Send + Sync;
type Skip = dyn Fn(&request::Parts) -> bool + Send + Sync;
type FindPath = dyn Fn(&request::Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub(crate) struct HttpSettings {
    pub(crate) scope: Scope,
    pub(crate) protocol: Protocol,
    pub(crate) classify: Option<Arc<Classify>>,
    /// The statuses that are replayed for a key, though they had no effect.
    pub(crate) final_refusals: Vec<u16>,
    pub(crate) on_reject: Option<Arc<OnReject>>,
    pub(crate) path_from: Option<Arc<FindPath>>,
    pub(crate) skip: Option<Arc<Skip>>,
    pub(crate) skipped_paths: Vec<String>,
}

impl HttpSettings {
    pub(crate) fn new(scope: Scope) -> Self {
        Self {
            scope,
            protocol: Protocol::default(),
            classify: None,
            final_refusals: vec![402, 409, 410, 422],
            on_reject: None,
            path_from: None,
            skip: None,
            skipped_paths: Vec::new(),
        }
    }

    /// A layer for one route is often built from the layer that skips that route.
    pub(crate) fn for_another_route(&self) -> Self {
        Self { skip: None, skipped_paths: Vec::new(), ..self.clone() }
    }

    pub(crate) fn set_on_reject<B: SendBody>(
        &mut self,
        respond: impl Fn(&Rejection, &request::Parts) -> Option<Response<B>> + Send + Sync + 'static,
    ) {
        self.on_reject = Some(Arc::new(move |rejection, head| {
            Some(respond(rejection, head)?.map(|body| body.map_err(Into::into).boxed_unsync()))
        }));
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let problem = "must be a path such as `/login`, `/carts/{id}` or `/public/{*rest}`";
        check("skip_path", self.skipped_paths.iter().all(|path| route::is_valid(path)), problem)?;
        let is_refusal = |status: &u16| (400..499).contains(status) && *status != 408;
        let problem = "must be 4xx statuses other than 408 and 499, which can follow an effect";
        check("final_refusals", self.final_refusals.iter().all(is_refusal), problem)?;
        self.scope.check()
    }

    /// The request's whole path, with the prefix that a nested router has stripped.
    pub(crate) fn path<'a>(&self, head: &'a request::Parts) -> Cow<'a, str> {
        let found = self.path_from.as_ref().and_then(|find| find(head));
        found.map_or_else(|| full_path(head).into(), Cow::Owned)
    }

    /// `CONNECT` only opens a tunnel, such as a WebSocket over HTTP/2, so it is no submit.
    pub(crate) fn skips(&self, head: &request::Parts) -> bool {
        let is_skipped_path = || {
            let path = self.path(head);
            self.skipped_paths.iter().any(|skipped| route::matches(skipped, &path))
        };
        head.method == Method::CONNECT
            || (!self.skipped_paths.is_empty() && is_skipped_path())
            || self.skip.as_ref().is_some_and(|skip| skip(head))
    }
}

/// The builder methods for the callbacks, for a builder with [`HttpSettings`] at this path.
macro_rules! http_settings {
    ($($settings:ident).+) => {
        /// Says that the route speaks GraphQL, JSON-RPC or Connect, so that an error inside a 200
        /// does not count as a success. The default is plain HTTP or gRPC.
        ///
        /// These protocols send reads as POSTs too, so a [`OnceLayer`](crate::OnceLayer) then
        /// guards only the requests that have a key. `to_builder` carries the protocol over.
        ///
        /// ```
        /// # use tower_once::{OnceLayer, Protocol, Scope, store::MemoryStore};
        /// # let builder = OnceLayer::builder(MemoryStore::new(), Scope::shared());
        /// let builder = builder.protocol(Protocol::GraphQl);
        /// ```
        pub fn protocol(mut self, protocol: $crate::Protocol) -> Self {
            self.$($settings).+.protocol = protocol;
            self
        }

        /// Decides a response's outcome from its status and headers. Return `None` for the default
        /// [`Outcome`](crate::Outcome). It is not called if the handler has stated an outcome.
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
        /// It is also called when a handler or an extractor answers with one of this crate's
        /// errors, unless a layer further in has an `on_reject` too.
        pub fn on_reject(
            mut self,
            respond: impl Fn(&$crate::Rejection, &http::request::Parts) -> Option<http::Response<bytes::Bytes>>
            + Send
            + Sync
            + 'static,
        ) -> Self {
            self.$($settings).+.set_on_reject(move |rejection, head| {
                Some(respond(rejection, head)?.map(http_body_util::Full::new))
            });
            self
        }

        /// As [`on_reject`](Self::on_reject), which it replaces, but answers every refusal with a
        /// type that axum can send, such as your application's error.
        ///
        /// Needs the feature `axum`.
        ///
        /// ```
        /// # use axum::response::{IntoResponse, Response};
        /// # use tower_once::{OnceLayer, Rejection, Scope, store::MemoryStore};
        /// # let builder = OnceLayer::builder(MemoryStore::new(), Scope::shared());
        /// enum AppError {
        ///     Refused(Rejection),
        /// }
        ///
        /// impl IntoResponse for AppError {
        ///     fn into_response(self) -> Response {
        ///         let Self::Refused(rejection) = self;
        ///         (rejection.status(), rejection.to_string()).into_response()
        ///     }
        /// }
        ///
        /// let builder = builder.on_reject_with(|rejection, _head| AppError::Refused(rejection));
        /// ```
        #[cfg(feature = "axum")]
        pub fn on_reject_with<R: ::axum::response::IntoResponse>(
            mut self,
            respond: impl Fn($crate::Rejection, &http::request::Parts) -> R + Send + Sync + 'static,
        ) -> Self {
            self.$($settings).+.set_on_reject(move |rejection, head| {
                Some(respond(rejection.clone(), head).into_response())
            });
            self
        }

        /// Says where a request's whole path is, without its query. `None` keeps the default.
        ///
        /// A nested router strips its prefix, so inside it `/a/pay` and `/b/pay` look alike. The
        /// feature `axum` finds the whole path in axum 0.8. With any other router or version, or
        /// with that feature off, give the path here:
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
            find: impl Fn(&http::request::Parts) -> Option<String> + Send + Sync + 'static,
        ) -> Self {
            self.$($settings).+.path_from = Some(std::sync::Arc::new(find));
            self
        }

        /// Lets the requests for one path pass untouched. Call it once for each path.
        ///
        /// Give the whole path, with the prefix of a nested router. As in a router, `{name}` stands
        /// for any one segment, and a last `{*name}` for the rest. It skips every path that
        /// matches, even one that has its own route. `to_builder` does not carry it over.
        pub fn skip_path(mut self, path: &str) -> Self {
            self.$($settings).+.skipped_paths.push(path.to_owned());
            self
        }

        /// Lets the requests for which `skip` returns true pass unguarded. `to_builder` does not
        /// carry it over.
        pub fn skip(
            mut self,
            skip: impl Fn(&http::request::Parts) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.$($settings).+.skip = Some(std::sync::Arc::new(skip));
            self
        }
    };
}

pub(crate) use http_settings;
