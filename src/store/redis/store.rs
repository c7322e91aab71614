//! The public store.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::large::Sizes;
use super::operations::Operations;
use super::own::Own;
use super::route::Route;
use super::runtimes::PerRuntime;
use super::{RedisConnection, RedisStoreBuilder};
use crate::RecordId;
use crate::store::{Entry, Page, Scan, Store, StoreError, StoreFuture, Write, Written};

/// Records in Redis 5.0 or later, or in Valkey. Clones share their connections.
///
/// Needs the feature `redis`.
///
/// A record is one string under the key `once:` and its id in hexadecimal. The store reconnects by
/// itself, and refuses calls at once while it has no connection. It works on any number of Tokio
/// runtimes, and opens connections for each one that uses it.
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
pub struct RedisStore(Arc<PerRuntime<Operations>>);

impl RedisStore {
    /// Connects to one server, with the default settings.
    ///
    /// The URL is `redis://[user:password@]host[:port][/database]`, the same with `rediss://` for
    /// TLS (feature `redis-tls`), or `unix:///path[?db=0&user=name&pass=password]`.
    ///
    /// # Errors
    ///
    /// If the URL is not valid, or the server cannot be reached, turns down the login, is not a
    /// primary, or lacks a command that the store needs.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::builder().connect(url).await
    }

    /// As [`connect`](Self::connect), but returns at once, so that a service can start while Redis
    /// is down. The store refuses calls until the server is up and has passed the same checks.
    ///
    /// It needs no runtime, so it can fill a `static`.
    ///
    /// # Errors
    ///
    /// If the URL is not valid.
    pub fn connect_lazy(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::builder().connect_lazy(url)
    }

    /// Other settings and topologies.
    pub fn builder() -> RedisStoreBuilder {
        RedisStoreBuilder::default()
    }

    /// Uses a connection of the application's own, which then decides on timeouts and on
    /// reconnecting. A plain `MultiplexedConnection` never reconnects, and any connection needs the
    /// runtime on which it was opened to keep running.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached, is not a primary, or does not take the store's commands.
    pub async fn from_connection(connection: impl RedisConnection) -> Result<Self, StoreError> {
        let (own, abilities) = Own::check(connection).await?;
        let own = Arc::new(own);
        Self::open(false, move || std::future::ready(Ok((Route::Own(Arc::clone(&own)), abilities))))
            .connected()
            .await
    }

    /// Starts to connect, if a runtime is there. `connect` is called for each runtime.
    pub(super) fn open<F>(
        waits_for_replicas: bool,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(Route, super::server::Abilities), StoreError>> + Send + 'static,
    {
        let sizes = Arc::new(Sizes::default());
        let runtimes = PerRuntime::new(move || {
            let (connecting, sizes) = (connect(), Arc::clone(&sizes));
            async move {
                let (route, abilities) = connecting.await?;
                Ok(Operations::new(route, abilities, waits_for_replicas, sizes))
            }
        });
        runtimes.start();
        Self(Arc::new(runtimes))
    }

    /// Waits for the first attempt to connect.
    pub(super) async fn connected(self) -> Result<Self, StoreError> {
        self.0.get().await?;
        Ok(self)
    }
}

impl Store for RedisStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.0.get().await?.insert(&write).await })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move { self.0.get().await?.read(id).await })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.0.get().await?.swap(&expected, &write).await })
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(async move {
            let operations = self.0.get().await?;
            super::scan::page(&operations, &scan).await
        })
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.any() {
            Some(operations) => f.debug_tuple("RedisStore").field(&operations.route).finish(),
            None => f.write_str("RedisStore(not connected yet)"),
        }
    }
}
