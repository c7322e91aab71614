//! Locks that a majority of independent servers grant: the Redlock algorithm.

mod ballot;
mod each_runtime;
mod majority;
mod voter;

use std::collections::HashMap;
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use self::majority::Majority;
use self::voter::Voter;
use super::RedisStore;
use super::endpoint::Endpoint;
use super::failure::{refused, refused_by};
use super::node::Settings;
use super::runtimes::PerRuntime;
use crate::store::lock_store::Sealed;
use crate::store::{Store, StoreError};

/// Locks on three or five independent Redis servers, of which a majority must agree. Clones share
/// their connections.
///
/// Needs the feature `redis`.
///
/// It goes on excluding and serving while a minority is dead or frozen. A server that restarts
/// without its data must stay away for the longest lease or cooldown, or it can vote twice.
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
/// It is for locks only. It is no [`Store`], so a layer that keeps responses does not take it:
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
    majority: Arc<PerRuntime<Majority>>,
    endpoints: Arc<[Endpoint]>,
}

impl RedisQuorum {
    /// Connects with the default settings. [`RedisStore::connect`] describes the URLs, and
    /// [`connect_quorum`](super::RedisStoreBuilder::connect_quorum) takes other settings.
    ///
    /// # Errors
    ///
    /// If there are not three or five URLs, one is not valid, two lead to one server, or no
    /// majority can be used. A minority that cannot is logged, and joins once it can.
    pub async fn connect(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self, StoreError> {
        RedisStore::builder().connect_quorum(urls).await
    }

    pub(super) async fn open(
        endpoints: Vec<Endpoint>,
        settings: Settings,
    ) -> Result<Self, StoreError> {
        if !matches!(endpoints.len(), 3 | 5) {
            let count = endpoints.len();
            return Err(refused(format!("a quorum needs three or five servers, not {count}")));
        }
        if settings.acks.replicas > 0 {
            return Err(refused("replica_acks does not apply to a quorum"));
        }
        let mut addresses = Distinct::default();
        for endpoint in &endpoints {
            addresses.admit(endpoint.to_string(), endpoint)?;
        }
        let (endpoints, timeout) = (Arc::<[_]>::from(endpoints), settings.response_timeout);
        let servers = Arc::clone(&endpoints);
        let majority = Arc::new(PerRuntime::new(move || {
            let voters = servers.iter().map(|server| Voter::open(server.clone(), timeout));
            std::future::ready(Ok(Majority::new(voters.collect())))
        }));
        check(majority.get().await?.voters(), timeout).await?;
        Ok(Self { majority, endpoints })
    }
}

/// Waits until a majority is ready, and then gives the others `grace` to show what they are.
async fn check(voters: &[Voter], grace: Duration) -> Result<(), StoreError> {
    let mut checks = FuturesUnordered::new();
    for voter in voters {
        checks.push(async move { (voter.endpoint(), voter.check().await) });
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
            Some((endpoint, Ok(run_id))) => {
                run_id.map_or(Ok(()), |run_id| processes.admit(run_id, endpoint))?;
                ready += 1;
                if ready > voters.len() / 2 {
                    deadline.get_or_insert(Instant::now() + grace);
                }
            }
            Some((endpoint, Err(error))) => {
                failed += 1;
                if failed > voters.len() / 2 {
                    let message = format!("no majority of the Redis quorum can be used: {error}");
                    return Err(refused_by(message, error));
                }
                let (server, error) = (endpoint.to_string(), &error as &dyn Error);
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
        self.majority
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
