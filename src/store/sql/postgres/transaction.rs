//! A handler's transaction on PostgreSQL.
//!
//! A handler may change its role and search path. The record is completed under those that the
//! transaction began with, and the commit's deferred triggers get the handler's again.

use sha2::{Digest, Sha256};
use sqlx::error::DatabaseError;
use sqlx::{Database, PgConnection, Postgres, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::syntax::{NOW, has_code, literal};
use crate::store::Write;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::{Arg, Driver, Query, statement, ttl};
use crate::store::sql::failure::Fault;
use crate::store::sql::splice::splice;
use crate::store::sql::transacting::{ENDED_BY_HAND, Held, Transacting, Uncommitted, Undone};

type Manager = <Postgres as Database>::TransactionManager;

/// `value`. The handler's role may have no right to the table, so this only sets the value aside,
/// where the script that commits can find it. In that script's text it could reach a log.
pub(super) const COMPLETE: SqlStr = SqlStr::from_static(
    "SELECT WHERE concat(
        set_config('tower_once.value', encode($1, 'base64'), true) IS NULL,
        set_config('tower_once.handler_role', current_setting('role'), true),
        set_config('tower_once.handler_path', current_setting('search_path'), true),
        set_config('role', current_setting('tower_once.role'), true),
        set_config('search_path', current_setting('tower_once.path'), true)) IS NULL",
);
/// Like the script that commits, it leaves an empty transaction for `tidy`.
const ROLLBACK: &str = "ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; BEGIN";

const DIVISION_BY_ZERO: &str = "22012";

impl Transacting for Postgres {
    /// sqlx drops the rows of a custom `BEGIN`, so a row that does not match is reported by a
    /// division by zero. The text can be logged, so it holds the claim's digest only.
    async fn begin(connection: &mut PgConnection, held: &Held) -> sqlx::Result<bool> {
        let Held { table, claimed, marker, .. } = held;
        let (id, ttl, digest) = (marker.id, ttl(marker), hex::encode(Sha256::digest(claimed)));
        let value = splice(claimed, &marker.value, literal).join(" || ");
        let begin = statement(format!(
            r#"BEGIN; WITH marked AS (
                UPDATE "{table}" SET value = {value}, expires_at = {NOW} + {ttl}
                WHERE id = E'\\x{id}' AND sha256(value) = E'\\x{digest}' RETURNING 1)
            SELECT 1 / count(*), set_config('tower_once.role', current_setting('role'), true),
                set_config('tower_once.path', current_setting('search_path'), true) FROM marked;
            SAVEPOINT tower_once"#
        ));
        match Manager::begin(connection, Some(begin)).await {
            Err(error) if has_code(&error, DIVISION_BY_ZERO) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn commit(
        connection: &mut PgConnection,
        held: &Held,
        done: &Write,
    ) -> Result<(), Uncommitted> {
        let args = [Arg::Bytes(&done.value)];
        let complete = Query { sql: &held.complete, args: &args, is_kept: held.keeps_statements };
        Self::run(connection, complete).await?;
        let (table, id, ttl) = (&held.table, done.id, ttl(done));
        let commit = statement(format!(
            r#"RELEASE SAVEPOINT tower_once; WITH completed AS (
                UPDATE "{table}" SET value = decode(current_setting('tower_once.value'), 'base64'),
                    expires_at = {NOW} + {ttl} WHERE id = E'\\x{id}' RETURNING 1)
            SELECT 1 / count(*), set_config('role', current_setting('tower_once.handler_role'), true),
                set_config('search_path', current_setting('tower_once.handler_path'), true)
            FROM completed; COMMIT; BEGIN"#
        ));
        Self::script(connection, commit).await.map_err(|halt| {
            // A pooler reports a broken connection as an error of this class.
            let code = halt.error.as_database_error().and_then(DatabaseError::code);
            let is_answer = code.is_some_and(|code| !code.starts_with("08"));
            Uncommitted::at(halt, 2, is_answer)
        })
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
