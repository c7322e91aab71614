//! A handler's transaction on MySQL.
//!
//! After a deadlock the server forgets the transaction, and would commit each later write by
//! itself. So autocommit is off. The session is read-only too, and only this transaction is not.
//! That right to write outlasts a deadlock, but no `COMMIT`, `ROLLBACK`, `BEGIN` or DDL, which
//! makes it the evidence that none of those has run.

use sqlx::{Database, Executor, MySql, MySqlConnection, Row, SqlStr};
use sqlx_core::transaction::TransactionManager;

use super::syntax::has_number;
use crate::store::Write;
use crate::store::sql::dialect::Dialect;
use crate::store::sql::driver::{Driver, Halt, statement};
use crate::store::sql::failure::Fault;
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

const BEGIN: &str = "SET @tower_once_autocommit = @@autocommit, autocommit = 0; \
    SET SESSION TRANSACTION READ ONLY; START TRANSACTION READ WRITE; SAVEPOINT tower_once";
const COMMIT: &str = then_restore!("RELEASE SAVEPOINT tower_once; COMMIT");
const ROLLBACK: &str = then_restore!("ROLLBACK TO SAVEPOINT tower_once; ROLLBACK; SHOW WARNINGS");
const CLEAR: &str = then_restore!("ROLLBACK");

const NO_SAVEPOINT: u16 = 1305;
const READ_ONLY: u16 = 1792;
const INCOMPLETE_ROLLBACK: u32 = 1196;

const NOT_INNODB: &str = "the handler wrote to a table that cannot be rolled back: use InnoDB";

impl Transacting for MySql {
    async fn begin(connection: &mut MySqlConnection, held: &Held) -> sqlx::Result<bool> {
        Manager::begin(connection, Some(SqlStr::from_static(BEGIN))).await?;
        held.mark::<Self>(connection).await
    }

    async fn commit(
        connection: &mut MySqlConnection,
        held: &Held,
        done: &Write,
    ) -> Result<(), Uncommitted> {
        if !held.complete::<Self>(connection, done).await? {
            return Err(Uncommitted::Unchecked(None));
        }
        Self::script(connection, SqlStr::from_static(COMMIT)).await.map_err(uncommitted)?;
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

/// Where [`COMMIT`] stopped.
fn uncommitted(Halt { done, error }: Halt) -> Uncommitted {
    match done {
        // A connection that breaks loses the replies of statements that did run.
        _ if MySql::fault_of(&error) == Fault::Unknown => Uncommitted::AtCommit(error),
        0 => Uncommitted::Unchecked(Some(error)),
        1 => Uncommitted::AtCommit(error),
        // The commit has happened, so the server's error must not pass for a refusal of it.
        _ => Uncommitted::AtCommit(std::io::Error::other(error).into()),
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
