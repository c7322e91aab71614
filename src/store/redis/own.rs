//! A connection that the application has opened itself.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use redis::aio::{ConnectionLike, ConnectionManager, MultiplexedConnection};
use redis::{Cmd, Value};
use tokio::time::{sleep, timeout};
#[cfg(feature = "redis-cluster")]
use {
    super::cluster::slots::{self, SlotRange},
    super::endpoint::Address,
    redis::cluster_async::ClusterConnection,
    redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr},
};

use self::sealed::{AnyConnection, SealedConnection};
use super::checkup::{Checkup, HEARTBEAT};
use super::endpoint::RedisShard;
use super::handshake::{self, ServerRole};
use super::info::{Question, ServerInfo};
use super::node::CallLoad;
use super::watch::{KnownServers, Occasion};
use super::{command, failure};
use crate::store::StoreError;
use crate::sync::RwLock;

/// A connection of the `redis` crate that [`RedisStore::from_connection`] takes.
///
/// Needs the feature `redis`.
///
/// It is implemented for `ConnectionManager`, `MultiplexedConnection` and, with the
/// `redis-cluster` feature, `ClusterConnection`. Other types cannot implement it.
///
/// [`RedisStore::from_connection`]: super::RedisStore::from_connection
pub trait RedisConnection: SealedConnection {}

impl RedisConnection for MultiplexedConnection {}
impl RedisConnection for ConnectionManager {}
#[cfg(feature = "redis-cluster")]
impl RedisConnection for ClusterConnection {}

mod sealed {
    use redis::aio::{ConnectionLike, ConnectionManager, MultiplexedConnection};

    #[derive(Clone)]
    #[allow(missing_debug_implementations, reason = "no other crate can name it")]
    pub enum AnyConnection {
        Multiplexed(MultiplexedConnection),
        Manager(ConnectionManager),
        #[cfg(feature = "redis-cluster")]
        Cluster(redis::cluster_async::ClusterConnection),
    }

    pub trait SealedConnection: ConnectionLike + Clone + Send + Sync + 'static {
        const INTO_ANY: fn(Self) -> AnyConnection;
    }
}

impl SealedConnection for MultiplexedConnection {
    const INTO_ANY: fn(Self) -> AnyConnection = AnyConnection::Multiplexed;
}

impl SealedConnection for ConnectionManager {
    const INTO_ANY: fn(Self) -> AnyConnection = AnyConnection::Manager;
}

#[cfg(feature = "redis-cluster")]
impl SealedConnection for ClusterConnection {
    const INTO_ANY: fn(Self) -> AnyConnection = AnyConnection::Cluster;
}

const NAME: &str = "the application's connection";
/// The time allowed for a heartbeat, since the connection may have no timeout of its own.
const PATIENCE: Duration = Duration::from_secs(2);

/// The application's connection, whose servers have passed the checks.
pub(super) struct OwnConnection {
    connection: AnyConnection,
    servers: Arc<KnownServers>,
    primaries: RwLock<Vec<(RedisShard, Arc<Checkup>)>>,
    /// The connection reconnects unseen, so every failed call counts as a break.
    breaks: AtomicU64,
    /// The count of breaks at the start of the last checkup that passed.
    checked_breaks: AtomicU64,
}

impl OwnConnection {
    pub(super) async fn check<C: RedisConnection>(
        connection: C,
        servers: Arc<KnownServers>,
    ) -> Result<Arc<Self>, StoreError> {
        let own = Arc::new(Self {
            connection: C::INTO_ANY(connection),
            servers,
            primaries: RwLock::default(),
            breaks: 0.into(),
            checked_breaks: 0.into(),
        });
        let mut info = ServerInfo::default();
        let role = if own.is_cluster() {
            ServerRole::Member(command::PROBE)
        } else {
            let reply = own.send_to(&RedisShard::Any, &Question::Info.command()).await?;
            info.read(Question::Info, &reply);
            let checkup = own.new_checkup(NAME.to_owned());
            own.primaries.write().push((RedisShard::Any, checkup));
            ServerRole::Primary
        };
        let exchange = |commands| own.exchange(&RedisShard::Any, commands);
        handshake::check(role, false, &info, &own.servers.settings, exchange).await?;
        own.check_up().await?;
        own.primaries.read().iter().try_for_each(|(_, it)| it.watch.rule_out_eviction())?;
        tokio::spawn(Self::keep_checking(Arc::downgrade(&own)));
        Ok(own)
    }

    fn new_checkup(&self, server: String) -> Arc<Checkup> {
        Arc::new(Checkup::new(self.servers.watch(server), vec![Question::Info], !self.is_cluster()))
    }

    async fn keep_checking(own: Weak<Self>) {
        loop {
            sleep(HEARTBEAT).await;
            let Some(own) = own.upgrade() else { return };
            // A call that comes meanwhile gets the error from a checkup of its own.
            let _ = timeout(PATIENCE, own.check_up()).await;
        }
    }

    async fn check_up(&self) -> Result<(), StoreError> {
        #[cfg(feature = "redis-cluster")]
        if self.is_cluster() {
            self.find_primaries().await?;
        }
        let breaks = self.breaks.load(Ordering::Relaxed);
        let occasion = if self.has_broken() { Occasion::Reconnection } else { Occasion::Routine };
        let primaries = self.primaries.read().clone();
        let checkups = primaries.iter().map(|(shard, checkup)| async move {
            let send =
                |command| async move { self.note_break(self.send_to(shard, &command).await) };
            let result = checkup.run(occasion, send).await;
            checkup.watch.report_loss();
            result
        });
        join_all(checkups).await.into_iter().collect::<Result<(), _>>()?;
        self.checked_breaks.fetch_max(breaks, Ordering::Relaxed);
        Ok(())
    }

    #[cfg(feature = "redis-cluster")]
    async fn find_primaries(&self) -> Result<(), StoreError> {
        let (_, ranges) = self.shards().await?;
        let mut primaries = self.primaries.write();
        let checkups = ranges.iter().map(|range| {
            let is_same = |shard: &RedisShard| {
                matches!(shard, RedisShard::Of(_, known) if *known == range.primary)
            };
            let checkup = match primaries.iter().find(|(shard, _)| is_same(shard)) {
                Some((_, known)) => Arc::clone(known),
                None => self.new_checkup(range.primary.to_string()),
            };
            checkup.watch.place_canary(range.probe());
            (range.shard(), checkup)
        });
        *primaries = checkups.collect();
        Ok(())
    }

    /// The connection hides which node gave the map, so a node that names no host has an empty one.
    #[cfg(feature = "redis-cluster")]
    pub(super) async fn shards(&self) -> Result<(u64, Vec<SlotRange>), StoreError> {
        let reply = self.send_to(&RedisShard::Any, &slots::question()).await?;
        slots::shards(reply, &Address::Tcp(String::new(), 0))
    }

    /// A cluster's connection is left out, so that one dead node does not hold up every call.
    fn note_break(&self, reply: Result<Value, StoreError>) -> Result<Value, StoreError> {
        if reply.is_err() && !self.is_cluster() {
            self.breaks.fetch_add(1, Ordering::Relaxed);
        }
        reply
    }

    fn has_broken(&self) -> bool {
        self.breaks.load(Ordering::Relaxed) != self.checked_breaks.load(Ordering::Relaxed)
    }

    /// Sends one command, after a checkup if the connection may lead to another server by now.
    pub(super) async fn send(&self, command: &Cmd, load: CallLoad) -> Result<Value, StoreError> {
        let is_overdue = || self.primaries.read().iter().any(|(_, checkup)| checkup.is_overdue());
        if self.has_broken() || (!self.is_cluster() && is_overdue()) {
            Box::pin(self.check_up()).await?;
        }
        if load.starts_run {
            self.primaries.read().iter().try_for_each(|(_, it)| it.watch.admit_claim())?;
        }
        self.note_break(self.send_to(&RedisShard::Any, command).await)
    }

    /// Sends commands to one primary, and gives each reply.
    pub(super) async fn exchange(
        &self,
        shard: &RedisShard,
        commands: Vec<Cmd>,
    ) -> Result<Vec<Value>, StoreError> {
        try_join_all(commands.iter().map(|command| self.send_to(shard, command))).await
    }

    /// Sends a command to that very primary, even if its slots have moved. The server's errors are
    /// replies, though some connections report them as their own.
    async fn send_to(&self, shard: &RedisShard, command: &Cmd) -> Result<Value, StoreError> {
        let result = match (self.connection.clone(), shard) {
            (AnyConnection::Multiplexed(mut it), _) => it.req_packed_command(command).await,
            (AnyConnection::Manager(mut it), _) => it.req_packed_command(command).await,
            #[cfg(feature = "redis-cluster")]
            (AnyConnection::Cluster(mut it), RedisShard::Any) => {
                it.req_packed_command(command).await
            }
            #[cfg(feature = "redis-cluster")]
            (AnyConnection::Cluster(mut it), RedisShard::Of(slot, address)) => {
                let node = match address {
                    Address::Tcp(host, port) if !host.is_empty() => {
                        SingleNodeRoutingInfo::ByAddress { host: host.clone(), port: *port }
                    }
                    _ => SingleNodeRoutingInfo::SpecificNode(Route::new(*slot, SlotAddr::Master)),
                };
                Box::pin(it.route_command(command.clone(), RoutingInfo::SingleNode(node))).await
            }
        };
        result.or_else(|error| match error.clone().into_server_errors().as_deref() {
            Some([(_, reply)]) => Ok(Value::ServerError(reply.clone())),
            _ => Err(failure::unanswered(error)),
        })
    }

    /// A cluster's connection sends a command again by itself after a connection broke.
    pub(super) fn is_cluster(&self) -> bool {
        !matches!(self.connection, AnyConnection::Multiplexed(_) | AnyConnection::Manager(_))
    }
}
