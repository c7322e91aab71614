//! The choices that a [`OnceLayer`](super::OnceLayer) offers.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use http::request::Parts;

use super::buffering::Buffering;
use super::matching::Matching;
use super::recovery::Recovery;
use crate::engine::{ConfigError, Kind, Terms, check_lifetime, check_wait};
use crate::guard::Settings;
use crate::request::key;
use crate::response::stored::Keep;
use crate::store::Store;
use crate::{OnDoubt, Payload, RecordId, Scope};

const DEFAULT_WAIT: Duration = Duration::from_secs(10);

/// How a submit is recognised when it comes again. Safe methods, such as GET, always pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Identity {
    /// By its key. A POST with no key is known by its content, unless it is a gRPC call or the
    /// payload is [ignored](Payload::Ignore).
    #[default]
    KeyOrContent,
    /// By its key, and a request with none is refused.
    Key,
    /// By its key, and a request with none passes untouched.
    KeyIfPresent,
    /// A POST is known by its content, whatever key it has.
    Content,
    /// By a token from [`issue_token`](super::OnceLayer::issue_token), sent in the form field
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
    /// unchecked. A request is still refused if its record was seen before the store failed, or at
    /// `max_detached`.
    Bypass,
}

type FindKey = dyn Fn(&Parts, &[u8]) -> Option<String> + Send + Sync;

#[derive(Clone)]
pub(super) struct Options {
    pub(super) settings: Settings,
    pub(super) identity: Identity,
    pub(super) key_header: HeaderName,
    pub(super) key_from: Option<Arc<FindKey>>,
    pub(super) payload: Payload,
    pub(super) matching: Matching,
    pub(super) buffering: Buffering,
    pub(super) recovery: Recovery,
    pub(super) retention: Duration,
    pub(super) window: Duration,
    pub(super) token_lifetime: Duration,
    pub(super) wait: Option<Duration>,
    pub(super) on_duplicate: OnDuplicate,
    pub(super) on_doubt: OnDoubt,
    pub(super) on_store_error: OnStoreError,
    pub(super) max_request_body: usize,
    pub(super) max_response_body: usize,
    pub(super) replay_set_cookie: bool,
    pub(super) transactional: bool,
    /// As the user gave it, so that a second keyring replaces the first and does not wrap it.
    #[cfg_attr(not(feature = "encryption"), expect(dead_code))]
    pub(super) store: Arc<dyn Store>,
    #[cfg(feature = "encryption")]
    pub(super) keyring: Option<super::Keyring>,
}

impl Options {
    pub(super) fn new(store: Arc<dyn Store>, scope: Scope) -> Self {
        Self {
            settings: Settings::new(scope),
            identity: Identity::default(),
            key_header: key::DEFAULT_HEADER,
            key_from: None,
            payload: Payload::default(),
            matching: Matching::default(),
            buffering: Buffering::default(),
            recovery: Recovery::default(),
            retention: Duration::from_hours(24),
            window: Duration::from_secs(10),
            token_lifetime: Duration::from_mins(30),
            wait: None,
            on_duplicate: OnDuplicate::default(),
            on_doubt: OnDoubt::default(),
            on_store_error: OnStoreError::default(),
            max_request_body: 2 << 20,
            max_response_body: 1 << 20,
            replay_set_cookie: false,
            transactional: false,
            store,
            #[cfg(feature = "encryption")]
            keyring: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.settings.check()?;
        self.matching.check()?;
        self.check_buffering()?;
        check_lifetime("retention", self.retention)?;
        check_lifetime("window", self.window)?;
        check_lifetime("token_lifetime", self.token_lifetime)?;
        check_wait(self.wait.unwrap_or_default())?;
        if self.identity == Identity::Content && self.ignores_payload() {
            return Err(ConfigError::new("payload", "cannot be ignored with `Identity::Content`"));
        }
        if self.transactional && self.on_store_error == OnStoreError::Bypass {
            return Err(ConfigError::new("on_store_error", "cannot bypass a transactional store"));
        }
        self.check_recovery()
    }

    /// The id under which a record is stored, where `id` is a hash of its payload.
    pub(super) fn content_id(&self, id: RecordId) -> RecordId {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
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
        let max_body = self.replays().then_some(self.max_response_body);
        Keep { max_body, set_cookie: self.replay_set_cookie }
    }

    pub(super) fn terms(&self, kind: Kind) -> Terms {
        // A client that sends a key can retry. A browser shows whatever its last request gets.
        let waits = kind != Kind::Key && self.replays();
        let wait = self.wait.unwrap_or(if waits { DEFAULT_WAIT } else { Duration::ZERO });
        let retention = if kind == Kind::Content { self.window } else { self.retention };
        self.recovery.apply(Terms {
            on_doubt: self.on_doubt,
            transactional: self.transactional,
            namespace: self.settings.namespace.clone(),
            ..Terms::new(kind, retention, wait, self.settings.limits)
        })
    }
}
