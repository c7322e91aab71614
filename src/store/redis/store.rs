//! The public store, its settings, and the ways to connect it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
#[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
use futures_util::TryFutureExt;
use tokio::time::timeout;

use super::credentials::{CredentialSource, RedisCredentials};
use super::endpoint::Endpoint;
use super::failure::refused;
use super::handshake::ServerRole;
use super::large::LargeSizes;
use super::node::Node;
use super::operations::Operations;
use super::own::{OwnConnection, RedisConnection};
use super::route::Route;
use super::runtimes::PerRuntime;
use super::settings::RedisSettings;
use super::watch::KnownServers;
use crate::store::{Entry, Losses, Page, Scan, Store, StoreError, StoreFuture, Write, Written};
use crate::{BoxError, RecordId};

const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
/// The time allowed for connecting, on top of a few round trips.
const STARTUP: Duration = Duration::from_secs(10);

/// Keeps records in Redis 5.0 or later, or in Valkey. Clones share their connections.
///
/// Needs the feature `redis`.
///
/// A record is one string under the key `once:` and its id in hexadecimal. The store reconnects by
/// itself, and refuses calls at once while it has no connection. It works on any number of Tokio
/// runtimes, and opens connections for each runtime that uses it.
///
/// If Redis loses records in a restart, a failover or a flush, each instance of your service writes
/// its newest records back. See [`journal_bytes`](RedisStoreBuilder::journal_bytes). A server that
/// can evict records is refused.
///
/// ```no_run
/// # async fn connect() -> Result<(), tower_once::store::StoreError> {
/// use tower_once::store::RedisStore;
///
/// let store = RedisStore::connect("redis://127.0.0.1").await?;
/// let durable = RedisStore::builder().replica_acks(1).connect("redis://127.0.0.1").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    runtimes: Arc<PerRuntime<Operations>>,
    losses: Option<Arc<Losses>>,
}

impl RedisStore {
    /// Connects to one server, with the default settings.
    ///
    /// The URL is `redis://[user:password@]host[:port][/database]`, the same with `rediss://` for
    /// TLS (feature `redis-tls`), or `unix:///path[?db=0&user=name&pass=password]`.
    ///
    /// # Errors
    ///
    /// Fails if the URL is not valid. It also fails if the server cannot be reached, rejects the
    /// login, is not a primary, lacks a command that the store needs, or can evict records.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::builder().connect(url).await
    }

    /// Like [`connect`](Self::connect), but returns at once, so that a service can start while Redis
    /// is down. The store refuses calls until the server is up and has passed the same checks.
    ///
    /// It needs no runtime, so it can fill a `static`.
    ///
    /// # Errors
    ///
    /// Fails if the URL is not valid.
    pub fn connect_lazy(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::builder().connect_lazy(url)
    }

    /// Starts a builder, for other settings and for Sentinel, Cluster or a quorum.
    pub fn builder() -> RedisStoreBuilder {
        RedisStoreBuilder::default()
    }

    /// Uses a connection that your application has opened, with the default settings.
    ///
    /// That connection decides on timeouts and on reconnecting. A plain `MultiplexedConnection`
    /// never reconnects. The runtime on which the connection was opened must keep running.
    ///
    /// # Errors
    ///
    /// Fails if the server cannot be reached, is not a primary, lacks a command that the store
    /// needs, or can evict records.
    pub async fn from_connection(connection: impl RedisConnection) -> Result<Self, StoreError> {
        Self::builder().from_connection(connection).await
    }

    /// Waits for the first attempt to connect.
    async fn connected(self) -> Result<Self, StoreError> {
        self.runtimes.get().await?;
        Ok(self)
    }
}

impl Store for RedisStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.runtimes.get().await?.insert(&write).await })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move { self.runtimes.get().await?.read(id).await })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.runtimes.get().await?.swap(&expected, &write).await })
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(async move {
            let operations = self.runtimes.get().await?;
            super::scan::page(&operations, &scan).await
        })
    }

    fn losses(&self) -> Option<Arc<Losses>> {
        self.losses.clone()
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.runtimes.any() {
            Some(operations) => f.debug_tuple("RedisStore").field(&operations.route).finish(),
            None => f.write_str("RedisStore(not connected yet)"),
        }
    }
}

/// Settings for a [`RedisStore`](super::RedisStore), from its [`builder`](super::RedisStore::builder).
///
/// Needs the feature `redis`.
#[derive(Clone)]
#[must_use]
pub struct RedisStoreBuilder {
    response_timeout: Duration,
    replica_acks: u16,
    replica_timeout: Duration,
    checks_eviction: bool,
    journal_bytes: usize,
    credentials: Option<Arc<CredentialSource>>,
    #[cfg(feature = "redis-tls")]
    tls: super::tls::Tls,
}

impl Default for RedisStoreBuilder {
    fn default() -> Self {
        Self {
            response_timeout: Duration::from_secs(1),
            replica_acks: 0,
            replica_timeout: Duration::from_millis(400),
            checks_eviction: true,
            journal_bytes: 16 << 20,
            credentials: None,
            #[cfg(feature = "redis-tls")]
            tls: super::tls::Tls::default(),
        }
    }
}

impl RedisStoreBuilder {
    /// Runs a handler only after this many replicas have its claim, so that a failover to one of
    /// them cannot lose the claim. If too few confirm it, the request is refused and can be retried.
    /// The renewals of a lease wait in the same way.
    ///
    /// The default is 0, which does not wait.
    pub fn replica_acks(mut self, replicas: u16) -> Self {
        self.replica_acks = replicas;
        self
    }

    /// Sets how long a claim waits for [`replica_acks`](Self::replica_acks). The default is 400 ms.
    ///
    /// Keep it below half the layer's `store_timeout`, because a claim can queue behind the wait
    /// of another claim.
    pub fn replica_timeout(mut self, timeout: Duration) -> Self {
        self.replica_timeout = timeout;
        self
    }

    /// Sets how long a server may stay silent before its connection is replaced, which fails the
    /// calls in flight. The default is 1 s. Raise it when you raise the layer's `store_timeout`.
    pub fn response_timeout(mut self, timeout: Duration) -> Self {
        self.response_timeout = timeout;
        self
    }

    /// Sets how much memory the journal of each layer may use. The default is 16 MiB.
    ///
    /// The journal holds the newest records that a layer has written, without their responses.
    /// When Redis may have lost data, every instance writes its journal back, and refuses new
    /// submits for about three seconds so that the other instances can do the same.
    ///
    /// With 0 there is no journal and no pause, and **a submit that Redis loses can run twice**.
    pub fn journal_bytes(mut self, bytes: usize) -> Self {
        self.journal_bytes = bytes;
        self
    }

    /// Accepts a server that can evict records, or that does not say whether it can.
    ///
    /// **A submit whose record is evicted can run twice.** Use this only for a host that hides its
    /// `maxmemory-policy` after you have set that to `noeviction`, or for a tool that runs no
    /// submits.
    pub fn skip_eviction_check(mut self) -> Self {
        self.checks_eviction = false;
        self
    }

    /// Logs in with what `function` gives, so that a password or token can change with no restart.
    ///
    /// The function is called for new connections, and again after each
    /// [`refresh_after`](RedisCredentials::refresh_after). Open connections then log in with the
    /// new credentials. If the function fails or takes over 10 s, the previous credentials are used.
    ///
    /// The credentials are for the servers that hold records, so leave the password out of their
    /// URLs. Sentinels use the logins in their own URLs.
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
        self.credentials = Some(Arc::new(CredentialSource::new(function)));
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

    /// Connects to one server. [`RedisStore::connect`] describes the URL.
    ///
    /// # Errors
    ///
    /// Fails if a setting is not valid, and in the same cases as [`RedisStore::connect`].
    pub async fn connect(self, url: impl AsRef<str>) -> Result<RedisStore, StoreError> {
        self.connect_lazy(url)?.connected().await
    }

    /// Like [`connect`](Self::connect), but returns at once. See [`RedisStore::connect_lazy`].
    ///
    /// # Errors
    ///
    /// Fails if a setting or the URL is not valid.
    pub fn connect_lazy(self, url: impl AsRef<str>) -> Result<RedisStore, StoreError> {
        let endpoint = self.data_endpoint(url.as_ref())?;
        Ok(start(self.servers()?, move |servers| {
            let node = Node::open(&endpoint, ServerRole::Primary, &servers);
            async move { node.check().await.map(|()| Route::Single(node)) }
        }))
    }

    /// Uses a connection that your application has opened. See [`RedisStore::from_connection`].
    ///
    /// Only [`journal_bytes`](Self::journal_bytes) and
    /// [`skip_eviction_check`](Self::skip_eviction_check) apply to such a connection.
    ///
    /// # Errors
    ///
    /// Fails if [`replica_acks`](Self::replica_acks) is set, and in the same cases as
    /// [`RedisStore::from_connection`].
    pub async fn from_connection(
        self,
        connection: impl RedisConnection,
    ) -> Result<RedisStore, StoreError> {
        if self.replica_acks > 0 {
            return Err(refused("replica_acks does not work with from_connection; use connect"));
        }
        let servers = self.servers()?;
        let own = OwnConnection::check(connection, Arc::clone(&servers)).await?;
        let connect = move |_| std::future::ready(Ok(Route::OwnConnection(Arc::clone(&own))));
        start(servers, connect).connected().await
    }

    /// Connects to the primary that these Sentinels name, and follows it through failovers.
    ///
    /// Needs the feature `redis-sentinel`.
    ///
    /// Each Sentinel's URL holds the credentials for that Sentinel. `primary` is the name under
    /// which the Sentinels know the primary. If the data servers need credentials, a database or
    /// TLS, pass a URL with that name as its host: `rediss://user:password@name/2`.
    ///
    /// ```no_run
    /// # async fn connect() -> Result<(), tower_once::store::StoreError> {
    /// let sentinels = ["redis://a:26379", "redis://b:26379", "redis://c:26379"];
    /// let builder = tower_once::store::RedisStore::builder().replica_acks(1);
    /// let store = builder.connect_sentinel(sentinels, "mymaster").await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if a setting or a URL is not valid, if no Sentinel names the primary, or if the
    /// primary fails the checks of [`RedisStore::connect`].
    #[cfg(feature = "redis-sentinel")]
    pub async fn connect_sentinel(
        self,
        sentinels: impl IntoIterator<Item = impl AsRef<str>>,
        primary: impl AsRef<str>,
    ) -> Result<RedisStore, StoreError> {
        self.connect_sentinel_lazy(sentinels, primary)?.connected().await
    }

    /// Like [`connect_sentinel`](Self::connect_sentinel), but returns at once. The store refuses
    /// calls until the primary has been found, and has passed the same checks.
    ///
    /// Needs the feature `redis-sentinel`.
    ///
    /// # Errors
    ///
    /// Fails if a setting or a URL is not valid.
    #[cfg(feature = "redis-sentinel")]
    pub fn connect_sentinel_lazy(
        self,
        sentinels: impl IntoIterator<Item = impl AsRef<str>>,
        primary: impl AsRef<str>,
    ) -> Result<RedisStore, StoreError> {
        let sentinels = sentinels.into_iter().map(|url| self.endpoint(url.as_ref()));
        let sentinels = sentinels.collect::<Result<Vec<_>, _>>()?;
        let (name, login) = self.named_primary(primary.as_ref().trim())?;
        #[cfg(feature = "redis-tls")]
        if self.tls.is_set() && !sentinels.iter().chain([&login]).any(Endpoint::is_secure) {
            return Err(refused("tls_ca and tls_identity need a rediss:// URL"));
        }
        let (login, servers) = (login.with_credentials(self.credentials.clone())?, self.servers()?);
        let group = super::sentinel::Group::new(sentinels, name, login, Arc::clone(&servers))?;
        let group = Arc::new(group);
        Ok(start(servers, move |_| Arc::clone(&group).connect().map_ok(Route::Sentinel)))
    }

    /// Connects to the Redis Cluster that these nodes belong to, and follows its slots through
    /// migrations and failovers.
    ///
    /// Needs the feature `redis-cluster`.
    ///
    /// One seed that answers is enough. The URLs differ only in their host and port, since every
    /// node gets the same credentials and TLS.
    ///
    /// ```no_run
    /// # async fn connect() -> Result<(), tower_once::store::StoreError> {
    /// let seeds = ["redis://10.0.0.1:6379", "redis://10.0.0.2:6379"];
    /// let store = tower_once::store::RedisStore::builder().connect_cluster(seeds).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if a setting or a URL is not valid, if no seed names a primary for every slot, or if
    /// no primary can be reached. It also fails if any primary rejects the login, lacks a command
    /// or can evict records. While a primary is down, submits for its slots are refused.
    #[cfg(feature = "redis-cluster")]
    pub async fn connect_cluster(
        self,
        seeds: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, StoreError> {
        self.connect_cluster_lazy(seeds)?.connected().await
    }

    /// Like [`connect_cluster`](Self::connect_cluster), but returns at once. The store refuses calls
    /// until the cluster has been found, and has passed the same checks.
    ///
    /// Needs the feature `redis-cluster`.
    ///
    /// # Errors
    ///
    /// Fails if a setting or a URL is not valid.
    #[cfg(feature = "redis-cluster")]
    pub fn connect_cluster_lazy(
        self,
        seeds: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, StoreError> {
        use super::cluster::{Cluster, common_login};

        let seeds = seeds.into_iter().map(|url| self.data_endpoint(url.as_ref()));
        let seeds = seeds.collect::<Result<Vec<_>, _>>()?;
        let login = common_login(&seeds)?;
        Ok(start(self.servers()?, move |servers| {
            Cluster::connect(seeds.clone(), login.clone(), servers).map_ok(Route::Cluster)
        }))
    }

    fn servers(&self) -> Result<Arc<KnownServers>, StoreError> {
        Ok(Arc::new(KnownServers::new(self.settings()?)))
    }

    pub(super) fn settings(&self) -> Result<RedisSettings, StoreError> {
        let Self { response_timeout, replica_timeout, journal_bytes, .. } = *self;
        for (name, value) in
            [("response_timeout", response_timeout), ("replica_timeout", replica_timeout)]
        {
            if value.is_zero() || value > LONGEST_TIMEOUT {
                return Err(refused(format!("{name} must be above zero, and at most an hour")));
            }
        }
        Ok(RedisSettings {
            response_timeout,
            replica_acks: self.replica_acks,
            replica_timeout,
            checks_eviction: self.checks_eviction,
            losses: (journal_bytes > 0).then(|| Losses::new(journal_bytes)),
            has_canary: journal_bytes > 0,
            has_set_if_equal: false.into(),
        })
    }

    fn endpoint(&self, url: &str) -> Result<Endpoint, StoreError> {
        Endpoint::parse(
            url,
            #[cfg(feature = "redis-tls")]
            &self.tls,
        )
    }

    /// The primary's name, and an endpoint with the login for whichever server bears it.
    #[cfg(feature = "redis-sentinel")]
    fn named_primary(&self, primary: &str) -> Result<(String, Endpoint), StoreError> {
        if !primary.contains("://") {
            return Ok((primary.to_owned(), self.endpoint("redis://primary")?));
        }
        let login = self.endpoint(primary)?;
        match login.address() {
            super::endpoint::Address::Tcp(name, 6379) => Ok((name.clone(), login)),
            _ => Err(refused("the primary's URL must have its name as the host, and no port")),
        }
    }

    /// The endpoint of a server that will hold records.
    pub(super) fn data_endpoint(&self, url: &str) -> Result<Endpoint, StoreError> {
        let endpoint = self.endpoint(url)?;
        #[cfg(feature = "redis-tls")]
        if self.tls.is_set() && !endpoint.is_secure() {
            return Err(refused("tls_ca and tls_identity need a rediss:// URL"));
        }
        endpoint.with_credentials(self.credentials.clone())
    }
}

impl fmt::Debug for RedisStoreBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStoreBuilder")
            .field("response_timeout", &self.response_timeout)
            .field("replica_acks", &self.replica_acks)
            .field("replica_timeout", &self.replica_timeout)
            .field("checks_eviction", &self.checks_eviction)
            .field("journal_bytes", &self.journal_bytes)
            .finish_non_exhaustive()
    }
}

/// A store that runs `connect` on each runtime until it succeeds. It starts if a runtime is there.
fn start<F>(
    servers: Arc<KnownServers>,
    connect: impl Fn(Arc<KnownServers>) -> F + Send + Sync + 'static,
) -> RedisStore
where
    F: Future<Output = Result<Route, StoreError>> + Send + 'static,
{
    let (losses, sizes) = (servers.settings.losses.clone(), Arc::new(LargeSizes::default()));
    let runtimes = PerRuntime::new(move || {
        let (servers, sizes) = (Arc::clone(&servers), Arc::clone(&sizes));
        let connecting = connect(Arc::clone(&servers));
        async move {
            let route = timeout(STARTUP + servers.settings.response_timeout * 4, connecting).await;
            let route = route.map_err(|_| refused("connecting to Redis took too long"))??;
            servers.note_connected();
            Ok(Operations::new(route, Arc::clone(&servers.settings), sizes))
        }
    });
    runtimes.start();
    RedisStore { runtimes: Arc::new(runtimes), losses }
}
