//! A Redis Cluster of three primaries, each with a replica.

use std::ops::Range;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client};

use super::Redis;
use crate::eventually;

const SLOTS: usize = 16_384;
const SHARDS: usize = 3;

/// A cluster that ends with its handle. Shard 0 starts with the lowest third of the slots.
#[derive(Debug)]
pub struct Cluster {
    /// Each primary, and then its replica.
    shards: Vec<[Redis; 2]>,
    dead: Option<usize>,
}

impl Cluster {
    /// Starts the six nodes, and waits until any primary can fail over.
    pub async fn start() -> Self {
        let mut shards = Vec::new();
        for shard in 0..SHARDS {
            let nodes = [Self::node().await, Self::node().await];
            nodes[0].run(&["CLUSTER", "SET-CONFIG-EPOCH", &(shard + 1).to_string()]).await;
            Self::assign(&nodes[0], shard * SLOTS / SHARDS..(shard + 1) * SLOTS / SHARDS).await;
            shards.push(nodes);
        }
        let cluster = Self { shards, dead: None };
        for (place, node) in cluster.nodes().enumerate() {
            for other in cluster.nodes().skip(place + 1) {
                node.run(&["CLUSTER", "MEET", "127.0.0.1", &other.port().to_string()]).await;
            }
        }
        for [primary, replica] in &cluster.shards {
            let id = id(primary).await;
            let order = || async { replica.try_run(&["CLUSTER", "REPLICATE", &id]).await.ok() };
            eventually("the replica knows its primary", order).await;
        }
        cluster.is_whole().await;
        for node in cluster.nodes() {
            node.run(&["CONFIG", "RESETSTAT"]).await;
        }
        cluster
    }

    /// The configuration of a node.
    pub const CONFIG: &str = "cluster-enabled yes\ncluster-node-timeout 2000\n\
                              cluster-replica-validity-factor 0\n\
                              cluster-allow-replica-migration no\n";

    /// Starts a node that has no slots, and knows no other.
    pub async fn node() -> Redis {
        Redis::start_from(Self::CONFIG, &[]).await
    }

    /// Makes a lone node a whole cluster, and waits until it serves.
    pub async fn assign_all(node: &Redis) {
        Self::assign(node, 0..SLOTS).await;
        eventually("the node serves", || async { serves(node).await.then_some(()) }).await;
    }

    async fn assign(node: &Redis, slots: Range<usize>) {
        let command = redis::cmd("CLUSTER").arg("ADDSLOTS").arg(Vec::from_iter(slots)).take();
        command.exec_async(&mut connect(node).await).await.expect("the slots are free");
    }

    /// The URLs of all its nodes.
    pub fn urls(&self) -> Vec<String> {
        self.nodes().map(Redis::url).collect()
    }

    /// All its nodes.
    pub fn nodes(&self) -> impl Iterator<Item = &Redis> {
        self.shards.iter().flatten()
    }

    /// A shard's primary.
    pub fn primary(&self, shard: usize) -> &Redis {
        &self.shards[shard][0]
    }

    /// A shard's replica.
    pub fn replica(&self, shard: usize) -> &Redis {
        &self.shards[shard][1]
    }

    /// Makes a planned failover, and returns when the cluster is whole again.
    pub async fn fail_over(&mut self, shard: usize) {
        self.promote(shard).await;
        self.heal().await;
    }

    /// Kills a primary, and returns when it is back as a replica and the cluster is whole again.
    pub async fn kill_primary(&mut self, shard: usize) {
        self.crash(shard).await;
        self.heal().await;
    }

    /// Starts a planned failover, and returns at the promotion.
    pub async fn promote(&mut self, shard: usize) {
        self.replica(shard).run(&["CLUSTER", "FAILOVER"]).await;
        self.promotion(shard).await;
    }

    /// Kills a primary, and returns at the promotion.
    pub async fn crash(&mut self, shard: usize) {
        self.shards[shard][0].kill();
        self.dead = Some(shard);
        self.promotion(shard).await;
    }

    /// Waits until the shard's replica has become its primary.
    pub async fn promotion(&mut self, shard: usize) {
        let replica = self.replica(shard);
        let check = || async { replica.run(&["ROLE"]).await.starts_with("master").then_some(()) };
        eventually("the replica is promoted", check).await;
        self.shards[shard].swap(0, 1);
    }

    /// Restarts a killed node, and waits until any primary can fail over again.
    pub async fn heal(&mut self) {
        if let Some(shard) = self.dead.take() {
            self.shards[shard][1].restart().await;
        }
        self.is_whole().await;
    }

    /// Starts to move slots between two shards. Keys that are not there yet now get `ASK`.
    pub async fn migrate(&self, slots: Range<u16>, from: usize, to: usize) -> Migration<'_> {
        let migration = Migration { slots, from: self.primary(from), to: self.primary(to) };
        migration.mark(migration.to, "IMPORTING", migration.from).await;
        migration.mark(migration.from, "MIGRATING", migration.to).await;
        migration
    }

    async fn is_whole(&self) {
        let mut replicas = Vec::new();
        for [primary, _] in &self.shards {
            replicas.push(format!("slave {}", id(primary).await));
            eventually("the replica confirms a write", || confirms_a_write(primary)).await;
        }
        for node in self.nodes() {
            eventually("the node sees the whole cluster", || async {
                let view = node.run(&["CLUSTER", "NODES"]).await;
                let is_complete = replicas.iter().all(|replica| view.contains(replica));
                (is_complete && !view.contains(",fail") && serves(node).await).then_some(())
            })
            .await;
        }
    }
}

/// Slots on their way from one primary to another, from [`Cluster::migrate`].
#[derive(Debug)]
pub struct Migration<'a> {
    slots: Range<u16>,
    from: &'a Redis,
    to: &'a Redis,
}

impl Migration<'_> {
    /// Moves the keys, and tells how many there were. All of them now get `ASK`.
    pub async fn move_keys(&self) -> usize {
        let mut source = connect(self.from).await;
        let mut listing = redis::pipe();
        for slot in self.slots.clone() {
            listing.cmd("CLUSTER").arg("GETKEYSINSLOT").arg(slot).arg(100_000);
        }
        let slots: Vec<Vec<String>> = listing.query_async(&mut source).await.expect("Redis runs");
        for keys in slots.iter().filter(|keys| !keys.is_empty()) {
            let mut command = redis::cmd("MIGRATE");
            command.arg(("127.0.0.1", self.to.port(), "", 0, 30_000, "KEYS", keys));
            command.exec_async(&mut source).await.expect("the keys move");
        }
        slots.iter().map(Vec::len).sum()
    }

    /// Hands the emptied slots over. Their keys now get `MOVED`.
    pub async fn finish(self) {
        self.mark(self.to, "NODE", self.to).await;
        self.mark(self.from, "NODE", self.to).await;
    }

    async fn mark(&self, node: &Redis, state: &str, peer: &Redis) {
        let (mut connection, peer) = (connect(node).await, id(peer).await);
        // One at a time: Valkey is very slow with a pipeline of these.
        for slot in self.slots.clone() {
            let command = redis::cmd("CLUSTER").arg(("SETSLOT", slot, state, &peer)).take();
            command.exec_async(&mut connection).await.expect("the slot can move");
        }
    }
}

async fn id(node: &Redis) -> String {
    node.run(&["CLUSTER", "MYID"]).await
}

/// Tries one key after another, since most are in the slots of other nodes.
async fn confirms_a_write(primary: &Redis) -> Option<()> {
    let mut connection = connect(primary).await;
    for key in (0..100).map(|number| format!("testbed:{number}")) {
        let write = redis::cmd("SET").arg((key, "", "PX", 1)).take();
        if write.exec_async(&mut connection).await.is_ok() {
            let wait = redis::cmd("WAIT").arg((1, 500)).take();
            return (wait.query_async::<u32>(&mut connection).await.ok()? == 1).then_some(());
        }
    }
    None
}

async fn serves(node: &Redis) -> bool {
    node.run(&["CLUSTER", "INFO"]).await.contains("cluster_state:ok")
}

async fn connect(node: &Redis) -> MultiplexedConnection {
    let patience = Some(std::time::Duration::from_secs(60));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(patience)
        .set_response_timeout(patience);
    let client = Client::open(node.url()).expect("the URL is valid");
    client.get_multiplexed_async_connection_with_config(&config).await.expect("Redis runs")
}
