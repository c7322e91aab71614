//! The settings of a Redis store.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::credentials::{RedisCredentials, Source};
use super::failure::refused;
use super::node::Settings;
use super::replication::Acks;
use crate::BoxError;
use crate::store::StoreError;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);

/// Settings for a [`RedisStore`](super::RedisStore), from its [`builder`](super::RedisStore::builder).
///
/// Needs the feature `redis`.
#[derive(Clone)]
#[must_use]
pub struct RedisStoreBuilder {
    settings: Settings,
    pub(super) credentials: Option<Arc<Source>>,
    #[cfg(feature = "redis-tls")]
    pub(super) tls: super::tls::Tls,
}

impl Default for RedisStoreBuilder {
    fn default() -> Self {
        let acks = Acks { replicas: 0, timeout: Duration::from_millis(400) };
        Self {
            settings: Settings { response_timeout: Duration::from_secs(1), acks },
            credentials: None,
            #[cfg(feature = "redis-tls")]
            tls: super::tls::Tls::default(),
        }
    }
}

impl RedisStoreBuilder {
    /// Lets a claim count only once this many replicas have it, so that a failover to one of them
    /// cannot lose it. Short of that, the request is refused and its key stays usable.
    /// A lease's renewals count in the same way.
    ///
    /// The default is 0, which does not wait.
    pub fn replica_acks(mut self, replicas: u16) -> Self {
        self.settings.acks.replicas = replicas;
        self
    }

    /// How long a claim waits for [`replica_acks`](Self::replica_acks). The default is 400 ms.
    ///
    /// Keep it below half the layer's `store_timeout`: a claim can queue behind one such wait.
    pub fn replica_timeout(mut self, timeout: Duration) -> Self {
        self.settings.acks.timeout = timeout;
        self
    }

    /// How long a server may leave a ping unanswered before its connection is replaced, which
    /// fails the calls in flight. The default is 1 s; raise it with the layer's `store_timeout`.
    pub fn response_timeout(mut self, timeout: Duration) -> Self {
        self.settings.response_timeout = timeout;
        self
    }

    /// Logs in with what `function` gives, so that a password or token can change with no restart.
    ///
    /// It is called for new connections, and again after each
    /// [`refresh_after`](RedisCredentials::refresh_after), when open connections log in with the
    /// new answer. If it fails or takes over 10 s, its last answer is used. It serves the servers
    /// that hold records, whose URLs then have no password. Sentinels keep the logins in their URLs.
    ///
    /// ```no_run
    /// # async fn connect() -> Result<(), tower_once::store::StoreError> {
    /// use tower_once::store::{RedisCredentials, RedisStore};
    ///
    /// let builder = RedisStore::builder().credentials(|| async {
    ///     let token = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///     Ok(RedisCredentials::new("once", token.trim()))
    /// });
    /// let store = builder.connect("redis://127.0.0.1").await?;
    /// # Ok(()) }
    /// ```
    pub fn credentials<F>(mut self, function: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<RedisCredentials, BoxError>> + Send + 'static,
    {
        self.credentials = Some(Arc::new(Source::new(function)));
        self
    }

    /// Trusts only these certificate authorities, in PEM form, instead of the system's.
    ///
    /// Needs the feature `redis-tls`.
    #[cfg(feature = "redis-tls")]
    pub fn tls_ca(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.tls.ca = Some(pem.into());
        self
    }

    /// Presents this certificate chain and private key, in PEM form, to the servers.
    ///
    /// Needs the feature `redis-tls`.
    #[cfg(feature = "redis-tls")]
    pub fn tls_identity(mut self, chain: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        self.tls.identity = Some((chain.into(), key.into()));
        self
    }

    pub(super) fn settings(&self) -> Result<Settings, StoreError> {
        let Settings { response_timeout, acks } = self.settings;
        for (name, value) in
            [("response_timeout", response_timeout), ("replica_timeout", acks.timeout)]
        {
            if value.is_zero() || value > LONGEST_TIMEOUT {
                return Err(refused(format!("{name} must be above zero, and at most an hour")));
            }
        }
        Ok(self.settings)
    }
}

impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStoreBuilder")
            .field("response_timeout", &self.settings.response_timeout)
            .field("replica_acks", &self.settings.acks.replicas)
            .field("replica_timeout", &self.settings.acks.timeout)
            .finish_non_exhaustive()
    }
}
