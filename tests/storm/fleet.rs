//! The three server processes, and what is done to them.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::Duration;
use std::{env, fs};

use testbed::{Process, eventually};
use tokio::time::sleep;

use crate::server::Setup;

pub const SERVERS: usize = 3;

/// Each server's port, or zero while it is down.
pub type Ports = Arc<[AtomicU16; SERVERS]>;

pub struct Fleet {
    test: &'static str,
    urls: Vec<String>,
    directory: PathBuf,
    ports: Ports,
    /// The first is never killed, so that a leak has the whole run to show.
    servers: Vec<Process>,
}

impl Fleet {
    pub async fn start(test: &'static str, urls: Vec<String>, directory: &Path) -> Self {
        let directory = directory.to_owned();
        let mut fleet = Self { test, urls, directory, ports: Ports::default(), servers: vec![] };
        for number in 0..SERVERS {
            let server = fleet.launch(number).await;
            fleet.servers.push(server);
        }
        fleet
    }

    pub fn ports(&self) -> Ports {
        Arc::clone(&self.ports)
    }

    pub async fn kill_one(&mut self) {
        let number = rand::random_range(1..SERVERS);
        self.ports[number].store(0, Relaxed);
        self.servers[number].kill();
        self.servers[number] = self.launch(number).await;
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

    async fn launch(&self, number: usize) -> Process {
        let setup = Setup { urls: self.urls.clone(), port_file: self.directory.join("port") };
        fs::write(&setup.port_file, "").unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([self.test, "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
        setup.pass_to(&mut command);
        let server = Process::start(&mut command);
        let port = || async { fs::read_to_string(&setup.port_file).ok()?.parse().ok() };
        self.ports[number].store(eventually("the server listens", port).await, Relaxed);
        server
    }
}
