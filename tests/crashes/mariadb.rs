//! The crashes on MariaDB.

#[path = "server.rs"]
mod server;
#[path = "transactions.rs"]
mod transactions;

type Db = sqlx::MySql;
type OtherDb = sqlx::Postgres;
type SqlStore = tower_once::store::MySqlStore;

/// A server lets any statement commit.
async fn allow_commits(_: &mut <Db as sqlx::Database>::Connection) {}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs mariadbd"]
async fn every_crash_ends_well() {
    let database = testbed::MariaDb::start().await;
    server::run(&database.url()).await;
}
