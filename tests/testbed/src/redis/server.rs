//! One Redis process.

use std::hash::{BuildHasher, RandomState};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use redis::{AsyncConnectionConfig, Value};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::Monitor;
use crate::{Process, eventually};

/// A Redis server that keeps nothing on disk unless told to, and ends with its handle.
///
/// The program is `redis-server`, or the one that the variable `REDIS_SERVER` names.
#[derive(Debug)]
pub struct Redis {
    process: Process,
    port: u16,
    args: Vec<String>,
    dir: TempDir,
}

impl Redis {
    /// Starts a server with the default settings.
    pub async fn start() -> Self {
        Self::start_with(&[]).await
    }

    /// Starts a server with more arguments, such as `["--maxmemory", "2mb"]`.
    pub async fn start_with(args: &[&str]) -> Self {
        Self::start_from("", args).await
    }

    /// Starts a server from the text of a configuration file, and more arguments.
    pub async fn start_from(config: &str, args: &[&str]) -> Self {
        let args: Vec<_> = args.iter().map(ToString::to_string).collect();
        let mut log = String::new();
        // Another test can take the port first.
        for _ in 0..5 {
            let dir = TempDir::new().expect("a temporary folder can be made");
            fs::write(dir.path().join("redis.conf"), config).expect("the folder is writable");
            let port = lasting_port();
            match launch(dir.path(), port, &args).await {
                Ok(process) => return Self { process, port, args, dir },
                Err(output) => log = output,
            }
        }
        panic!("Redis did not start:\n{log}");
    }

    /// Starts a replica of this server, and waits until it confirms writes.
    pub async fn replica(&self) -> Self {
        let replica = Self::start_with(&["--replicaof", "127.0.0.1", &self.port.to_string()]).await;
        replica.caught_up_with(self).await;
        replica
    }

    /// Waits until this server replicates `primary`, and has confirmed all that it holds.
    pub async fn caught_up_with(&self, primary: &Self) {
        // The stream of writes starts only after a replica's first report, so send one through it.
        primary.run(&["PUBLISH", "testbed", "sync"]).await;
        let target = primary.info("master_repl_offset").await.parse::<u64>().expect("a number");
        let entry = format!("port={},state=online,offset=", self.port);
        eventually("the replica has caught up", || async {
            primary.run(&["PUBLISH", "testbed", "sync"]).await;
            let report = primary.run(&["INFO", "replication"]).await;
            let offset = report.split_once(&entry)?.1.split(',').next()?.parse::<u64>().ok()?;
            let applied = self.info("slave_repl_offset").await.parse::<u64>().ok()?;
            (offset > target && applied > offset).then_some(())
        })
        .await;
    }

    /// Stops sending writes to its replicas, which fall behind until it restarts.
    pub async fn cut_off_replicas(&self) {
        self.run(&["ACL", "SETUSER", "default", "-psync", "-sync"]).await;
        self.run(&["CLIENT", "KILL", "TYPE", "replica"]).await;
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Its working folder.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Ends it as `kill -9` does.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Kills it if it runs, and starts it again on the same port and folder.
    pub async fn restart(&mut self) {
        self.kill();
        let launched = launch(self.dir.path(), self.port, &self.args).await;
        self.process = launched.unwrap_or_else(|log| panic!("Redis did not restart:\n{log}"));
    }

    /// Stops the process, so that it keeps its connections and answers nothing.
    pub fn freeze(&self) {
        self.process.signal("STOP");
    }

    /// Lets a frozen server go on.
    pub fn thaw(&self) {
        self.process.signal("CONT");
    }

    /// Runs a command on a new connection, and panics on an error.
    pub async fn run(&self, command: &[&str]) -> String {
        self.try_run(command).await.unwrap_or_else(|error| panic!("{command:?} failed: {error}"))
    }

    /// Runs a command on a new connection. The reply is text: empty for nil, and one line for
    /// each element of an array.
    pub async fn try_run(&self, command: &[&str]) -> Result<String, String> {
        run(self.port, command).await
    }

    /// One field of `INFO`, or nothing if it is not there.
    pub async fn info(&self, field: &str) -> String {
        let report = self.run(&["INFO", "all"]).await;
        let value = report.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.unwrap_or_default().to_owned()
    }

    /// How many records it holds in database 0. The stores' canary keys are not records.
    pub async fn records(&self) -> usize {
        let pattern = format!("once:{}", "[0-9a-f]".repeat(64));
        self.run(&["KEYS", &pattern]).await.lines().count()
    }

    /// Waits until it says that it has been up for longer than `time`.
    pub async fn is_older_than(&self, time: Duration) {
        eventually("the server is old enough", || async {
            let uptime = self.info("uptime_in_seconds").await.parse::<u64>().expect("a number");
            (uptime > time.as_secs()).then_some(())
        })
        .await;
    }

    /// Starts to record the commands that clients send.
    pub async fn monitor(&self) -> Monitor {
        Monitor::start(self.port).await
    }
}

/// A free port below the range that outgoing connections use, so that it stays free while its
/// server is down. The port 10,000 above it, which a cluster's node needs, is free too.
pub(super) fn lasting_port() -> u16 {
    let is_free = |port: u16| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    (0..1000)
        .map(|attempt| 12_000 + (RandomState::new().hash_one(attempt) % 10_000) as u16)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .expect("loopback has a free port")
}

/// Gives the server once its log says that it listens, or the log if it ends first.
async fn launch(dir: &Path, port: u16, args: &[String]) -> Result<Process, String> {
    let log_path = dir.join("redis.log");
    let log = fs::File::create(&log_path).expect("the folder is writable");
    let mut command = Command::new(env::var_os("REDIS_SERVER").unwrap_or("redis-server".into()));
    command.current_dir(dir).arg(dir.join("redis.conf"));
    command.args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
    if !args.iter().any(|arg| arg == "--sentinel") {
        command.args(["--save", "", "--repl-diskless-sync-delay", "0"]);
    }
    command.args(args).stderr(log.try_clone().expect("the log is open")).stdout(Stdio::from(log));
    let mut process = Process::start(&mut command);
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        let has_ended = !matches!(process.child().try_wait(), Ok(None));
        let log = fs::read_to_string(&log_path).unwrap_or_default();
        if has_ended || Instant::now() > deadline {
            return Err(log);
        }
        if log.contains("Ready to accept connections") || log.contains("+monitor") {
            return Ok(process);
        }
        sleep(Duration::from_millis(5)).await;
    }
}

pub(super) async fn run(port: u16, command: &[&str]) -> Result<String, String> {
    let patience = Some(Duration::from_secs(30));
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(patience)
        .set_response_timeout(patience);
    let reply = async {
        let client = redis::Client::open(("127.0.0.1", port))?;
        let mut connection = client.get_multiplexed_async_connection_with_config(&config).await?;
        redis::Cmd::new().arg(command).query_async::<Value>(&mut connection).await
    };
    reply.await.map(text).map_err(|error| error.to_string())
}

fn text(reply: Value) -> String {
    match reply {
        Value::Nil => String::new(),
        Value::Okay => "OK".to_owned(),
        Value::Int(number) => number.to_string(),
        Value::SimpleString(text) => text,
        Value::BulkString(bytes) => String::from_utf8_lossy(&bytes).into_owned(),
        Value::Array(items) => items.into_iter().map(text).collect::<Vec<_>>().join("\n"),
        other => format!("{other:?}"),
    }
}
