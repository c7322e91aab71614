//! What the MariaDB and PostgreSQL servers share: their files, restarts and final end.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use sqlx::{AssertSqlSafe, Connection, Executor};

use crate::{Process, eventually};

/// Remembers the last process id that it is told. When its input closes, it stops that process
/// with the signal `$1`, and removes the directory `$2`.
const JANITOR: &str = r#"
    while read -r line; do server=$line; done
    if [ -n "$server" ]; then kill "-$1" "$server"; sleep 0.5; fi
    rm -rf "$2"
"#;

/// A server and its directory. Both go when this is dropped, and also when the program ends
/// without dropping it, so tests can share one through a `static`.
#[derive(Debug)]
pub(crate) struct SqlServer {
    directory: PathBuf,
    process: Mutex<Option<Process>>,
    janitor: Mutex<Child>,
    databases: AtomicUsize,
}

impl SqlServer {
    pub(crate) fn new(stop_signal: &str) -> Self {
        let directory = tempfile::Builder::new().prefix("testbed-sql-").tempdir();
        let directory = directory.expect("a temporary directory").keep();
        let janitor = Command::new("sh")
            .args(["-c", JANITOR, "janitor", stop_signal])
            .arg(&directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of the Ctrl-C that ends the tests.
            .process_group(0)
            .spawn()
            .expect("sh runs");
        let janitor = Mutex::new(janitor);
        Self { directory, process: Mutex::default(), janitor, databases: AtomicUsize::new(0) }
    }

    pub(crate) fn directory(&self) -> &Path {
        &self.directory
    }

    /// Runs a program that prepares the data directory.
    pub(crate) async fn prepare(&self, mut command: Command) {
        let mut process = Process::start(self.logged(&mut command));
        let status = tokio::task::spawn_blocking(move || process.child().wait()).await.unwrap();
        assert!(status.unwrap().success(), "{command:?} failed:\n{}", self.log());
    }

    /// Starts the server and waits until `url` takes connections. A server that has just been
    /// killed can hold on to its port or memory for a moment, so an early exit is tried again.
    pub(crate) async fn launch<C: Connection>(&self, mut command: Command, url: &str) {
        for _ in 0..10 {
            let process = Process::start(self.logged(&mut command));
            self.tell_janitor(&process.id().to_string());
            *self.process.lock().unwrap() = Some(process);
            let is_up = eventually("the database takes connections", || async {
                if self.has_exited() {
                    return Some(false);
                }
                C::connect(url).await.ok()?.close().await.ok().map(|()| true)
            });
            if is_up.await {
                return;
            }
            self.tell_janitor("");
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        panic!("{command:?} does not start:\n{}", self.log());
    }

    /// Asks the server to stop, and waits until it has.
    pub(crate) async fn stop(&self) {
        let Some(mut process) = self.take_process() else { return };
        process.signal("TERM");
        tokio::task::spawn_blocking(move || process.child().wait()).await.unwrap().unwrap();
    }

    /// Takes the running process, if there is one, out of the janitor's care.
    pub(crate) fn take_process(&self) -> Option<Process> {
        self.tell_janitor("");
        self.process.lock().unwrap().take()
    }

    /// Creates an empty database through `url`, and gives its name.
    pub(crate) async fn create_database<C>(&self, url: &str) -> String
    where
        C: Connection,
        for<'c> &'c mut C: Executor<'c>,
    {
        let name = format!("test_{}", self.databases.fetch_add(1, Ordering::Relaxed));
        let mut connection = C::connect(url).await.expect("the server is up");
        let create = AssertSqlSafe(format!("CREATE DATABASE {name}"));
        connection.execute(create).await.expect("the database is created");
        connection.close().await.expect("the connection closes");
        name
    }

    fn has_exited(&self) -> bool {
        let mut process = self.process.lock().unwrap();
        process.as_mut().is_none_or(|process| process.child().try_wait().unwrap().is_some())
    }

    fn tell_janitor(&self, line: &str) {
        let mut janitor = self.janitor.lock().unwrap();
        writeln!(janitor.stdin.as_mut().unwrap(), "{line}").expect("the janitor listens");
    }

    fn logged<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let log = File::options().create(true).append(true).open(self.directory.join("log"));
        let log = log.expect("the log opens");
        command.current_dir(&self.directory).stdout(log.try_clone().unwrap()).stderr(log)
    }

    fn log(&self) -> String {
        fs::read_to_string(self.directory.join("log")).unwrap_or_default()
    }
}

impl Drop for SqlServer {
    fn drop(&mut self) {
        if let Ok(janitor) = self.janitor.get_mut() {
            // Closes its input, which sets it to work.
            let _ = janitor.wait();
        }
    }
}
