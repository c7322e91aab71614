//! The three server processes and the provider, and what is done to the servers.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;

use testbed::Process;
use tokio::time::sleep;

use crate::Storm;
use crate::child::Setup;

pub const SERVERS: usize = 3;

/// Each server's port, or zero while it is down.
pub type Ports = Arc<[AtomicU16; SERVERS]>;

pub struct Fleet {
    storm: Storm,
    pub setup: Setup,
    ports: Ports,
    /// Only a deploy ends the first, so that a leak has time to show.
    servers: Vec<Process>,
    _provider: Process,
}

impl Fleet {
    pub async fn start(storm: Storm, urls: Vec<String>, directory: &Path) -> Self {
        let setup = Setup { urls, directory: directory.to_owned(), ..Setup::default() };
        let (_provider, provider_port) =
            Setup { is_provider: true, ..setup.clone() }.launch(storm).await;
        let setup = Setup { provider_port, ..setup };
        let mut fleet = Self { storm, setup, ports: Ports::default(), servers: vec![], _provider };
        fleet.start_servers().await;
        fleet
    }

    pub fn ports(&self) -> Ports {
        Arc::clone(&self.ports)
    }

    pub async fn start_servers(&mut self) {
        for number in 0..SERVERS {
            let server = self.launch(number).await;
            self.servers.push(server);
        }
    }

    pub fn kill_servers(&mut self) {
        self.servers.clear();
    }

    pub async fn kill_one(&mut self) {
        self.replace(rand::random_range(1..SERVERS)).await;
    }

    /// Replaces the servers with this release one by one, with requests under way.
    pub async fn deploy(&mut self, release: u64) {
        self.setup.release = release;
        for number in 0..SERVERS {
            self.replace(number).await;
        }
    }

    pub async fn pause_one(&self, time: Duration) {
        let server = &self.servers[rand::random_range(0..SERVERS)];
        server.signal("STOP");
        sleep(time).await;
        server.signal("CONT");
    }

    /// Its resident memory, less the program's own pages.
    pub fn survivor_memory_kib(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.servers[0].id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        line.expect("the server is alive").trim_end_matches("kB").trim().parse().unwrap()
    }

    async fn replace(&mut self, number: usize) {
        self.ports[number].store(0, Relaxed);
        self.servers[number].kill();
        self.servers[number] = self.launch(number).await;
    }

    async fn launch(&self, number: usize) -> Process {
        let (server, port) = self.setup.launch(self.storm).await;
        self.ports[number].store(port, Relaxed);
        server
    }
}
