//! The crashes on PostgreSQL.

#[path = "server.rs"]
mod server;
#[path = "transactions.rs"]
mod transactions;

type Db = sqlx::Postgres;
type OtherDb = sqlx::Sqlite;
type SqlStore = tower_once::store::PostgresStore;

/// A server lets any statement commit.
async fn allow_commits(_: &mut <Db as sqlx::Database>::Connection) {}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn every_crash_ends_well() {
    let database = testbed::Postgres::start().await;
    server::run(&database.url()).await;
}
