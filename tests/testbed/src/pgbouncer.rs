//! A throwaway PgBouncer.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use sqlx::PgConnection;

use crate::free_port;
use crate::sql_server::SqlServer;

/// PgBouncer in transaction mode on loopback, before one database. It ends with this value or with
/// the program.
#[derive(Debug)]
pub struct PgBouncer {
    _server: SqlServer,
    url: String,
}

impl PgBouncer {
    /// Starts it before the database at `url`, which comes from [`Postgres`](crate::Postgres).
    pub async fn before(url: &str) -> Self {
        let (address, database) = url.rsplit_once('/').expect("the URL names a database");
        let (_, server_port) = address.rsplit_once(':').expect("the URL names a port");
        let (server, port) = (SqlServer::new("KILL"), free_port());
        // Its servers take turns, so that a client that counts on keeping one fails at once.
        let settings = format!(
            "[databases]\n{database} = host=127.0.0.1 port={server_port} user=postgres\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n\
             auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n\
             ignore_startup_parameters = extra_float_digits\n"
        );
        let file = server.directory().join("pgbouncer.ini");
        fs::write(&file, settings).expect("the directory is writable");

        // Debian's place for it is not on an ordinary user's PATH.
        let debian = "/usr/sbin/pgbouncer";
        let mut command =
            Command::new(if Path::new(debian).exists() { debian } else { "pgbouncer" });
        if fs::metadata(&file).expect("the file exists").uid() == 0 {
            // It refuses to run as root.
            command.args(["--user", "nobody"]);
        }
        command.arg(file);
        let url = format!("postgres://postgres@127.0.0.1:{port}/{database}");
        server.launch::<PgConnection>(command, &url).await;
        Self { _server: server, url }
    }

    /// The database's URL, by way of PgBouncer.
    pub fn url(&self) -> String {
        self.url.clone()
    }
}
