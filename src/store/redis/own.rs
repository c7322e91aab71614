//! A connection that the application has opened itself.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use redis::aio::{ConnectionManager, MultiplexedConnection};
use redis::{Cmd, RedisResult, Value};
use tokio::time::{sleep, timeout};

use super::checkup::{Checkup, HEARTBEAT};
use super::endpoint::RedisShard;
use super::handshake::{self, Abilities, ServerRole};
use super::info::{Question, ServerInfo};
use super::node::CallLoad;
use super::runtimes::OwnedTask;
use super::watch::{Occasion, Watches};
use super::{command, failure};
use crate::store::{StoreError, StoreFuture};
use crate::sync::RwLock;

/// A connection of the `redis` crate that [`RedisStore::from_connection`] takes.
///
/// Needs the feature `redis`.
///
/// It is implemented for `ConnectionManager`, `MultiplexedConnection` and, with the
/// `redis-cluster` feature, `ClusterConnection`. Other types cannot implement it.
///
/// [`RedisStore::from_connection`]: super::RedisStore::from_connection
pub trait RedisConnection: sealed::SealedConnection {}

mod sealed {
    pub trait SealedConnection: redis::aio::ConnectionLike + Clone + Send + Sync + 'static {
        #[cfg(feature = "redis-cluster")]
        fn as_cluster(&self) -> Option<&redis::cluster_async::ClusterConnection> {
            None
        }
    }
}

impl RedisConnection for MultiplexedConnection {}
impl sealed::SealedConnection for MultiplexedConnection {}

impl RedisConnection for ConnectionManager {}
impl sealed::SealedConnection for ConnectionManager {}

#[cfg(feature = "redis-cluster")]
impl RedisConnection for redis::cluster_async::ClusterConnection {}
#[cfg(feature = "redis-cluster")]
impl sealed::SealedConnection for redis::cluster_async::ClusterConnection {
    fn as_cluster(&self) -> Option<&Self> {
        Some(self)
    }
}

const NAME: &str = "the application's connection";
/// The time allowed for a heartbeat, since the connection may have no timeout of its own.
const PATIENCE: Duration = Duration::from_secs(2);

/// The application's connection, whose servers have passed the checks.
pub(super) struct OwnConnection {
    connection: Box<dyn AnyConnection>,
    watches: Arc<Watches>,
    primaries: RwLock<Vec<(RedisShard, Arc<Checkup>)>>,
    /// The connection reconnects unseen, so every failed call counts as a break.
    breaks: AtomicU64,
    /// The count of breaks at the start of the last checkup that passed.
    checked_breaks: AtomicU64,
    heartbeat: OnceLock<OwnedTask>,
}

impl OwnConnection {
    pub(super) async fn check(
        connection: impl RedisConnection,
        watches: Arc<Watches>,
    ) -> Result<(Arc<Self>, Abilities), StoreError> {
        let own = Arc::new(Self {
            connection: Box::new(connection),
            watches,
            primaries: RwLock::default(),
            breaks: 0.into(),
            checked_breaks: 0.into(),
            heartbeat: OnceLock::new(),
        });
        let (connection, mut info) = (&*own.connection, ServerInfo::default());
        let role = match connection.is_cluster() {
            #[cfg(feature = "redis-cluster")]
            true => ServerRole::Member(command::PROBE),
            _ => ServerRole::Primary,
        };
        if role == ServerRole::Primary {
            info.read(Question::Info, &connection.send(&Question::Info.command()).await?);
            let checkup = own.new_checkup(NAME.to_owned());
            own.primaries.write().push((RedisShard::Only, checkup));
        }
        let exchange = |commands: Vec<Cmd>| {
            let send = move |command| async move { connection.send(&command).await };
            try_join_all(commands.into_iter().map(send))
        };
        let abilities = handshake::check(role, false, &info, exchange).await?;
        own.check_up(Occasion::FirstConnection).await?;
        own.primaries.read().iter().try_for_each(|(_, it)| it.watch.rule_out_eviction())?;
        if role == ServerRole::Primary && info.is_replica.is_none() {
            handshake::warn_of_hidden_role(NAME);
        }
        own.heartbeat.get_or_init(|| OwnedTask::spawn(Self::keep_checking(Arc::downgrade(&own))));
        Ok((own, abilities))
    }

    fn new_checkup(&self, server: String) -> Arc<Checkup> {
        Arc::new(Checkup::new(self.watches.of(server), vec![Question::Info], !self.is_cluster()))
    }

    async fn keep_checking(own: Weak<Self>) {
        loop {
            sleep(HEARTBEAT).await;
            let Some(own) = own.upgrade() else { return };
            // A call that comes meanwhile gets the error from a checkup of its own.
            let _ = timeout(PATIENCE, own.check_up(Occasion::Routine)).await;
        }
    }

    async fn check_up(&self, occasion: Occasion) -> Result<(), StoreError> {
        #[cfg(feature = "redis-cluster")]
        if self.is_cluster() {
            self.find_primaries().await?;
        }
        let breaks = self.breaks.load(Ordering::Relaxed);
        let occasion = if self.has_broken() { Occasion::Reconnection } else { occasion };
        let primaries = self.primaries.read().clone();
        let checkups = primaries.iter().map(|(shard, checkup)| async move {
            let send = |command| async move {
                self.note_break(self.connection.send_to(shard, &command).await)
            };
            let result = checkup.confirm(occasion, send).await;
            checkup.watch.report_loss();
            result
        });
        join_all(checkups).await.into_iter().collect::<Result<(), _>>()?;
        self.checked_breaks.fetch_max(breaks, Ordering::Relaxed);
        Ok(())
    }

    #[cfg(feature = "redis-cluster")]
    async fn find_primaries(&self) -> Result<(), StoreError> {
        let (reply, asked) = self.ask_for_slots().await?;
        let found = super::cluster::slots::primaries(reply, &asked)?;
        let mut primaries = self.primaries.write();
        let checkups = found.into_iter().map(|(first_slot, address, probe)| {
            let is_same =
                |shard: &RedisShard| matches!(shard, RedisShard::Of(_, known) if *known == address);
            let known = primaries.iter().find(|(shard, _)| is_same(shard));
            let checkup = known.map_or_else(
                || self.new_checkup(address.to_string()),
                |(_, checkup)| Arc::clone(checkup),
            );
            checkup.watch.place_canary(probe);
            (RedisShard::Of(first_slot, address), checkup)
        });
        *primaries = checkups.collect();
        Ok(())
    }

    /// The cluster's map, and a stand-in for the node that gave it, which the connection hides.
    #[cfg(feature = "redis-cluster")]
    pub(super) async fn ask_for_slots(
        &self,
    ) -> Result<(Value, super::endpoint::Address), StoreError> {
        let reply = self.connection.send(&super::cluster::slots::question()).await?;
        Ok((reply, super::endpoint::Address::Tcp(String::new(), 0)))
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
            Box::pin(self.check_up(Occasion::Routine)).await?;
        }
        if load.starts_run {
            self.primaries.read().iter().try_for_each(|(_, it)| it.watch.admit_claim())?;
        }
        self.note_break(self.connection.send(command).await)
    }

    /// Sends commands to one primary, and gives each reply.
    pub(super) async fn exchange(
        &self,
        shard: &RedisShard,
        commands: Vec<Cmd>,
    ) -> Result<Vec<Value>, StoreError> {
        self.connection.exchange(shard, commands).await
    }

    /// A cluster's connection sends a command again by itself after a connection broke.
    pub(super) fn is_cluster(&self) -> bool {
        self.connection.is_cluster()
    }
}

/// A [`RedisConnection`] of any type. The server's errors are replies.
trait AnyConnection: Send + Sync {
    fn send<'a>(&'a self, command: &'a Cmd) -> StoreFuture<'a, Value>;

    /// Sends a command to that very primary, even if its slots have moved.
    fn send_to<'a>(&'a self, shard: &'a RedisShard, command: &'a Cmd) -> StoreFuture<'a, Value>;

    fn exchange<'a>(
        &'a self,
        shard: &'a RedisShard,
        commands: Vec<Cmd>,
    ) -> StoreFuture<'a, Vec<Value>>;

    fn is_cluster(&self) -> bool;
}

impl<C: RedisConnection> AnyConnection for C {
    fn send<'a>(&'a self, command: &'a Cmd) -> StoreFuture<'a, Value> {
        Box::pin(async { as_reply(self.clone().req_packed_command(command).await) })
    }

    fn send_to<'a>(
        &'a self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] shard: &'a RedisShard,
        command: &'a Cmd,
    ) -> StoreFuture<'a, Value> {
        #[cfg(feature = "redis-cluster")]
        if let (Some(cluster), RedisShard::Of(slot, address)) = (self.as_cluster(), shard) {
            use redis::cluster_routing::{self, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
            let node = match address {
                super::endpoint::Address::Tcp(host, port) if !host.is_empty() => {
                    SingleNodeRoutingInfo::ByAddress { host: host.clone(), port: *port }
                }
                _ => SingleNodeRoutingInfo::SpecificNode(cluster_routing::Route::new(
                    *slot,
                    SlotAddr::Master,
                )),
            };
            let (mut cluster, routing) = (cluster.clone(), RoutingInfo::SingleNode(node));
            return Box::pin(async move {
                as_reply(cluster.route_command(command.clone(), routing).await)
            });
        }
        self.send(command)
    }

    fn exchange<'a>(
        &'a self,
        #[cfg_attr(not(feature = "redis-cluster"), expect(unused_variables))] shard: &'a RedisShard,
        commands: Vec<Cmd>,
    ) -> StoreFuture<'a, Vec<Value>> {
        #[cfg(feature = "redis-cluster")]
        if let (Some(cluster), &RedisShard::Of(slot, _)) = (self.as_cluster(), shard) {
            use redis::cluster_routing::{self, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
            let send = move |command| async move {
                let node = SingleNodeRoutingInfo::SpecificNode(cluster_routing::Route::new(
                    slot,
                    SlotAddr::Master,
                ));
                as_reply(
                    cluster.clone().route_command(command, RoutingInfo::SingleNode(node)).await,
                )
            };
            return Box::pin(try_join_all(commands.into_iter().map(send)));
        }
        Box::pin(async { command::exchange(&mut self.clone(), commands).await })
    }

    fn is_cluster(&self) -> bool {
        #[cfg(feature = "redis-cluster")]
        if self.as_cluster().is_some() {
            return true;
        }
        false
    }
}

/// Some connections report the server's error as their own.
fn as_reply(result: RedisResult<Value>) -> Result<Value, StoreError> {
    result.or_else(|error| match error.clone().into_server_errors().as_deref() {
        Some([(_, reply)]) => Ok(Value::ServerError(reply.clone())),
        _ => Err(failure::unanswered(error)),
    })
}
