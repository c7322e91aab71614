//! The store's three operations, as Redis commands.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, Value};

use super::command::{self, Key, Naming, PROBE};
use super::own::Own;
use super::route::Route;
use super::{RedisConnection, RedisStoreBuilder, failure, server};
use crate::RecordId;
use crate::store::{
    Entry, Page, Scan, Store, StoreError, StoreErrorKind, StoreFuture, Write, Written,
};

/// Records in Redis 6.2 or later, or in Valkey. Clones share their connections.
///
/// Needs the feature `redis`.
///
/// A record is one string under the key `once:` and its id in hexadecimal. The store reconnects by
/// itself, and refuses calls at once while it has no connection. It needs the Tokio runtime on
/// which it connected to keep running.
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
pub struct RedisStore(Arc<Inner>);

struct Inner {
    route: Route,
    waits_for_replicas: bool,
    /// Set once a server has shown that it lacks `SET NX GET`.
    inserts_by_script: AtomicBool,
}

impl RedisStore {
    /// Connects to one server, with the default settings.
    ///
    /// The URL is `redis://[user:password@]host[:port][/database]`, the same with `rediss://` for
    /// TLS (feature `redis-tls`), or `unix:///path[?db=0&user=name&pass=password]`.
    ///
    /// # Errors
    ///
    /// If the URL is not valid, or the server cannot be reached, turns down the login, or is not a
    /// primary.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, StoreError> {
        Self::builder().connect(url).await
    }

    /// Other settings and topologies.
    pub fn builder() -> RedisStoreBuilder {
        RedisStoreBuilder::default()
    }

    /// Uses a connection of the application's own, which then decides on timeouts and on
    /// reconnecting. A plain `MultiplexedConnection` never reconnects.
    ///
    /// # Errors
    ///
    /// If the server cannot be reached, or does not take the store's writes.
    pub async fn from_connection(connection: impl RedisConnection) -> Result<Self, StoreError> {
        let connection: Box<dyn Own> = Box::new(connection);
        let settings = connection.send(&server::memory_settings()).await?;
        // A cluster's connection answers for each of its nodes.
        let servers = match settings {
            Value::Map(nodes) => nodes.into_iter().map(|(_, settings)| settings).collect(),
            single => vec![single],
        };
        for settings in servers {
            server::warn_of_eviction("the application's connection", settings);
        }
        let store = Self::new(Route::Own(connection), false);
        store.prepare().await?;
        Ok(store)
    }

    pub(super) fn new(route: Route, waits_for_replicas: bool) -> Self {
        Self(Arc::new(Inner { route, waits_for_replicas, inserts_by_script: false.into() }))
    }

    /// Learns how the server inserts and loads the scripts, without writing anything. A missing
    /// permission shows here, and not at the first request.
    pub(super) async fn prepare(&self) -> Result<(), StoreError> {
        let (inner, key) = (&*self.0, Key::new(PROBE));
        let reply = inner.route.send(&key, &command::probe(), false).await?;
        inner.inserts_by_script.store(failure::is_syntax_error(&reply), Ordering::Relaxed);
        server::accept(reply)?;
        let delete = Write::new(PROBE, Bytes::new(), Duration::ZERO);
        let wait = inner.waits_for_replicas.then(|| redis::cmd("WAIT").arg(0).arg(1).take());
        for probe in command::permission_probes().into_iter().chain(wait) {
            server::accept(inner.route.send(&key, &probe, false).await?)?;
        }
        if inner.inserts_by_script.load(Ordering::Relaxed) {
            let insert = |by| command::insert(by, &key, &delete);
            server::accept(inner.script(&key, false, insert).await?)?;
        }
        server::accept(inner.script(&key, false, |by| command::swap(by, &key, b"", &delete)).await?)
    }
}

impl Inner {
    async fn script(
        &self,
        key: &Key,
        is_claim: bool,
        call: impl Fn(Naming) -> Cmd,
    ) -> Result<Value, StoreError> {
        let reply = self.route.send(key, &call(Naming::Digest), is_claim).await?;
        if failure::has_code(&reply, "NOSCRIPT") {
            return self.route.send(key, &call(Naming::Source), is_claim).await;
        }
        Ok(reply)
    }

    async fn insert(&self, key: &Key, write: &Write) -> Result<Written, StoreError> {
        let by_script = || self.script(key, write.is_claim, |by| command::insert(by, key, write));
        let mut reply = if self.inserts_by_script.load(Ordering::Relaxed) {
            by_script().await?
        } else {
            self.route
                .send(key, &command::set(key, &write.value, write.ttl), write.is_claim)
                .await?
        };
        if failure::is_syntax_error(&reply) {
            self.inserts_by_script.store(true, Ordering::Relaxed);
            reply = by_script().await?;
        }
        if failure::has_code(&reply, "OOM") {
            if !write.is_claim {
                reply = by_script().await?;
            } else if let Ok(found @ Value::BulkString(_)) =
                // A full server turns `SET` down even where it would only have read.
                self.route.send(key, &command::get(key), false).await
            {
                reply = found;
            }
        }
        command::written(reply)
    }

    async fn swap(&self, key: &Key, expected: &[u8], write: &Write) -> Result<Written, StoreError> {
        let call = |by| command::swap(by, key, expected, write);
        command::written(self.script(key, write.is_claim, call).await?)
    }

    /// Whether a claim has met an earlier copy of itself, which no replica may have.
    fn is_unconfirmed(&self, write: &Write, written: &Result<Written, StoreError>) -> bool {
        self.waits_for_replicas
            && write.is_claim
            && matches!(written, Ok(Written::Found(found)) if *found == write.value)
    }

    /// Writes the claim over itself, which gives `WAIT` something to cover.
    async fn confirm(&self, key: &Key, write: &Write) -> Result<Written, StoreError> {
        match self.swap(key, &write.value, write).await {
            Ok(Written::Applied) => Ok(Written::Found(write.value.clone())),
            Ok(Written::Found(other)) => Ok(Written::Found(other)),
            Ok(Written::Absent) => {
                Err(StoreError::new(StoreErrorKind::Uncertain, "the claim has gone from Redis"))
            }
            Err(error) => Err(uncertain(error)),
        }
    }

    async fn finish(
        &self,
        key: &Key,
        write: &Write,
        written: Result<Written, StoreError>,
    ) -> Result<Written, StoreError> {
        if self.is_unconfirmed(write, &written) {
            return Box::pin(self.confirm(key, write)).await;
        }
        written.map_err(|error| if self.route.resends() { uncertain(error) } else { error })
    }
}

fn uncertain(error: StoreError) -> StoreError {
    StoreError::with_source(StoreErrorKind::Uncertain, error.to_string(), error)
}

impl Store for RedisStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            let key = Key::new(write.id);
            let written = self.0.insert(&key, &write).await;
            self.0.finish(&key, &write, written).await
        })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move {
            let key = Key::new(id);
            command::entry(self.0.script(&key, false, |by| command::read(by, &key)).await?)
        })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move {
            let key = Key::new(write.id);
            let written = self.0.swap(&key, &expected, &write).await;
            self.0.finish(&key, &write, written).await
        })
    }

    fn scan(&self, scan: Scan) -> StoreFuture<'_, Page> {
        Box::pin(async move { super::scan::page(self, &self.0.route, &scan).await })
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RedisStore").field(&self.0.route).finish()
    }
}
