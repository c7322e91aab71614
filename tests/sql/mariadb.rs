//! The scenarios on MariaDB.

use sqlx::{Executor, MySqlConnection, Pool};
use tokio::sync::OnceCell;

type Db = sqlx::MySql;
type OtherDb = sqlx::Postgres;
type Server = testbed::MariaDb;
type SqlStore = tower_once::store::MySqlStore;

/// Text in the statement that opens a transaction.
const BEGIN: &str = "START TRANSACTION";
/// Snapshot isolation is MariaDB's default from 11.6.
const UNUSUAL_SESSION: &str = "SET time_zone = '+09:00' /*M!, innodb_snapshot_isolation = ON */";
/// MySQL's own default needs TLS, or a feature of sqlx that the tests do without.
const PASSWORD_IS: &str = "IDENTIFIED /*!80000 WITH mysql_native_password */ BY";
const DEMOTE: &[&str] = &["SET GLOBAL read_only = 1"];
/// The round trips of a claim: the reset of the connection, a read and an insert.
const CLAIM_TRIPS: usize = 3;
/// Ways to leave a pooled connection with something open.
const LEFT_OPEN: &[&str] = &[
    "BEGIN",
    "BEGIN; INSERT INTO bookings VALUES ('abandoned')",
    "START TRANSACTION READ ONLY",
    "SET completion_type = CHAIN; BEGIN; COMMIT",
    "SET autocommit = 0; INSERT INTO bookings VALUES ('abandoned')",
];
/// The begin, the marker, the completion, the commit, and the empty rollback that sqlx needs.
const TRANSACTION_TRIPS: usize = 5;

/// Ways to begin a transaction at a strict isolation level.
const STRICT_BEGINS: &[&str] = &[
    "SET @unused = 0 /*M!, innodb_snapshot_isolation = ON */; START TRANSACTION WITH CONSISTENT SNAPSHOT",
    "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; START TRANSACTION",
];

const BEFORE_EARLY_ENDS: &str =
    "CREATE PROCEDURE books() BEGIN INSERT INTO bookings VALUES ('called'); COMMIT; END";
/// A handler's statements, and the rows that they leave.
const EARLY_ENDS: &[(&str, i64)] = &[
    ("CALL books()", 1),
    ("book; COMMIT", 1),
    ("book; COMMIT; book", 1),
    ("book; COMMIT AND CHAIN; book", 1),
    ("book; COMMIT AND CHAIN; not SQL", 1),
    ("book; COMMIT RELEASE", 1),
    ("book; BEGIN", 1),
    ("book; START TRANSACTION READ WRITE; book", 1),
    ("book; CREATE TABLE IF NOT EXISTS more (id INT)", 1),
    ("book; TRUNCATE bookings", 1),
    ("book; ANALYZE TABLE bookings", 1),
    ("book; LOCK TABLES bookings READ", 1),
    ("book; SET autocommit = 1", 1),
    ("book; SET SESSION TRANSACTION READ WRITE; SET autocommit = 1; book", 2),
    ("book; ROLLBACK", 0),
    ("ROLLBACK; book; BEGIN; book; COMMIT", 0),
    ("ROLLBACK AND CHAIN; book; COMMIT", 1),
    ("ROLLBACK; START TRANSACTION READ WRITE; book; COMMIT", 1),
    ("ROLLBACK; SET SESSION TRANSACTION READ WRITE; book; COMMIT", 1),
    ("ROLLBACK; SET SESSION TRANSACTION READ WRITE; SET autocommit = 1; book", 1),
];

fn bytes(bytes: &[u8]) -> String {
    format!("x'{}'", hex::encode(bytes))
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!(#[ignore = "needs mariadbd"] $($name),*);
        }
    };
}

#[path = "accounts.rs"]
mod accounts;
#[path = "completions.rs"]
mod completions;
#[path = "completions_on_servers.rs"]
mod completions_on_servers;
#[path = "crashes.rs"]
mod crashes;
#[path = "database.rs"]
mod database;
#[path = "early_ends.rs"]
mod early_ends;
#[path = "endings.rs"]
mod endings;
#[path = "executor.rs"]
mod executor;
#[path = "ledger.rs"]
mod ledger;
#[path = "locked_commits.rs"]
mod locked_commits;
#[path = "mistakes.rs"]
mod mistakes;
#[path = "mysql_sessions.rs"]
mod mysql_sessions;
#[path = "network.rs"]
mod network;
#[path = "pooled_connections.rs"]
mod pooled_connections;
#[path = "protocols.rs"]
mod protocols;
#[path = "replicas.rs"]
mod replicas;
#[path = "row_locks.rs"]
mod row_locks;
#[path = "scans.rs"]
mod scans;
#[path = "sharing.rs"]
mod sharing;
#[path = "step_commits.rs"]
mod step_commits;
#[path = "stores.rs"]
mod stores;
#[path = "traffic.rs"]
mod traffic;

/// The URL of an empty database, and whatever must be kept for it to last.
async fn fresh_database() -> (String, Option<tempfile::TempDir>) {
    static SERVER: OnceCell<Server> = OnceCell::const_new();
    (SERVER.get_or_init(Server::start).await.fresh_database().await, None)
}

/// Whether a statement can tell that it is outside a transaction, which MySQL's cannot.
async fn detects_transactions(database: &database::Database) -> bool {
    database.count("DUAL WHERE VERSION() LIKE '%MariaDB%'").await == 1
}

/// Makes the transaction the victim of a deadlock, which the server rolls back and forgets.
async fn break_the_transaction(connection: &mut MySqlConnection, other: &Pool<Db>) {
    const FIRST: &str = "UPDATE counters SET total = 1 WHERE id = 1";
    const SECOND: &str = "UPDATE counters SET total = 1 WHERE id = 2";
    // The victim is the one that has written less.
    let mut rival = other.begin().await.unwrap();
    for id in 3..50 {
        let insert = sqlx::query("INSERT INTO counters VALUES (?, 0)").bind(id);
        rival.execute(insert).await.unwrap();
    }
    rival.execute(SECOND).await.unwrap();
    connection.execute(FIRST).await.unwrap();
    let (won, lost) = tokio::join!(rival.execute(FIRST), connection.execute(SECOND));
    won.unwrap();
    assert!(lost.unwrap_err().to_string().contains("1213"));
    rival.rollback().await.unwrap();
}
