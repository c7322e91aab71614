//! The handler's side of a run that completes its record in the handler's own transaction.

use std::fmt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{Extensions, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{AssertSqlSafe, Database, Encode, Executor, IntoArguments, Type};

use crate::engine::completion::{self, NoStatement};
use crate::engine::{Answer, Attempt, Context, Keep};
use crate::request::key::Keyless;
use crate::response::stored::Draft;
use crate::store::StoreError;
use crate::store::transaction::CompletionStatement;
use crate::{BoxError, value};

impl Attempt {
    /// The [`Completion`] of a transactional job or request.
    ///
    /// Needs the feature `mysql`, `postgres` or `sqlite`.
    ///
    /// # Errors
    ///
    /// If the run is not transactional, or has taken its [`Tx`](crate::Tx).
    pub fn completion(&self) -> Result<Completion, CompletionError> {
        let transaction = self.0.transaction.as_ref().ok_or(CompletionError::NotTransactional)?;
        let keep = transaction.leave_to_work().ok_or(CompletionError::TxTaken)?;
        Ok(Completion { context: self.0.clone(), keep })
    }
}

/// Completes the record of a transactional run in the handler's own transaction, with any SQL
/// driver. With axum it is an extractor.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
///
/// Taking it tells the layer that all of the handler's effects are in one transaction, and that this
/// transaction runs the statement from [`with`](Self::with) before it commits. If the statement is
/// committed, the submit is done, even if the handler then fails. If it is not committed, a failure
/// frees the key, and a success is in doubt.
///
/// The [manual](crate::manual::sql#your-own-transaction) has an example for each driver.
#[derive(Clone)]
pub struct Completion {
    context: Context,
    keep: Keep,
}

impl Completion {
    /// Finds the completion in a request's extensions.
    ///
    /// # Errors
    ///
    /// If the request has no key, no transactional layer guards it, or it has taken its
    /// [`Tx`](crate::Tx).
    pub fn from_extensions(extensions: &Extensions) -> Result<Self, CompletionError> {
        if extensions.get::<Keyless>().is_some() {
            return Err(CompletionError::KeyMissing);
        }
        extensions.get::<Attempt>().ok_or(CompletionError::NotTransactional)?.completion()
    }

    /// Buffers `response`, and gives the statement that stores it. If you retry the transaction, you
    /// can call this again.
    ///
    /// If the body is known to be longer than `max_response_body`, it is not read, and only the
    /// status is stored.
    ///
    /// # Errors
    ///
    /// If the run has ended or lost a lease. Also if the body fails, has trailers, or turns out to be
    /// longer than `max_response_body` while it is read.
    pub async fn with<B>(
        &self,
        response: Response<B>,
    ) -> Result<Completing<Response<B>>, CompletionError>
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + From<Bytes>,
    {
        let (head, body) = response.into_parts();
        let least = body.size_hint().lower();
        let draft = Draft::new(&head, self.keep, least);
        if !draft.fits(least.try_into().unwrap_or(usize::MAX)) {
            return self.completing(&draft.status_only(), Response::from_parts(head, body));
        }
        let limited = Limited::new(body, self.keep.max_body.unwrap_or_default());
        let body =
            limited.collect().await.map_err(|error| match error.is::<LengthLimitError>() {
                true => CompletionError::BodyTooLong,
                false => CompletionError::Body(error),
            })?;
        if body.trailers().is_some() {
            return Err(CompletionError::Body("a `Completion` cannot store trailers".into()));
        }
        let body = body.to_bytes();
        self.completing(&draft.whole(&body, None), Response::from_parts(head, body.into()))
    }

    /// Gives the statement that stores a job's `value` as JSON. A value that is longer than
    /// `max_value` is not stored, but the statement still records the job as done.
    ///
    /// ```
    /// # #[cfg(feature = "postgres")]
    /// async fn pay_out(attempt: tower_once::Attempt, pool: sqlx::PgPool) -> anyhow::Result<i64> {
    ///     let completion = attempt.completion()?;
    ///     let mut tx = pool.begin().await?;
    ///     let insert = sqlx::query_scalar("INSERT INTO payouts (cents) VALUES (500) RETURNING id");
    ///     let id: i64 = insert.fetch_one(&mut *tx).await?;
    ///     let done = completion.with_value(id)?;
    ///     done.execute(&mut *tx).await?;
    ///     tx.commit().await?;
    ///     Ok(done.into_value())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the run has ended or lost a lease, or the value cannot be written as JSON and read back.
    pub fn with_value<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
    ) -> Result<Completing<T>, CompletionError> {
        let (value, json) = value::store(value).map_err(CompletionError::Value)?;
        self.completing(&Draft::of_value(self.keep).whole(&json, None), value)
    }

    fn completing<T>(&self, answer: &Answer, result: T) -> Result<Completing<T>, CompletionError> {
        let statement =
            completion::statement(&self.context, answer).map_err(|error| match error {
                NoStatement::Ended => CompletionError::Ended,
                NoStatement::LeaseLost => CompletionError::LeaseLost,
                NoStatement::Store(error) => CompletionError::Store(error),
            })?;
        Ok(Completing { statement, text: OnceLock::new(), result })
    }
}

impl fmt::Debug for Completion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let record_id = &self.context.lease.id;
        f.debug_struct("Completion").field("record_id", record_id).finish_non_exhaustive()
    }
}

/// A response or a job's value, together with the SQL statement that stores it in the record.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
///
/// Run the statement once, in one of its three forms, just before you commit. It fails unless the
/// record still holds this run's claim. Pass that error on, so that the transaction is rolled back.
#[must_use = "run its statement in the transaction, before the commit"]
pub struct Completing<T> {
    statement: CompletionStatement,
    text: OnceLock<String>,
    result: T,
}

impl<T> Completing<T> {
    /// Runs the statement on an sqlx connection, as a prepared statement. Pass `&mut *transaction`.
    ///
    /// # Errors
    ///
    /// If the record does not hold this run's claim, or the database fails.
    pub fn execute<'c, C, DB>(
        &self,
        connection: &'c mut C,
    ) -> impl Future<Output = sqlx::Result<()>> + Send + use<'c, T, C, DB>
    where
        &'c mut C: Executor<'c, Database = DB>,
        DB: Database<Arguments: IntoArguments<DB>>,
        for<'q> &'q [u8]: Encode<'q, DB> + Type<DB>,
    {
        let query = sqlx::query(AssertSqlSafe(Arc::clone(&self.statement.prepared)));
        let query = self.parameters().into_iter().fold(query, |query, bytes| query.bind(bytes));
        futures_util::TryFutureExt::map_ok(connection.execute(query), drop)
    }

    /// The statement with no parameters, for any driver.
    ///
    /// It contains the stored response in hexadecimal, so the database's logs can hold that too. The
    /// database also has to plan it each time, which makes it slower than the prepared form.
    pub fn sql(&self) -> &str {
        self.text.get_or_init(|| self.statement.text())
    }

    /// The statement in its prepared form, which takes the [`parameters`](Self::parameters).
    /// Its text is the same from one request to the next, so a driver can cache it.
    pub fn statement(&self) -> &str {
        &self.statement.prepared
    }

    /// The parameters of [`statement`](Self::statement), in order. Bind each of them as binary data.
    pub fn parameters(&self) -> [&[u8]; 4] {
        self.statement.parameters.each_ref().map(|bytes| &bytes[..])
    }

    /// The job's value, to return after the commit.
    pub fn into_value(self) -> T {
        self.result
    }
}

impl<B> Completing<Response<B>> {
    /// The response, to return after the commit.
    pub fn into_response(self) -> Response<B> {
        self.result
    }
}

// The statement holds the response, so it is not shown.
impl<T> fmt::Debug for Completing<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completing").finish_non_exhaustive()
    }
}

/// The handler cannot have its [`Completion`], or the statement. With axum it is a response.
///
/// Needs the feature `mysql`, `postgres` or `sqlite`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CompletionError {
    /// The route or job is not transactional, or the layer skips this request.
    #[error("no transactional layer guards this request: use `.transactional()`")]
    NotTransactional,
    /// The request has no idempotency key, so the layer let it pass unguarded. As a response, this
    /// is the `key-missing` refusal.
    #[error("the request needs an idempotency key")]
    KeyMissing,
    /// The run has already taken its [`Tx`](crate::Tx).
    #[error("a handler can take only one of `Tx` and `Completion`")]
    TxTaken,
    /// A retry has taken the submit over, or a lock around the handler has lost its lease.
    #[error("this run has lost its claim or one of its locks, so it must not commit")]
    LeaseLost,
    /// The run is over, so its transaction must not commit.
    #[error("the `Completion` was used after its run had ended")]
    Ended,
    /// The response's body did not declare its length, and is longer than `max_response_body`.
    #[error(
        "the response is longer than `max_response_body`: raise that limit, or buffer the body"
    )]
    BodyTooLong,
    /// The response's body failed, or has trailers.
    #[error("the response's body cannot be stored")]
    Body(#[source] BoxError),
    /// The job's value cannot be written as JSON and read back.
    #[error("the value cannot be stored as JSON")]
    Value(#[source] serde_json::Error),
    /// The store could not make the statement.
    #[error("the store could not make the statement")]
    Store(#[source] StoreError),
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for Completion {
    type Rejection = CompletionError;

    async fn from_request_parts(
        head: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, CompletionError> {
        Self::from_extensions(&head.extensions)
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for CompletionError {
    fn into_response(self) -> axum::response::Response {
        use crate::Rejection;
        let rejection = match self {
            Self::LeaseLost | Self::Body(_) | Self::Store(_) => Rejection::unavailable(self),
            Self::KeyMissing => crate::request::key::missing(),
            _ => Rejection::misconfigured(&self.to_string()).caused_by(self),
        };
        // With no statement nothing was committed, so it keeps a refusal's `Outcome::Failed`.
        rejection.into_axum()
    }
}
