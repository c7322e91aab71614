//! Working through a pooler that gives each transaction another server, as PgBouncer does.
//!
//! sqlx gives the statements of every connection the same names. Behind a pooler that does not
//! track them, a name can stand for another client's statement, so none may be tried on spec.

use sqlx::{Connection, Executor, PgConnection, Postgres, Row};

use super::syntax::has_code;
use crate::store::sql::driver::{Driver, Query, Reply};

/// sqlx sets these four as it connects. A pooler makes its own connections, and sets them later.
/// It can be told to set any but the last, and a user can tell sqlx to leave that one out.
const IS_DIRECT: &str = "SELECT count(*) = 3 OR coalesce(bool_or(name = 'extra_float_digits'), false) \
    FROM pg_settings WHERE source = 'client' \
    AND name IN ('DateStyle', 'TimeZone', 'client_encoding', 'extra_float_digits')";
/// A pooler that tracks statements gives them names of its own.
const IS_RENAMED: &str = "SELECT EXISTS (SELECT FROM pg_prepared_statements \
    WHERE statement = current_query() AND name NOT LIKE 'sqlx%')";
const NAME_IN_USE: &str = "42P05";

pub(super) async fn keeps_statements(connection: &mut PgConnection) -> sqlx::Result<bool> {
    if connection.fetch_one(IS_DIRECT).await?.try_get(0)? {
        return Ok(true);
    }
    let mut transaction = connection.begin().await?;
    let is_renamed = match sqlx::query_scalar(IS_RENAMED).fetch_one(&mut *transaction).await {
        Err(error) if has_code(&error, NAME_IN_USE) => false,
        result => result?,
    };
    transaction.clear_cached_statements().await?;
    transaction.rollback().await?;
    Ok(is_renamed)
}

/// sqlx prepares an unnamed statement in one round trip and runs it in the next. Only a
/// transaction keeps the pooler from changing the server in between.
pub(super) async fn run_on_one_server(
    connection: &mut PgConnection,
    query: Query<'_>,
) -> sqlx::Result<Reply> {
    let mut transaction = connection.begin().await?;
    let reply = Postgres::run(&mut transaction, query).await?;
    transaction.commit().await?;
    Ok(reply)
}
