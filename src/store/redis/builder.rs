//! The settings of a Redis store, and the ways to connect it.

use std::fmt;
use std::time::Duration;

use tokio::time::timeout;

use super::RedisStore;
use super::endpoint::Endpoint;
use super::failure::refused;
use super::node::{Node, Settings};
use super::replication::Acks;
use super::route::Route;
use super::server::Role;
use crate::store::StoreError;

const LONGEST_TIMEOUT: Duration = Duration::from_secs(3600);
/// The time allowed for connecting, on top of a few round trips.
const STARTUP: Duration = Duration::from_secs(10);

/// Settings for a [`RedisStore`], from [`RedisStore::builder`].
///
/// Needs the feature `redis`.
#[derive(Clone)]
#[must_use]
pub struct RedisStoreBuilder {
    settings: Settings,
    #[cfg(feature = "redis-tls")]
    tls: super::tls::Tls,
}

impl Default for RedisStoreBuilder {
    fn default() -> Self {
        let acks = Acks { replicas: 0, timeout: Duration::from_millis(400) };
        Self {
            settings: Settings { response_timeout: Duration::from_secs(1), acks },
            #[cfg(feature = "redis-tls")]
            tls: super::tls::Tls::default(),
        }
    }
}

impl RedisStoreBuilder {
    /// Lets a claim count only once this many replicas have it, so that a failover to one of them
    /// cannot lose it. Short of that, the request is refused and its key stays usable.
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
    /// If a setting or the URL is not valid, or the server cannot be reached, turns down the
    /// login, or is not a primary.
    pub async fn connect(self, url: impl AsRef<str>) -> Result<RedisStore, StoreError> {
        let node = Node::open(self.data_endpoint(url.as_ref())?, Role::Primary, self.settings()?);
        self.start(async { node.check().await.map(|()| Route::Single(node)) }).await
    }

    /// Connects to the primary that these Sentinels name, and follows it through failovers.
    ///
    /// Needs the feature `redis-sentinel`.
    ///
    /// Each Sentinel's URL holds its own credentials. `primary` is the name under which they know
    /// the primary or, if the data servers need credentials, a database or TLS, a URL with that name
    /// as its host: `rediss://user:password@name/2`.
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
    /// If a setting or a URL is not valid, no Sentinel names the primary, or the primary cannot be
    /// reached or turns down the login.
    #[cfg(feature = "redis-sentinel")]
    pub async fn connect_sentinel(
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
        let group = super::sentinel::Sentinel::connect(sentinels, &name, login, self.settings()?);
        self.start(async { group.await.map(Route::Sentinel) }).await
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
    /// If a setting or a URL is not valid, no seed names a primary for every slot, or one of those
    /// cannot be reached or turns down the login.
    #[cfg(feature = "redis-cluster")]
    pub async fn connect_cluster(
        self,
        seeds: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, StoreError> {
        let seeds = seeds.into_iter().map(|url| self.data_endpoint(url.as_ref()));
        let seeds = seeds.collect::<Result<_, _>>()?;
        let cluster = super::cluster::Cluster::connect(seeds, self.settings()?);
        self.start(async { cluster.await.map(Route::Cluster) }).await
    }

    /// Connects to the three or five independent servers of a [`RedisQuorum`](super::RedisQuorum).
    ///
    /// # Errors
    ///
    /// As [`RedisQuorum::connect`](super::RedisQuorum::connect), or if a setting is not valid.
    /// [`replica_acks`](Self::replica_acks) does not apply.
    pub async fn connect_quorum(
        self,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<super::RedisQuorum, StoreError> {
        let endpoints = urls.into_iter().map(|url| self.data_endpoint(url.as_ref()));
        let endpoints = endpoints.collect::<Result<_, _>>()?;
        super::RedisQuorum::open(endpoints, self.settings()?).await
    }

    async fn start(
        &self,
        route: impl Future<Output = Result<Route, StoreError>>,
    ) -> Result<RedisStore, StoreError> {
        let started = timeout(STARTUP + self.settings.response_timeout * 4, async {
            let store = RedisStore::new(route.await?, self.settings.acks.replicas > 0);
            store.prepare().await.map(|()| store)
        });
        started.await.unwrap_or_else(|_| Err(refused("connecting to Redis took too long")))
    }

    fn settings(&self) -> Result<Settings, StoreError> {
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
            _ => Err(refused("the primary's URL has its name as the host, and no port")),
        }
    }

    /// The endpoint of a server that will hold records.
    fn data_endpoint(&self, url: &str) -> Result<Endpoint, StoreError> {
        let endpoint = self.endpoint(url)?;
        #[cfg(feature = "redis-tls")]
        if self.tls.is_set() && !endpoint.is_secure() {
            return Err(refused("tls_ca and tls_identity need a rediss:// URL"));
        }
        Ok(endpoint)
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
