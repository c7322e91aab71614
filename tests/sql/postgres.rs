//! The scenarios on PostgreSQL.

use tokio::sync::OnceCell;

type Db = sqlx::Postgres;
type SqlStore = tower_once::store::PostgresStore;

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!(#[ignore = "needs postgres"] $($name),*);
        }
    };
}

#[path = "database.rs"]
mod database;
#[path = "row_locks.rs"]
mod row_locks;
#[path = "stores.rs"]
mod stores;

/// The URL of an empty database, and whatever must be kept for it to last.
async fn fresh_database() -> (String, Option<tempfile::TempDir>) {
    static SERVER: OnceCell<testbed::Postgres> = OnceCell::const_new();
    (SERVER.get_or_init(testbed::Postgres::start).await.fresh_database().await, None)
}
