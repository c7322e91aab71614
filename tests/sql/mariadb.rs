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

#[path = "crashes.rs"]
mod crashes;
#[path = "database.rs"]
mod database;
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
