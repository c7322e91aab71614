//! A primary, its replicas, and the Sentinels that watch them.

use std::fs::OpenOptions;
use std::io::Write;
use std::time::Duration;

use tokio::time::sleep;

use super::Redis;
use crate::eventually;

/// How long a replaced primary goes on taking writes once every Sentinel has left it. Sentinel
/// itself would leave it so for ten seconds.
const SPLIT: Duration = Duration::from_millis(300);

/// A group that can fail over any number of times, and ends with its handle.
#[derive(Debug)]
pub struct Sentinel {
    servers: Vec<Redis>,
    sentinels: Vec<Redis>,
    primary: usize,
    dead: Option<usize>,
}

impl Sentinel {
    /// The name under which the Sentinels know the primary.
    pub const NAME: &str = "Orders";

    /// Starts a primary, one replica and three Sentinels.
    pub async fn start() -> Self {
        Self::start_with(1, 3).await
    }

    /// Starts a primary with this many replicas and Sentinels.
    pub async fn start_with(replicas: usize, sentinels: usize) -> Self {
        let mut servers = vec![Redis::start().await];
        let port = servers[0].port();
        for _ in 0..replicas {
            // Not as an argument, which would outlast a restart in another role.
            let replica = Redis::start_from(&format!("replicaof 127.0.0.1 {port}\n"), &[]).await;
            replica.caught_up_with(&servers[0]).await;
            servers.push(replica);
        }
        let mut group = Self { servers, sentinels: Vec::new(), primary: 0, dead: None };
        for _ in 0..sentinels {
            group.sentinels.push(Self::watcher(port, sentinels / 2 + 1, "").await);
        }
        group.is_whole().await;
        group
    }

    /// Starts one Sentinel that watches this port, with more lines of configuration.
    pub async fn watcher(port: u16, quorum: usize, config: &str) -> Redis {
        let name = Self::NAME;
        let config = format!(
            "sentinel monitor {name} 127.0.0.1 {port} {quorum}\n\
             sentinel down-after-milliseconds {name} 1500\n\
             sentinel failover-timeout {name} 4000\n{config}\n"
        );
        Redis::start_from(&config, &["--sentinel"]).await
    }

    /// The Sentinels' URLs.
    pub fn urls(&self) -> Vec<String> {
        self.sentinels.iter().map(Redis::url).collect()
    }

    /// The server that was promoted last.
    pub fn primary(&self) -> &Redis {
        &self.servers[self.primary]
    }

    /// The primary and its replicas, in an order that never changes.
    pub fn servers(&self) -> &[Redis] {
        &self.servers
    }

    /// The Sentinels. The last one leads planned failovers.
    pub fn sentinels(&mut self) -> &mut [Redis] {
        &mut self.sentinels
    }

    /// Makes a planned failover, and returns when the group is whole again.
    pub async fn fail_over(&mut self) {
        self.promote().await;
        self.heal().await;
    }

    /// Kills the primary, and returns when it is back as a replica and the group is whole again.
    pub async fn kill_primary(&mut self) {
        self.crash().await;
        self.heal().await;
    }

    /// Starts a planned failover, and returns at the promotion. The old primary still takes writes.
    pub async fn promote(&mut self) {
        let leader = self.sentinels.last().expect("the group has a Sentinel");
        let order = || async { leader.try_run(&["SENTINEL", "FAILOVER", Self::NAME]).await.ok() };
        eventually("Sentinel starts a failover", order).await;
        self.primary = self.successor().await;
    }

    /// Kills the primary, and returns at the promotion.
    pub async fn crash(&mut self) {
        self.servers[self.primary].kill();
        self.dead = Some(self.primary);
        self.primary = self.successor().await;
    }

    /// Makes the old primary a replica, and waits until the group can fail over again.
    pub async fn heal(&mut self) {
        self.all_name_the_primary().await;
        let port = self.primary().port().to_string();
        if let Some(dead) = self.dead.take() {
            let path = self.servers[dead].dir().join("redis.conf");
            let mut config = OpenOptions::new().append(true).open(path).expect("it has a file");
            writeln!(config, "\nreplicaof 127.0.0.1 {port}").expect("the file is writable");
            self.servers[dead].restart().await;
        } else {
            sleep(SPLIT).await;
        }
        for replica in self.replicas() {
            // Sentinel can close this connection, so the order is repeated until it is taken.
            let order = || async { replica.try_run(&["REPLICAOF", "127.0.0.1", &port]).await.ok() };
            eventually("the server becomes a replica", order).await;
            replica.caught_up_with(self.primary()).await;
        }
        self.is_whole().await;
    }

    fn replicas(&self) -> impl Iterator<Item = &Redis> {
        self.servers.iter().filter(|server| server.port() != self.primary().port())
    }

    async fn successor(&self) -> usize {
        eventually("a replica is promoted", || async {
            for (index, server) in self.servers.iter().enumerate() {
                let role = server.try_run(&["ROLE"]).await.unwrap_or_default();
                if index != self.primary && role.starts_with("master") {
                    return Some(index);
                }
            }
            None
        })
        .await
    }

    async fn all_name_the_primary(&self) {
        let port = self.primary().port().to_string();
        for sentinel in &self.sentinels {
            eventually("the Sentinel has finished the failover", || async {
                let record = sentinel.run(&["SENTINEL", "MASTER", Self::NAME]).await;
                let is_settled = values(&record, "flags").eq(["master"]);
                (is_settled && values(&record, "port").eq([port.as_str()])).then_some(())
            })
            .await;
        }
    }

    async fn is_whole(&self) {
        let peers = (self.sentinels.len() - 1).to_string();
        for sentinel in &self.sentinels {
            eventually("the Sentinel sees the whole group", || async {
                let record = sentinel.run(&["SENTINEL", "MASTER", Self::NAME]).await;
                let replicas = sentinel.run(&["SENTINEL", "REPLICAS", Self::NAME]).await;
                let healthy = values(&replicas, "flags").filter(|&flags| flags == "slave").count();
                let knows_peers = values(&record, "num-other-sentinels").eq([peers.as_str()]);
                (knows_peers && healthy == self.servers.len() - 1).then_some(())
            })
            .await;
        }
    }
}

/// The values of a field, in a reply with names and values on alternate lines.
fn values<'a>(reply: &'a str, field: &'a str) -> impl Iterator<Item = &'a str> {
    let pairs = reply.lines().zip(reply.lines().skip(1));
    pairs.filter(move |(name, _)| *name == field).map(|(_, value)| value)
}
