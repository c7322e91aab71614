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

use self::majority::Majority;
use self::voter::Voter;
use super::endpoint::Endpoint;
use super::failure::{refused, refused_by};
use super::handshake::ServerRole;
use super::node::{self, Node};
use super::runtimes::PerRuntime;
use super::settings::RedisSettings;
use super::store::{RedisStore, RedisStoreBuilder};
use super::watch::KnownServers;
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
        let settings = RedisSettings { has_canary: false, ..self.settings()? };
        if !matches!(endpoints.len(), 3 | 5) {
            let count = endpoints.len();
            return Err(refused(format!("a quorum needs three or five servers, not {count}")));
        }
        if settings.replica_acks > 0 {
            return Err(refused("replica_acks does not apply to a quorum"));
        }
        rule_out_twins(endpoints.iter().map(|endpoint| (endpoint, endpoint.to_string())))?;
        let (losses, grace) = (settings.losses.clone(), settings.response_timeout);
        let (members, servers) = (Arc::clone(&endpoints), KnownServers::new(settings));
        let runtimes = PerRuntime::new(move || {
            let open = |endpoint| Voter::new(Node::open(endpoint, ServerRole::Primary, &servers));
            std::future::ready(Ok(Majority { voters: members.iter().map(open).collect() }))
        });
        check(&runtimes.get().await?.voters, grace).await?;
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

/// A majority must be ready, and no server that answers may evict records or be another's twin.
async fn check(voters: &[Voter], grace: Duration) -> Result<(), StoreError> {
    let nodes: Vec<_> = voters.iter().map(|voter| Arc::clone(&voter.node)).collect();
    let failed = node::check_all(&nodes, nodes.len() / 2 + 1, grace).await;
    nodes.iter().try_for_each(|node| node.watch.rule_out_eviction())?;
    rule_out_twins(nodes.iter().filter_map(|node| Some((node.endpoint(), node.watch.run_id()?))))?;
    if let Some((_, error)) = failed.first().filter(|_| failed.len() > nodes.len() / 2) {
        let message = format!("no majority of the Redis quorum can be used: {error}");
        return Err(refused_by(message, error.clone()));
    }
    for (node, error) in failed {
        let (server, error) = (node.endpoint().to_string(), &error as &dyn Error);
        tracing::warn!(server, error, "a server of the Redis quorum cannot be used");
    }
    Ok(())
}

/// Takes each server with a mark that no two of them may share.
fn rule_out_twins<'a>(
    servers: impl Iterator<Item = (&'a Endpoint, String)>,
) -> Result<(), StoreError> {
    let mut seen = HashMap::new();
    for (endpoint, mark) in servers {
        if let Some(other) = seen.insert(mark, endpoint) {
            return Err(refused(format!(
                "a quorum needs independent servers, but {other} and {endpoint} are the same one"
            )));
        }
    }
    Ok(())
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
