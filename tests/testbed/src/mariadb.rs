//! A throwaway MariaDB or MySQL server.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use sqlx::MySqlConnection;

use crate::free_port;
use crate::sql_server::SqlServer;

/// A MariaDB server on loopback, with its default durability. It ends with this value or with
/// the program. `TESTBED_MYSQLD` names another binary, which may be MySQL's.
#[derive(Debug)]
pub struct MariaDb {
    server: SqlServer,
    program: PathBuf,
    is_mysql: bool,
    has_accounts: bool,
    options: Vec<String>,
    port: u16,
}

impl MariaDb {
    /// Starts a server with one empty database.
    pub async fn start() -> Self {
        Self::create(false, &[]).await
    }

    /// As [`start`](Self::start), but users can be created, and their privileges count.
    pub async fn start_with_accounts() -> Self {
        Self::create(true, &[]).await
    }

    /// As [`start_with_accounts`](Self::start_with_accounts), with more command-line options.
    pub async fn start_with_options(options: &[&str]) -> Self {
        Self::create(true, options).await
    }

    async fn create(has_accounts: bool, options: &[&str]) -> Self {
        let program = program();
        let version = Command::new(&program).arg("--version").output().unwrap_or_else(|error| {
            panic!("cannot start {program:?}; scripts/test installs it: {error}")
        });
        let is_mysql = !String::from_utf8_lossy(&version.stdout).contains("MariaDB");
        let (server, has_accounts) = (SqlServer::new("KILL"), has_accounts || is_mysql);
        let options = options.iter().map(ToString::to_string).collect();
        let mut this = Self { server, program, is_mysql, has_accounts, options, port: 0 };
        std::fs::create_dir(this.server.directory().join("data")).expect("a data directory");
        if is_mysql {
            let mut initialize = this.command();
            initialize.arg("--initialize-insecure");
            this.server.prepare(initialize).await;
        } else if has_accounts {
            let mut install = Command::new("mariadb-install-db");
            install.args(["--no-defaults", "--skip-test-db", "--skip-name-resolve"]);
            install.arg(format!("--datadir={}/data", this.server.directory().display()));
            // A server that starts deletes the temporary tables of any other that shares this.
            install.arg(format!("--tmpdir={}", this.server.directory().display()));
            install.arg("--auth-root-authentication-method=normal");
            this.server.prepare(install).await;
        }
        this.port = free_port();
        this.restart().await;
        if !has_accounts {
            // Until its first clean stop, MariaDB's new files do not survive a kill.
            this.server.stop().await;
            this.restart().await;
        }
        this.fresh_database().await;
        this
    }

    /// The URL of its first database.
    pub fn url(&self) -> String {
        self.url_of("test_0")
    }

    /// Its port, which a restart keeps.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Creates another empty database, and gives its URL.
    pub async fn fresh_database(&self) -> String {
        self.url_of(&self.server.create_database::<MySqlConnection>(&self.url_of("")).await)
    }

    /// Ends it as `kill -9` does.
    pub fn kill(&self) {
        drop(self.server.take_process());
    }

    /// Kills it if it is running, starts it on the same files, and waits for its recovery.
    pub async fn restart(&self) {
        self.kill();
        let mut command = self.command();
        command.args(["--bind-address=127.0.0.1", "--skip-name-resolve", "--max-connections=500"]);
        command.arg(format!("--port={}", self.port)).args(&self.options);
        if self.is_mysql {
            let accounts = self.server.directory().join("accounts.sql");
            let sql = "CREATE USER IF NOT EXISTS root@'%';\nGRANT ALL ON *.* TO root@'%' WITH GRANT OPTION;\n";
            std::fs::write(&accounts, sql).expect("the directory is writable");
            command.args(["--mysqlx=OFF", "--loose-mysql-native-password=ON"]);
            command.arg(format!("--init-file={}", accounts.display()));
        } else if !self.has_accounts {
            // Without accounts MariaDB starts on an empty directory, which saves seconds.
            command.arg("--skip-grant-tables");
        }
        self.server.launch::<MySqlConnection>(command, &self.url_of("")).await;
    }

    fn url_of(&self, database: &str) -> String {
        format!("mysql://root@127.0.0.1:{}/{database}", self.port)
    }

    fn command(&self) -> Command {
        let directory = self.server.directory().display();
        let mut command = Command::new(&self.program);
        // `--user` lets root run it, and is ignored for anyone else.
        command.args(["--no-defaults", "--user=root"]).args([
            format!("--datadir={directory}/data"),
            format!("--tmpdir={directory}"),
            format!("--socket={directory}/socket"),
            format!("--pid-file={directory}/pid"),
        ]);
        command
    }
}

fn program() -> PathBuf {
    // Debian's place for it is not on an ordinary user's PATH.
    let debian = Path::new("/usr/sbin/mariadbd");
    match env::var_os("TESTBED_MYSQLD") {
        Some(program) => program.into(),
        None if debian.exists() => debian.into(),
        None => "mariadbd".into(),
    }
}
