//! Redis with no persistence and no `replica_acks`, and the faults that make it lose records.

use std::collections::HashMap;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use testbed::{Cluster, Process, Redis, Sentinel, eventually};
use tokio::net::TcpStream;
use tokio::time::sleep;

const SHARDS: u64 = 3;
const SNAPSHOT: &str = "dump.rdb";
/// A replica is promoted when it lacks at least this much time, and this many bytes, of writes.
const LAG: Duration = Duration::from_millis(300);
const LAG_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topology {
    Single,
    Sentinel,
    Cluster,
}

enum Group {
    Single(Redis),
    Sentinel(Sentinel),
    Cluster(Cluster),
}

/// Each fault takes a `round`, which picks the shard of a cluster.
pub struct Forgetful {
    /// By port, the primaries that were restarted in their role. A group restarts only replicas.
    restarted: HashMap<u16, Process>,
    group: Group,
}

impl Forgetful {
    pub async fn start(topology: Topology) -> Self {
        let group = match topology {
            Topology::Single => Group::Single(Redis::start().await),
            Topology::Sentinel => Group::Sentinel(Sentinel::start().await),
            Topology::Cluster => Group::Cluster(Cluster::start().await),
        };
        let mut redis = Self { restarted: HashMap::new(), group };
        redis.allow_failover(false).await;
        redis
    }

    pub fn urls(&self) -> Vec<String> {
        match &self.group {
            Group::Single(server) => vec![server.url()],
            Group::Sentinel(group) => group.urls(),
            Group::Cluster(cluster) => cluster.urls(),
        }
    }

    pub fn primary(&self, round: u64) -> &Redis {
        match &self.group {
            Group::Single(server) => server,
            Group::Sentinel(group) => group.primary(),
            Group::Cluster(cluster) => cluster.primary(shard(round)),
        }
    }

    fn replica(&self, round: u64) -> Option<&Redis> {
        match &self.group {
            Group::Single(_) => None,
            Group::Sentinel(group) => {
                group.servers().iter().find(|server| server.port() != group.primary().port())
            }
            Group::Cluster(cluster) => Some(cluster.replica(shard(round))),
        }
    }

    pub async fn take_snapshot(&self, round: u64) {
        let save = || async { self.primary(round).try_run(&["SAVE"]).await.ok() };
        eventually("Redis saves a snapshot", save).await;
    }

    /// The primary's replica then copies the empty server.
    pub async fn restart_empty(&mut self, round: u64) {
        let snapshot = self.primary(round).dir().join(SNAPSHOT);
        if snapshot.exists() {
            fs::remove_file(snapshot).unwrap();
        }
        assert_eq!(self.restart(round).await, 0, "Redis kept its keys");
    }

    pub async fn restart_from_snapshot(&mut self, round: u64) {
        assert!(self.restart(round).await > 0, "Redis loaded no snapshot");
    }

    /// Kills the primary while its replica is behind. A single server restarts empty instead.
    pub async fn fail_over_with_lag(&mut self, round: u64) {
        let (primary, Some(replica)) = (self.primary(round), self.replica(round)) else {
            return self.restart_empty(round).await;
        };
        // Frozen alone, it would still get the writes that wait in its socket.
        replica.freeze();
        primary.run(&["CLIENT", "KILL", "TYPE", "replica"]).await;
        let offset = || async { primary.info("master_repl_offset").await.parse::<u64>().unwrap() };
        let replicated = offset().await;
        sleep(LAG).await;
        let is_behind = || async { (offset().await > replicated + LAG_BYTES).then_some(()) };
        eventually("the replica is behind", is_behind).await;
        kill(primary).await;
        replica.thaw();

        self.allow_failover(true).await;
        match &mut self.group {
            Group::Single(_) => {}
            Group::Sentinel(group) => group.crash().await,
            Group::Cluster(cluster) => cluster.crash(shard(round)).await,
        }
        self.allow_failover(false).await;
        self.heal(round).await;
    }

    /// Gives the number of keys with which the primary came back.
    async fn restart(&mut self, round: u64) -> u64 {
        let primary = self.primary(round);
        kill(primary).await;
        let mut command =
            Command::new(env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
        command.current_dir(primary.dir()).arg(primary.dir().join("redis.conf"));
        command.args(["--bind", "127.0.0.1", "--port", &primary.port().to_string()]);
        command.args(["--save", "", "--repl-diskless-sync-delay", "0"]).stdout(Stdio::null());
        let process = Process::start(&mut command);
        eventually("Redis is back", || async { primary.try_run(&["PING"]).await.ok() }).await;
        let keys = primary.info("rdb_last_load_keys_loaded").await.parse().unwrap();
        self.restarted.insert(primary.port(), process);
        self.heal(round).await;
        keys
    }

    async fn heal(&mut self, round: u64) {
        match &mut self.group {
            Group::Single(_) => {}
            Group::Sentinel(group) => group.heal().await,
            Group::Cluster(cluster) => cluster.heal().await,
        }
        if let Some(replica) = self.replica(round) {
            replica.caught_up_with(self.primary(round)).await;
        }
        // A node that was restarted has lost the setting.
        self.allow_failover(false).await;
    }

    /// On a busy machine a live primary could be taken for dead. It would go on taking writes after
    /// it was replaced, which is a stated limit of the journal.
    async fn allow_failover(&mut self, is_allowed: bool) {
        let time = if is_allowed { "1500" } else { "60000" };
        match &mut self.group {
            Group::Single(_) => {}
            Group::Sentinel(group) => {
                for sentinel in group.sentinels() {
                    let setting = "down-after-milliseconds";
                    sentinel.run(&["SENTINEL", "SET", Sentinel::NAME, setting, time]).await;
                }
            }
            Group::Cluster(cluster) => {
                for node in cluster.nodes() {
                    // One node can be down.
                    let _ = node.try_run(&["CONFIG", "SET", "cluster-node-timeout", time]).await;
                }
            }
        }
    }
}

fn shard(round: u64) -> usize {
    (round % SHARDS) as usize
}

/// Asks the server for its process id, since its handle does not know of a restart.
async fn kill(server: &Redis) {
    let id: u32 = server.info("process_id").await.parse().unwrap();
    let status = Command::new("sh").args(["-c", &format!("kill -KILL {id}")]).status().unwrap();
    assert!(status.success(), "Redis was not killed");
    let is_gone = || async { TcpStream::connect(("127.0.0.1", server.port())).await.err() };
    eventually("Redis has gone", is_gone).await;
}
