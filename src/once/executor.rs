//! Running a query on `&tx`, with no guard in the handler's hands.

use std::io;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use sqlx::{Database, Either, Error, Execute, Executor, SqlStr};

use super::{Tx, TxConnection};

/// Each query takes the connection as [`Tx::lock`] does, until it or its stream of rows has ended.
///
/// If that fails, the error is [`Error::Io`], around the [`TxError`](super::TxError).
impl<'t, DB: Database> Executor<'t> for &'t Tx<DB>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxStream<'e, Result<Either<DB::QueryResult, DB::Row>, Error>>
    where
        't: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(sqlx_core::try_stream! {
            let mut connection = lock(self).await?;
            let mut results = (&mut *connection).fetch_many(query);
            while let Some(result) = results.try_next().await? {
                r#yield!(result);
            }
            Ok(())
        })
    }

    fn fetch_optional<'e, 'q: 'e, E>(
        self,
        query: E,
    ) -> BoxFuture<'e, Result<Option<DB::Row>, Error>>
    where
        't: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(async move { (&mut *lock(self).await?).fetch_optional(query).await })
    }

    fn prepare_with<'e>(
        self,
        sql: SqlStr,
        parameters: &'e [DB::TypeInfo],
    ) -> BoxFuture<'e, Result<DB::Statement, Error>>
    where
        't: 'e,
    {
        Box::pin(async move { (&mut *lock(self).await?).prepare_with(sql, parameters).await })
    }

    // Required with sqlx's feature `macros`, which this crate therefore always turns on.
    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, Result<sqlx::Describe<DB>, Error>>
    where
        't: 'e,
    {
        Box::pin(async move { (&mut *lock(self).await?).describe(sql).await })
    }
}

async fn lock<DB: Database>(tx: &Tx<DB>) -> Result<TxConnection<'_, DB>, Error> {
    tx.lock().await.map_err(|error| Error::Io(io::Error::other(error)))
}
