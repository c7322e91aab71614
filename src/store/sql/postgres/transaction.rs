//! A handler's transaction on PostgreSQL.
//!
//! A handler may change its role and search path. The record is completed under those that the
//! transaction began with, and the commit's deferred triggers get the handler's again.

use sqlx::error::DatabaseError;
use sqlx::{Database, PgConnection, Postgres, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::syntax::NOW;
use crate::store::Write;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::{Driver, Query, statement};
use crate::store::sql::failure::Fault;
use crate::store::sql::table::Table;
use crate::store::sql::transacting::{ENDED_BY_HAND, Held, Transacting, Uncommitted, Undone};

type Manager = <Postgres as Database>::TransactionManager;

/// Takes the role and the path that the transaction began with, since the handler's may not reach
/// the table. They were noted for that transaction alone, so in any other this gives no row.
const LEAVE_THE_HANDLERS_ROLE: SqlStr = SqlStr::from_static(
    "SELECT WHERE CASE WHEN current_setting('tower_once.role', true) <> '' THEN concat(
        set_config('tower_once.handler_role', current_setting('role'), true),
        set_config('tower_once.handler_path', current_setting('search_path'), true),
        set_config('role', current_setting('tower_once.role'), true),
        set_config('search_path', current_setting('tower_once.path'), true)) IS NOT NULL END",
);
/// It leaves an empty transaction for `tidy`.
const ROLLBACK: &str = "ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; BEGIN";

/// Writes the marker, and notes the role and the path that the transaction began with.
pub(super) fn mark(table: &Table) -> SqlStr {
    replace_and_set(
        table,
        "set_config('tower_once.role', current_setting('role'), true),
        set_config('tower_once.path', current_setting('search_path'), true)",
    )
}

/// Writes the response, and takes the handler's role and path again.
pub(super) fn complete(table: &Table) -> SqlStr {
    replace_and_set(
        table,
        "set_config('role', current_setting('tower_once.handler_role'), true),
        set_config('search_path', current_setting('tower_once.handler_path'), true)",
    )
}

fn replace_and_set(table: &Table, settings: &str) -> SqlStr {
    statement(format!(
        r#"UPDATE "{table}" SET value = $1, expires_at = {NOW} + $2 WHERE id = $3 AND value = $4
        RETURNING CASE WHEN concat({settings}) IS NOT NULL THEN id END"#
    ))
}

impl Transacting for Postgres {
    /// The savepoint comes last, since an error releases the locks that were taken after it. As one
    /// script this would save two round trips, but planning it each time costs the server more.
    async fn begin(connection: &mut PgConnection, held: &Held) -> sqlx::Result<bool> {
        Manager::begin(connection, None).await?;
        if !held.mark::<Self>(connection).await? {
            return Ok(false);
        }
        Self::script(connection, SqlStr::from_static("SAVEPOINT tower_once")).await?;
        Ok(true)
    }

    async fn commit(
        connection: &mut PgConnection,
        held: &Held,
        done: &Write,
    ) -> Result<(), Uncommitted> {
        let is_kept = held.keeps_statements;
        let leave = Query { sql: &LEAVE_THE_HANDLERS_ROLE, args: &[], is_kept };
        // Behind a pooler, `leave` can meet another's statement if the transaction has ended. So no
        // failure here is trusted until the rollback has found the savepoint.
        if Self::run(connection, leave).await?.rows.is_empty()
            || !held.complete::<Self>(connection, done).await?
        {
            return Err(Uncommitted::Unchecked(None));
        }
        Manager::commit(connection).await.map_err(Uncommitted::AtCommit)
    }

    /// Once the transaction has ended, a write commits by itself and leaves no sign.
    async fn rollback(connection: &mut PgConnection, _: &Held) -> sqlx::Result<Undone> {
        if let Err(halt) = Self::script(connection, SqlStr::from_static(ROLLBACK)).await {
            let has_ended = Self::fault_of(&halt.error) == Fault::TransactionGone;
            return if has_ended { Ok(Undone::Partly(ENDED_BY_HAND)) } else { Err(halt.error) };
        }
        Ok(Undone::Whole)
    }

    async fn clear(connection: &mut PgConnection) -> sqlx::Result<()> {
        for _ in 0..Self::depth(connection) {
            Manager::rollback(connection).await?;
        }
        Ok(())
    }

    /// sqlx counts a transaction as open until it has ended one itself. A rollback would be
    /// cheaper, but operators watch the server's rate of those.
    async fn tidy(connection: &mut PgConnection) -> sqlx::Result<()> {
        for _ in 0..Self::depth(connection) {
            Manager::commit(connection).await?;
        }
        Ok(())
    }

    /// A deferred trigger can raise any code, so this names the classes that speak of the server:
    /// its connection, transaction, conflicts, resources, locks, operator, system and own faults.
    fn is_deferred_refusal(error: &dyn DatabaseError) -> bool {
        const PASSING: [&str; 8] = ["08", "25", "40", "53", "55", "57", "58", "XX"];
        error.code().is_some_and(|code| !PASSING.iter().any(|class| code.starts_with(class)))
    }
}
