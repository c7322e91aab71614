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

#[path = "crashes.rs"]
mod crashes;
#[path = "database.rs"]
mod database;
#[path = "deferred.rs"]
mod deferred;
#[path = "endings.rs"]
mod endings;
#[path = "ledger.rs"]
mod ledger;
#[path = "network.rs"]
mod network;
#[path = "row_locks.rs"]
mod row_locks;
#[path = "scans.rs"]
mod scans;
#[path = "sharing.rs"]
mod sharing;
#[path = "stores.rs"]
mod stores;

/// The URL of an empty database, and whatever must be kept for it to last.
async fn fresh_database() -> (String, Option<tempfile::TempDir>) {
    static SERVER: OnceCell<Server> = OnceCell::const_new();
    (SERVER.get_or_init(Server::start).await.fresh_database().await, None)
}

/// Any error aborts the transaction, after which `COMMIT` rolls back and reports no error.
async fn break_the_transaction(connection: &mut PgConnection, _other: &Pool<Db>) {
    connection.execute("INSERT INTO counters VALUES (1, 0)").await.unwrap_err();
}
