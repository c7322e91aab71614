//! A handler's transaction on MySQL.
//!
//! After a deadlock the server forgets the transaction, and would commit each later write by
//! itself. So autocommit is off. The session is read-only too, and only this transaction is not.
//! That right to write outlasts a deadlock, but no `COMMIT`, `ROLLBACK`, `BEGIN` or DDL, which
//! makes it the evidence that none of those has run.

use sha2::{Digest, Sha256};
use sqlx::{Database, Executor, MySql, MySqlConnection, Row, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::syntax::{NOW, OUT_OF_RANGE, has_number, literal};
use crate::store::Write;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::{Arg, Driver, Halt, Query, statement, ttl};
use crate::store::sql::failure::Fault;
use crate::store::sql::splice::splice;
use crate::store::sql::transacting::{ENDED_BY_HAND, Held, Transacting, Uncommitted, Undone};

type Manager = <MySql as Database>::TransactionManager;

macro_rules! then_restore {
    ($script:literal) => {
        concat!(
            $script,
            "; SET SESSION TRANSACTION READ WRITE; SET autocommit = @tower_once_autocommit"
        )
    };
}

const COMMIT: &str = then_restore!("RELEASE SAVEPOINT tower_once; COMMIT");
const ROLLBACK: &str = then_restore!("ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; SHOW WARNINGS");
const CLEAR: &str = then_restore!("ROLLBACK");

const NO_SAVEPOINT: u16 = 1305;
const READ_ONLY: u16 = 1792;
const INCOMPLETE_ROLLBACK: u32 = 1196;

const NOT_INNODB: &str = "the handler wrote to a table that cannot be rolled back: use InnoDB";

impl Transacting for MySql {
    /// sqlx drops the rows of a custom `BEGIN`, so a row that does not match is reported by an
    /// overflow. The text can be logged, so it holds the claim's digest only.
    async fn begin(connection: &mut MySqlConnection, held: &Held) -> sqlx::Result<bool> {
        let Held { table, claimed, marker, .. } = held;
        let (id, ttl, digest) = (marker.id, ttl(marker), hex::encode(Sha256::digest(claimed)));
        let value = splice(claimed, &marker.value, literal).join(", ");
        let begin = statement(format!(
            "SET @tower_once_autocommit = @@autocommit, autocommit = 0; \
             SET SESSION TRANSACTION READ ONLY; START TRANSACTION READ WRITE; \
             UPDATE `{table}` SET value = CONCAT({value}), expires_at = {NOW} + {ttl} \
             WHERE id = x'{id}' AND SHA2(value, 256) = '{digest}'; \
             SET @tower_once_marked = ~0 + (ROW_COUNT() <> 1); SAVEPOINT tower_once"
        ));
        match Manager::begin(connection, Some(begin)).await {
            Err(error) if has_number(&error, OUT_OF_RANGE) => Ok(false),
            result => result.map(|()| true),
        }
    }

    async fn commit(
        connection: &mut MySqlConnection,
        held: &Held,
        done: &Write,
    ) -> Result<(), Uncommitted> {
        let [id, value, ttl] = Arg::of(done);
        let args = [value, ttl, id, Arg::Bytes(&held.marker.value)];
        let complete = Query { sql: &held.complete, args: &args, is_kept: held.keeps_statements };
        if Self::run(connection, complete).await?.changed == 0 {
            return Err(Uncommitted::Unchecked(None));
        }
        Self::script(connection, SqlStr::from_static(COMMIT)).await.map_err(|halt| {
            let is_answer = Self::fault_of(&halt.error) != Fault::Unknown;
            Uncommitted::at(halt, 1, is_answer)
        })?;
        forget_depth(connection);
        Ok(())
    }

    async fn rollback(connection: &mut MySqlConnection, held: &Held) -> sqlx::Result<Undone> {
        match connection.fetch_all(ROLLBACK).await {
            Ok(warnings) => {
                forget_depth(connection);
                let mut codes = warnings.iter().map(|warning| warning.try_get_unchecked(1));
                let is_incomplete = codes.any(|code| matches!(code, Ok(INCOMPLETE_ROLLBACK)));
                Ok(if is_incomplete { Undone::Partly(NOT_INNODB) } else { Undone::Whole })
            }
            Err(error) if has_number(&error, NO_SAVEPOINT) => after_the_end(connection, held).await,
            Err(error) => Err(error),
        }
    }

    async fn clear(connection: &mut MySqlConnection) -> sqlx::Result<()> {
        Self::script(connection, SqlStr::from_static(CLEAR)).await?;
        forget_depth(connection);
        Ok(())
    }
}

/// Nothing was committed after the end if the settings are as `begin` left them: autocommit off,
/// and the right to write still there, but gone with a `ROLLBACK`.
async fn after_the_end(connection: &mut MySqlConnection, held: &Held) -> sqlx::Result<Undone> {
    let write = format!("SELECT 1 FROM `{}` WHERE FALSE FOR UPDATE", held.table);
    let check = statement(format!("SELECT ~0 + @@autocommit; {write}; ROLLBACK; {write}"));
    match MySql::script(connection, check).await {
        Err(Halt { done: 3, error }) if has_number(&error, READ_ONLY) => {
            MySql::clear(connection).await.map(|()| Undone::Earlier)
        }
        _ => Ok(Undone::Partly(ENDED_BY_HAND)),
    }
}

/// Brings sqlx's count back to zero. What this queues is sent later, and has nothing to undo.
fn forget_depth(connection: &mut MySqlConnection) {
    for _ in 0..MySql::depth(connection) {
        Manager::start_rollback(connection);
    }
}
