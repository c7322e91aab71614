//! The choices that a [`OnceLayer`](crate::OnceLayer) offers.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderName, Method};

use crate::engine::{ConfigError, Engine, Kind, check, check_lifetime};
use crate::guard::HttpSettings;
use crate::records::Setup;
use crate::request::buffer::Bounds;
use crate::request::{Budget, User};
use crate::response::stored::{Cookies, Keep};
use crate::store::Store;
use crate::{Payload, Protocol, RecordId, Scope};

const DEFAULT_WAIT: Duration = Duration::from_secs(10);
const DEFAULT_BUDGET: usize = 256 << 20;

/// How a submit is recognised when it comes again. Safe methods, such as GET, always pass
/// unguarded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Identity {
    /// By its key. A POST or PATCH with no key is identified by its content, unless it is a gRPC
    /// call, the layer has a [`Protocol`], or the payload is [ignored](Payload::Ignore).
    ///
    /// A repeat with no key gets the first response only if it is a double click: it arrived while
    /// the first request was running, or within a second of a 302 or 303. Later in the
    /// [`window`](crate::OnceBuilder::window) it is refused as `duplicate`.
    #[default]
    KeyOrContent,
    /// By its key, and a request with none is refused.
    Key,
    /// By its key, and a request with none passes untouched.
    KeyIfPresent,
    /// By its content, whatever key it has. A repeated POST gets the first response for the whole
    /// window. With another method, only a double click does.
    Content,
    /// By a token from [`issue_token`](crate::OnceLayer::issue_token), sent in the form field
    /// `_once` or in the key's header.
    Token,
}

/// What a duplicate of a finished submit gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnDuplicate {
    /// The first response, with `Idempotent-Replayed: true`.
    #[default]
    Replay,
    /// A 409, at once. No response is stored.
    Reject,
}

/// What a request gets when the store cannot take its claim.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// The `store-unavailable` refusal. The handler does not run.
    #[default]
    Refuse,
    /// The handler runs unprotected, and that is logged. **Duplicates run too**, and tokens go
    /// unchecked. A request is still refused if the layer read its record before the store failed,
    /// or if `max_detached` has been reached.
    Bypass,
}

type FindKey = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;
type FindLabel = dyn Fn(&Parts) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub(super) struct Options {
    pub(super) setup: Setup,
    pub(super) http: HttpSettings,
    pub(super) identity: Identity,
    pub(super) key_header: Option<HeaderName>,
    pub(super) key_from: Option<Arc<FindKey>>,
    pub(super) payload: Payload,
    /// Sorted, so that the order of the settings changes no digest.
    pub(super) compared_headers: Vec<HeaderName>,
    pub(super) is_host_bound: bool,
    pub(super) label: Option<Arc<FindLabel>>,
    pub(super) window: Duration,
    pub(super) token_lifetime: Duration,
    pub(super) on_duplicate: OnDuplicate,
    pub(super) on_store_error: OnStoreError,
    pub(super) replay_set_cookie: bool,
    pub(super) max_request_body: usize,
    pub(super) max_buffered_bodies: Option<usize>,
    pub(super) max_stream_pause: Duration,
    budget: Budget,
}

impl Options {
    pub(super) fn new(store: Arc<dyn Store>, scope: Scope) -> Self {
        Self {
            setup: Setup::new(store),
            http: HttpSettings::new(scope),
            identity: Identity::default(),
            key_header: None,
            key_from: None,
            payload: Payload::default(),
            compared_headers: Vec::new(),
            is_host_bound: true,
            label: None,
            window: Duration::from_secs(10),
            token_lifetime: Duration::from_mins(30),
            on_duplicate: OnDuplicate::default(),
            on_store_error: OnStoreError::default(),
            replay_set_cookie: false,
            max_request_body: 2 << 20,
            max_buffered_bodies: None,
            max_stream_pause: Duration::from_secs(10),
            budget: Budget::default(),
        }
    }

    pub(super) fn for_another_route(&self) -> Self {
        let (setup, http) = (self.setup.for_another_route(), self.http.for_another_route());
        Self { setup, http, ..self.clone() }
    }

    /// Checks what only a layer has. [`Setup::records`] checks the rest.
    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.http.check()?;
        check_lifetime("window", self.window)?;
        check_lifetime("token_lifetime", self.token_lifetime)?;
        check_lifetime("max_stream_pause", self.max_stream_pause)?;
        let has_room = self.bounds().max_buffered >= self.max_request_body;
        check("max_buffered_bodies", has_room, "must be at least `max_request_body`")?;

        let by_content = self.identity == Identity::Content;
        let problem = "cannot be ignored with `Identity::Content`";
        check("payload", !(by_content && self.ignores_payload()), problem)?;
        let problem = "sends reads as POSTs, which `Identity::Content` would replay";
        check("protocol", !by_content || self.http.protocol == Protocol::Http, problem)?;
        if let Some(setting) = self.setup.recovery_setting() {
            check(setting, !by_content, "needs a key or a token")?;
        }
        if self.on_store_error == OnStoreError::Bypass {
            let Setup { is_transactional, is_resumable, .. } = self.setup;
            check("on_store_error", !is_transactional, "cannot bypass a transactional store")?;
            check("resumable", !is_resumable, "does not combine with `OnStoreError::Bypass`")?;
        }
        Ok(())
    }

    /// The record of a submit with this key or, under [`Identity::Token`], this token. A query after
    /// the path is ignored.
    pub(super) fn record_id(
        &self,
        user: &User<'_>,
        method: &Method,
        path: &str,
        key: &[u8],
    ) -> RecordId {
        let (namespace, path) = (&self.setup.namespace, path.split('?').next().unwrap_or(path));
        match self.identity {
            Identity::Token => user.record_id(namespace, Kind::Token, &[key]),
            _ => user.record_id(
                namespace,
                Kind::Key,
                &[method.as_str().as_bytes(), path.as_bytes(), key],
            ),
        }
    }

    /// The id under which a record is stored, where `id` is a hash of its payload.
    pub(super) fn content_id(&self, id: RecordId) -> RecordId {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.setup.keyring {
            return keyring.hide(id);
        }
        id
    }

    pub(super) fn ignores_payload(&self) -> bool {
        matches!(self.payload, Payload::Ignore)
    }

    pub(super) fn replays(&self) -> bool {
        self.on_duplicate == OnDuplicate::Replay
    }

    pub(super) fn keep(&self) -> Keep {
        let cookies = if self.replay_set_cookie { Cookies::Stored } else { Cookies::Dropped };
        Keep { max_body: self.replays().then_some(self.setup.max_answer), cookies }
    }

    pub(super) fn bounds(&self) -> Bounds<'_> {
        let default = self.max_request_body.saturating_mul(16).max(DEFAULT_BUDGET);
        Bounds {
            max_length: self.max_request_body,
            max_time: self.setup.limits.max_run,
            max_stream_pause: self.max_stream_pause,
            budget: &self.budget,
            max_buffered: self.max_buffered_bodies.unwrap_or(default),
        }
    }

    /// The engine for requests with no key. A browser shows whatever its last request gets, so
    /// their duplicates wait.
    pub(super) fn keyless_engine(&self, kind: Kind) -> Arc<Engine> {
        let retention = if kind == Kind::Content { self.window } else { self.setup.retention };
        let wait = if self.replays() { DEFAULT_WAIT } else { Duration::ZERO };
        Engine::new(Arc::clone(&self.setup.shared), self.setup.terms(kind, retention, wait))
    }
}
