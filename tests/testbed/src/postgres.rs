//! A throwaway PostgreSQL server.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sqlx::PgConnection;

use crate::free_port;
use crate::sql_server::SqlServer;

/// PostgreSQL refuses to run as root, so root runs it as `nobody`.
const NOBODY: u32 = 65534;

/// A PostgreSQL server on loopback, with its default durability. It ends with this value or with
/// the program. `TESTBED_POSTGRES` names another `postgres` binary, with `initdb` beside it.
#[derive(Debug)]
pub struct Postgres {
    server: SqlServer,
    program: PathBuf,
    is_root: bool,
    port: u16,
}

impl Postgres {
    /// Starts a server with one empty database.
    pub async fn start() -> Self {
        Self::create(false).await
    }

    /// As [`start`](Self::start), but each user that is created later needs a password.
    pub async fn start_with_accounts() -> Self {
        Self::create(true).await
    }

    async fn create(has_accounts: bool) -> Self {
        // Unlike KILL, QUIT lets it free its shared memory.
        let server = SqlServer::new("QUIT");
        let is_root = fs::metadata(server.directory()).expect("the directory exists").uid() == 0;
        if is_root {
            chown(server.directory(), Some(NOBODY), Some(NOBODY)).expect("root can chown");
        }
        let mut this = Self { server, program: program(), is_root, port: 0 };
        let mut initdb = this.command(&this.program.with_file_name("initdb"));
        initdb.args(["--username=postgres", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"]);
        this.server.prepare(initdb).await;
        if has_accounts {
            let rules =
                "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 password\n";
            let file = this.server.directory().join("data/pg_hba.conf");
            fs::write(file, rules).expect("the directory is writable");
        }
        this.port = free_port();
        this.restart().await;
        this
    }

    /// The URL of its first database.
    pub fn url(&self) -> String {
        self.url_of("postgres")
    }

    /// Its port, which a restart keeps.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Creates another empty database, and gives its URL.
    pub async fn fresh_database(&self) -> String {
        self.url_of(&self.server.create_database::<PgConnection>(&self.url()).await)
    }

    /// Ends it and all its workers as `kill -9` does.
    pub fn kill(&self) {
        let Some(postmaster) = self.server.take_process() else { return };
        // Stopped, it starts no new worker, and the ids of its workers cannot be reused.
        postmaster.signal("STOP");
        let workers = children_of(postmaster.id()).join(" ");
        Command::new("sh").args(["-c", &format!("kill -KILL {workers}")]).status().expect("sh");
    }

    /// Kills it if it is running, starts it on the same files, and waits for its recovery.
    pub async fn restart(&self) {
        self.kill();
        let mut command = self.command(&self.program);
        command.args(["-h", "127.0.0.1", "-p", &self.port.to_string(), "-k", "", "-N", "300"]);
        // So that a kill leaves nothing outside its directory.
        command.args(["-c", "dynamic_shared_memory_type=mmap"]);
        self.server.launch::<PgConnection>(command, &self.url()).await;
    }

    fn url_of(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}", self.port)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.arg("-D").arg(self.server.directory().join("data"));
        if self.is_root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

fn children_of(parent: u32) -> Vec<String> {
    let listed = Command::new("pgrep").args(["-P", &parent.to_string()]).output();
    let listed = listed.expect("pgrep runs; it is in the package procps").stdout;
    String::from_utf8_lossy(&listed).lines().map(str::to_owned).collect()
}

/// Debian keeps each version in a directory of its own, off the PATH.
fn program() -> PathBuf {
    let debian = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        versions.map(|version| version.path().join("bin/postgres")).filter(|p| p.exists()).max()
    };
    env::var_os("TESTBED_POSTGRES").map(PathBuf::from).or_else(debian).unwrap_or("postgres".into())
}
