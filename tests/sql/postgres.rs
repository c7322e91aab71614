//! The scenarios on PostgreSQL.

use sqlx::{Executor, PgConnection, Pool};
use tokio::sync::OnceCell;

type Db = sqlx::Postgres;
type OtherDb = sqlx::Sqlite;
type Server = testbed::Postgres;
type SqlStore = tower_once::store::PostgresStore;

/// Text in the statement that opens a transaction.
const BEGIN: &str = "BEGIN";
const UNUSUAL_SESSION: &str =
    "SET TIME ZONE 9; SET default_transaction_isolation = 'repeatable read'";
const PASSWORD_IS: &str = "PASSWORD";
const DEMOTE: &[&str] =
    &["ALTER SYSTEM SET default_transaction_read_only = on", "SELECT pg_reload_conf()"];
/// The round trips of a claim: the reset of the connection, and an insert.
const CLAIM_TRIPS: usize = 2;
/// Ways to leave a pooled connection with something open.
const LEFT_OPEN: &[&str] = &[
    "BEGIN",
    "BEGIN; INSERT INTO bookings VALUES ('abandoned')",
    "BEGIN READ ONLY",
    "BEGIN; SELECT 1 / 0",
];
/// The begin, the marker, the savepoint, the change of role, the completion and the commit.
const TRANSACTION_TRIPS: usize = 6;

/// Ways to begin a transaction at a strict isolation level.
const STRICT_BEGINS: &[&str] =
    &["BEGIN ISOLATION LEVEL REPEATABLE READ", "BEGIN ISOLATION LEVEL SERIALIZABLE"];

const BEFORE_EARLY_ENDS: &str = "CREATE PROCEDURE books() LANGUAGE plpgsql \
    AS $$ BEGIN INSERT INTO bookings VALUES ('called'); COMMIT; END $$";
/// A handler's statements, and the rows that they leave.
const EARLY_ENDS: &[(&str, i64)] = &[
    ("book; COMMIT", 1),
    ("book; END; book", 2),
    ("book; COMMIT; BEGIN; book", 1),
    ("book; COMMIT AND CHAIN; book", 1),
    ("book; COMMIT AND CHAIN; not SQL", 1),
    ("book; ROLLBACK", 0),
    ("ROLLBACK; book", 1),
    ("ROLLBACK; CALL books()", 1),
    ("ROLLBACK; BEGIN; book; COMMIT", 1),
    ("ROLLBACK; book; BEGIN; not SQL", 1),
    ("ROLLBACK AND CHAIN; book; COMMIT AND CHAIN", 1),
];

fn bytes(bytes: &[u8]) -> String {
    format!(r"'\x{}'", hex::encode(bytes))
}

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!(#[ignore = "needs postgres"] $($name),*);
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
#[path = "deferred.rs"]
mod deferred;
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
#[path = "network.rs"]
mod network;
#[path = "pgbouncer.rs"]
mod pgbouncer;
#[path = "pooled_connections.rs"]
mod pooled_connections;
#[path = "postgres_planner.rs"]
mod postgres_planner;
#[path = "protocols.rs"]
mod protocols;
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
#[path = "tenants.rs"]
mod tenants;
#[path = "traffic.rs"]
mod traffic;

/// The URL of an empty database, and whatever must be kept for it to last.
async fn fresh_database() -> (String, Option<tempfile::TempDir>) {
    static SERVER: OnceCell<Server> = OnceCell::const_new();
    (SERVER.get_or_init(Server::start).await.fresh_database().await, None)
}

/// Whether a statement can tell that it is outside a transaction.
async fn detects_transactions(_: &database::Database) -> bool {
    true
}

/// Any error aborts the transaction, after which `COMMIT` rolls back and reports no error.
async fn break_the_transaction(connection: &mut PgConnection, _other: &Pool<Db>) {
    connection.execute("INSERT INTO counters VALUES (1, 0)").await.unwrap_err();
}
