//! The scenarios on MariaDB.

use tokio::sync::OnceCell;

type Db = sqlx::MySql;
type SqlStore = tower_once::store::MySqlStore;

macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        mod test {
            crate::tests!(#[ignore = "needs mariadbd"] $($name),*);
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
    static SERVER: OnceCell<testbed::MariaDb> = OnceCell::const_new();
    (SERVER.get_or_init(testbed::MariaDb::start).await.fresh_database().await, None)
}
