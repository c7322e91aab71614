//! The ways to connect a Redis store.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::endpoint::Endpoint;
use super::failure::refused;
use super::node::{Node, Settings};
use super::route::Route;
use super::server::{Abilities, Role};
use super::{RedisStore, RedisStoreBuilder};
use crate::store::StoreError;

/// The time allowed for connecting, on top of a few round trips.
const STARTUP: Duration = Duration::from_secs(10);

impl RedisStoreBuilder {
    /// Connects to one server. [`RedisStore::connect`] describes the URL.
    ///
    /// # Errors
    ///
    /// If a setting or the URL is not valid, or the server cannot be reached, turns down the
    /// login, is not a primary, or lacks a command that the store needs.
    pub async fn connect(self, url: impl AsRef<str>) -> Result<RedisStore, StoreError> {
        self.connect_lazy(url)?.connected().await
    }

    /// As [`connect`](Self::connect), but returns at once. See [`RedisStore::connect_lazy`].
    ///
    /// # Errors
    ///
    /// If a setting or the URL is not valid.
    pub fn connect_lazy(self, url: impl AsRef<str>) -> Result<RedisStore, StoreError> {
        let (endpoint, settings) = (self.data_endpoint(url.as_ref())?, self.settings()?);
        Ok(start(settings, move || {
            let node = Arc::new(Node::open(endpoint.clone(), Role::Primary, settings));
            async move { node.check().await.map(|abilities| (Route::Single(node), abilities)) }
        }))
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
        self.connect_sentinel_lazy(sentinels, primary)?.connected().await
    }

    /// As [`connect_sentinel`](Self::connect_sentinel), but returns at once. The store refuses
    /// calls until the primary has been found, and has passed the same checks.
    ///
    /// Needs the feature `redis-sentinel`.
    ///
    /// # Errors
    ///
    /// If a setting or a URL is not valid.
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
        let (login, settings) =
            (login.with_credentials(self.credentials.clone())?, self.settings()?);
        let group = Arc::new(super::sentinel::Group::new(sentinels, name, login, settings)?);
        Ok(start(settings, move || {
            let connecting = Arc::clone(&group).connect();
            async { connecting.await.map(|(group, abilities)| (Route::Sentinel(group), abilities)) }
        }))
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
    /// If a setting or a URL is not valid, no seed names a primary for every slot, none of those
    /// can be reached, or one turns down the login or a command. The slots of a primary that is
    /// down are refused until it is back or replaced.
    #[cfg(feature = "redis-cluster")]
    pub async fn connect_cluster(
        self,
        seeds: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, StoreError> {
        self.connect_cluster_lazy(seeds)?.connected().await
    }

    /// As [`connect_cluster`](Self::connect_cluster), but returns at once. The store refuses calls
    /// until the cluster has been found, and has passed the same checks.
    ///
    /// Needs the feature `redis-cluster`.
    ///
    /// # Errors
    ///
    /// If a setting or a URL is not valid.
    #[cfg(feature = "redis-cluster")]
    pub fn connect_cluster_lazy(
        self,
        seeds: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisStore, StoreError> {
        use super::cluster::{Cluster, common_login};

        let seeds = seeds.into_iter().map(|url| self.data_endpoint(url.as_ref()));
        let seeds = seeds.collect::<Result<Vec<_>, _>>()?;
        let (login, settings) = (common_login(&seeds)?, self.settings()?);
        Ok(start(settings, move || {
            let connecting = Cluster::connect(seeds.clone(), login.clone(), settings);
            async { connecting.await.map(|(nodes, abilities)| (Route::Cluster(nodes), abilities)) }
        }))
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
        endpoint.with_credentials(self.credentials.clone())
    }
}

/// A store that runs `connect` on each runtime, until it succeeds.
fn start<F>(settings: Settings, connect: impl Fn() -> F + Send + Sync + 'static) -> RedisStore
where
    F: Future<Output = Result<(Route, Abilities), StoreError>> + Send + 'static,
{
    RedisStore::open(settings.acks.replicas > 0, move || {
        let attempt = timeout(STARTUP + settings.response_timeout * 4, connect());
        async {
            attempt.await.unwrap_or_else(|_| Err(refused("connecting to Redis took too long")))
        }
    })
}
