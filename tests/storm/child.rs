//! A server or the provider is this program again, running the same test with a setup in its
//! environment.

use std::net::Ipv4Addr;
use std::os::unix::process::parent_id;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use testbed::{Process, eventually};
use tokio::net::TcpListener;
use tokio::time::sleep;

use crate::ledger::Ledger;
use crate::{Storm, provider, server};

const VARIABLE: &str = "STORM_CHILD";
/// Where a child writes its port once it listens.
const PORT_FILE: &str = "port";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Setup {
    pub is_provider: bool,
    pub urls: Vec<String>,
    pub directory: PathBuf,
    pub provider_port: u16,
    /// How many deploys there have been.
    pub release: u64,
}

impl Setup {
    pub fn from_environment() -> Option<Self> {
        Some(serde_json::from_str(&env::var(VARIABLE).ok()?).unwrap())
    }

    pub async fn launch(&self, storm: Storm) -> (Process, u16) {
        let port_file = self.directory.join(PORT_FILE);
        fs::write(&port_file, "").unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([storm.test, "--exact", "--ignored", "--nocapture"]).stdout(Stdio::null());
        let child = Process::start(command.env(VARIABLE, serde_json::to_string(self).unwrap()));
        let port = || async { fs::read_to_string(&port_file).ok()?.parse().ok() };
        (child, eventually("the child listens", port).await)
    }

    pub async fn serve(self, storm: Storm) {
        let parent = parent_id();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        if self.is_provider {
            tokio::spawn(provider::serve(listener, Ledger::open(&self.directory)));
        } else {
            tokio::spawn(axum::serve(listener, server::app(storm, &self).await).into_future());
        }
        fs::write(self.directory.join(PORT_FILE), port.to_string()).unwrap();
        // So that it ends by itself if the storm is killed.
        while parent_id() == parent {
            sleep(Duration::from_millis(200)).await;
        }
    }
}
