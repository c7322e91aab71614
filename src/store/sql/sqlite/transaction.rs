//! A handler's transaction on SQLite.
//!
//! Some errors roll the transaction back, after which each write would commit by itself. So a hook
//! vetoes every commit but the layer's, and only a handler that replaces it can publish the marker.

use sqlx::error::DatabaseError;
use sqlx::{Database, Executor, SqlStr, Sqlite, SqliteConnection};
use sqlx_core::transaction::TransactionManager;

use crate::store::Write;
use crate::store::sql::driver::Driver;
use crate::store::sql::transacting::{Held, Transacting, Uncommitted, Undone};

type Manager = <Sqlite as Database>::TransactionManager;

/// A deferred transaction that reads and then writes fails without waiting for the lock.
const BEGIN: &str = "BEGIN IMMEDIATE; SAVEPOINT tower_once";
/// Fails if the transaction has ended.
const RELEASE: SqlStr = SqlStr::from_static("RELEASE tower_once");

impl Transacting for Sqlite {
    async fn begin(connection: &mut SqliteConnection, held: &Held) -> sqlx::Result<bool> {
        Manager::begin(connection, Some(SqlStr::from_static(BEGIN))).await?;
        connection.lock_handle().await?.set_commit_hook(|| false);
        if !is_in_memory(connection).await? {
            return held.mark::<Self>(connection).await;
        }
        let read = format!(r#"SELECT 1 FROM "{}" WHERE id = ?1 AND value = ?2"#, held.table);
        let read = sqlx::query(sqlx::AssertSqlSafe(read)).bind(&held.marker.id.as_bytes()[..]);
        Ok(!read.bind(&held.claimed[..]).fetch_all(connection).await?.is_empty())
    }

    async fn commit(
        connection: &mut SqliteConnection,
        held: &Held,
        done: &Write,
    ) -> Result<(), Uncommitted> {
        Self::script(connection, RELEASE).await.map_err(sqlx::Error::from)?;
        let completed = async {
            // A database in memory has no marker.
            if !held.complete::<Self>(connection, done).await?
                && !held.replace::<Self>(connection, &held.complete, &held.claimed, done).await?
            {
                return Err(sqlx::Error::RowNotFound);
            }
            connection.lock_handle().await?.remove_commit_hook();
            Ok(())
        };
        completed.await.map_err(Uncommitted::BeforeCommit)?;
        Manager::commit(connection).await.map_err(Uncommitted::AtCommit)
    }

    async fn rollback(connection: &mut SqliteConnection, _: &Held) -> sqlx::Result<Undone> {
        let is_whole = Self::script(connection, RELEASE).await.is_ok();
        Self::clear(connection).await?;
        Ok(if is_whole { Undone::Whole } else { Undone::Earlier })
    }

    async fn clear(connection: &mut SqliteConnection) -> sqlx::Result<()> {
        // Taking the handle waits for the calls that are queued, a dropped `begin` among them.
        connection.lock_handle().await?.remove_commit_hook();
        // Fails if nothing is open. Either way, sqlx's own rollback then sets its count right.
        let _ = connection.execute("ROLLBACK").await;
        for _ in 0..Self::depth(connection) {
            Manager::rollback(connection).await?;
        }
        Ok(())
    }

    fn is_deferred_refusal(error: &dyn DatabaseError) -> bool {
        error.is_foreign_key_violation()
    }
}

/// Such a database needs no marker, since a crash loses all of it. Its connections also share
/// locks on whole tables, so a marker would hold up every read.
async fn is_in_memory(connection: &mut SqliteConnection) -> sqlx::Result<bool> {
    let file = "SELECT file = '' FROM pragma_database_list WHERE name = 'main'";
    sqlx::query_scalar(file).fetch_one(connection).await
}
