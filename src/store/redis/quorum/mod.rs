//! Locks that a majority of independent servers grant: the Redlock algorithm.

mod ballot;
mod majority;
mod voter;

use std::collections::HashMap;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use self::majority::Majority;
use self::voter::Voter;
use super::endpoint::Endpoint;
use super::failure::{refused, refused_by};
use super::runtimes::PerRuntime;
use super::store::{RedisStore, RedisStoreBuilder};
use crate::RecordId;
use crate::store::lock_store::Sealed;
use crate::store::{Entry, Losses, Store, StoreError, StoreFuture, Write, Written};

/// Locks on three or five independent Redis servers, of which a majority must agree. Clones share
/// their connections.
///
/// Needs the feature `redis`.
///
/// Locks keep working while a minority of the servers is dead or frozen. A server that has
/// restarted may have forgotten a lock, so its votes are ignored for one lease. Servers that are
/// younger than a lease when an instance first meets them count only if all the servers agree.
///
/// ```no_run
/// # async fn build() -> Result<(), tower_once::BoxError> {
/// use tower_once::{LockLayer, Scope, store::RedisQuorum};
///
/// let quorum = RedisQuorum::connect(["redis://a", "redis://b", "redis://c"]).await?;
/// # #[derive(Clone)] struct User(u64);
/// let user = Scope::extension(|user: &User| user.0);
/// let lock = LockLayer::builder(quorum, user).build()?;
/// # Ok(()) }
/// ```
///
/// A quorum is for locks only. It is not a [`Store`], so a layer that keeps responses does not take it:
///
/// ```compile_fail,E0277
/// # async fn build() -> Result<(), tower_once::BoxError> {
/// use tower_once::{OnceLayer, Scope, store::RedisQuorum};
///
/// let quorum = RedisQuorum::connect(["redis://a", "redis://b", "redis://c"]).await?;
/// # #[derive(Clone)] struct User(u64);
/// let user = Scope::extension(|user: &User| user.0);
/// let once = OnceLayer::builder(quorum, user).build()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RedisQuorum {
    store: Arc<QuorumStore>,
    endpoints: Arc<[Endpoint]>,
}

/// A quorum on whichever runtime calls it.
struct QuorumStore {
    runtimes: PerRuntime<Majority>,
    losses: Option<Arc<Losses>>,
}

impl RedisQuorum {
    /// Connects with the default settings. [`RedisStore::connect`] describes the URLs, and
    /// [`connect_quorum`](super::RedisStoreBuilder::connect_quorum) takes other settings.
    ///
    /// # Errors
    ///
    /// Fails if there are not three or five valid URLs, if two URLs lead to one server, if a server
    /// can evict records, or if no majority can be used. A minority that is down is logged, and
    /// joins when it is back.
    pub async fn connect(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, StoreError> {
        RedisStore::builder().connect_quorum(urls).await
    }
}

impl RedisStoreBuilder {
    /// Connects to the three or five independent servers of a [`RedisQuorum`].
    ///
    /// # Errors
    ///
    /// Fails if a setting is not valid, if [`replica_acks`](Self::replica_acks) is set, and in the
    /// same cases as [`RedisQuorum::connect`].
    pub async fn connect_quorum(
        self,
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<RedisQuorum, StoreError> {
        let endpoints = urls.into_iter().map(|url| self.data_endpoint(url.as_ref()));
        let endpoints = endpoints.collect::<Result<Arc<[_]>, _>>()?;
        let settings = self.settings_for(self.watch_rules())?;
        if !matches!(endpoints.len(), 3 | 5) {
            let count = endpoints.len();
            return Err(refused(format!("a quorum needs three or five servers, not {count}")));
        }
        if settings.acks.replicas > 0 {
            return Err(refused("replica_acks does not apply to a quorum"));
        }
        let mut addresses = Distinct::default();
        for endpoint in endpoints.iter() {
            addresses.admit(endpoint.to_string(), endpoint)?;
        }
        let (losses, timeout) = (settings.watches.losses(), settings.response_timeout);
        let servers = Arc::clone(&endpoints);
        let runtimes = PerRuntime::new(move || {
            let voters = servers.iter().map(|server| Voter::open(server.clone(), &settings));
            std::future::ready(Ok(Majority::new(voters.collect())))
        });
        check(runtimes.get().await?.voters(), timeout).await?;
        Ok(RedisQuorum { store: Arc::new(QuorumStore { runtimes, losses }), endpoints })
    }
}

impl Store for QuorumStore {
    fn insert(&self, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.runtimes.get().await?.insert(write).await })
    }

    fn read(&self, id: RecordId) -> StoreFuture<'_, Option<Entry>> {
        Box::pin(async move { self.runtimes.get().await?.read(id).await })
    }

    fn swap(&self, expected: Bytes, write: Write) -> StoreFuture<'_, Written> {
        Box::pin(async move { self.runtimes.get().await?.swap(expected, write).await })
    }

    fn losses(&self) -> Option<Arc<Losses>> {
        self.losses.clone()
    }
}

/// Waits until a majority is ready, and then gives the others `grace` to show what they are.
async fn check(voters: &[Voter], grace: Duration) -> Result<(), StoreError> {
    let mut checks = FuturesUnordered::new();
    for voter in voters {
        checks.push(async move { (voter, voter.check().await) });
    }
    let (mut processes, mut ready, mut failed) = (Distinct::default(), 0, 0);
    let mut deadline = None;
    loop {
        let next = match deadline {
            None => checks.next().await,
            Some(deadline) => timeout_at(deadline, checks.next()).await.unwrap_or_else(|_| {
                tracing::warn!("a server of the Redis quorum does not answer");
                None
            }),
        };
        match next {
            None => return Ok(()),
            Some((voter, Ok(()))) => {
                voter.watch.rule_out_eviction()?;
                if let Some(run_id) = voter.watch.run_id() {
                    processes.admit(run_id, voter.endpoint())?;
                }
                ready += 1;
                if ready > voters.len() / 2 {
                    deadline.get_or_insert(Instant::now() + grace);
                }
            }
            Some((voter, Err(error))) => {
                failed += 1;
                if failed > voters.len() / 2 {
                    let message = format!("no majority of the Redis quorum can be used: {error}");
                    return Err(refused_by(message, error));
                }
                let (server, error) = (voter.endpoint().to_string(), &error as &dyn Error);
                tracing::warn!(server, error, "a server of the Redis quorum cannot be used");
            }
        }
    }
}

/// Servers by something that no two of them may share.
#[derive(Default)]
struct Distinct<'a>(HashMap<String, &'a Endpoint>);

impl<'a> Distinct<'a> {
    fn admit(&mut self, mark: String, endpoint: &'a Endpoint) -> Result<(), StoreError> {
        match self.0.insert(mark, endpoint) {
            None => Ok(()),
            Some(other) => Err(refused(format!(
                "a quorum needs independent servers, but {other} and {endpoint} are the same one"
            ))),
        }
    }
}

impl Sealed for RedisQuorum {
    fn into_store(self) -> Arc<dyn Store> {
        self.store
    }
}

impl fmt::Debug for RedisQuorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("RedisQuorum");
        for endpoint in self.endpoints.iter() {
            tuple.field(&format_args!("{endpoint}"));
        }
        tuple.finish()
    }
}
