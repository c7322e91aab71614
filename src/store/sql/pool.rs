//! How the user's pool is shared between transactions and short statements.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use sqlx::pool::PoolConnection;
use sqlx::{Pool, SqlStr};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::acquire::{Acquirer, finish};
use super::dialect::{Commits, Dialect};
use super::driver::{Arg, Query, SqlReply};
use super::failure::Fault;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind};
use crate::sync::Mutex;

pub(super) struct SharedPool<D: Dialect> {
    pool: Pool<D>,
    acquirer: Acquirer,
    /// Fewer than the pool has connections, so that claims, renewals and locks still get one.
    /// The engine takes them, since a run can renew its lease while it waits there.
    pub(super) turns: Arc<Semaphore>,
    pub(super) max_transactions: usize,
    /// A fair queue for an embedded database's write lock, whose own waiters poll and can starve.
    /// At most one transaction stands in it.
    writer: Option<Arc<Semaphore>>,
    /// How many transactions of this process are open, or waiting to begin, on each record.
    open: Mutex<HashMap<RecordId, usize>>,
    /// Connections on their way from a claim to its transaction.
    handed_on: Mutex<Vec<Borrowed<D>>>,
    /// What the first connection answered to [`Dialect::keeps_statements`].
    keeps_statements: Arc<OnceLock<bool>>,
}

impl<D: Dialect> SharedPool<D> {
    pub(super) fn new(pool: Pool<D>) -> Self {
        let spare = pool.options().get_max_connections().saturating_sub(1).max(1);
        let transactions =
            if D::IS_EMBEDDED { 1 } else { (spare as usize).min(Semaphore::MAX_PERMITS) };
        Self {
            acquirer: Acquirer::new(pool.options().get_max_connections()),
            pool,
            turns: Arc::new(Semaphore::new(transactions)),
            max_transactions: transactions,
            writer: D::IS_EMBEDDED.then(|| Arc::new(Semaphore::new(1))),
            open: Mutex::default(),
            handed_on: Mutex::default(),
            keeps_statements: Arc::default(),
        }
    }

    pub(super) fn pool(&self) -> &Pool<D> {
        &self.pool
    }

    /// A connection for short statements, with no transaction open.
    pub(super) async fn reader(&self) -> Result<Borrowed<D>, StoreError> {
        match self.take_handed_on() {
            Some(connection) => Ok(connection),
            None => self.borrow().await.map_err(unreachable::<D>),
        }
    }

    /// A connection on which to begin a transaction. To save a round trip it may not have been
    /// reset, since the statement that begins the transaction does that.
    pub(super) async fn for_transaction(&self) -> Result<Borrowed<D>, StoreError> {
        let (false, Some(&keeps_statements)) = (D::IS_EMBEDDED, self.keeps_statements.get()) else {
            return self.writer().await;
        };
        if let Some(connection) = self.take_handed_on() {
            return Ok(connection);
        }
        let connection = self.acquirer.acquire(&self.pool).await.map_err(unreachable::<D>)?;
        Ok(Borrowed::new(connection, keeps_statements))
    }

    fn take_handed_on(&self) -> Option<Borrowed<D>> {
        let mut connection = self.handed_on.lock().pop()?;
        connection.taint();
        Some(connection)
    }

    async fn borrow(&self) -> sqlx::Result<Borrowed<D>> {
        let mut borrowed = Borrowed::new(self.acquirer.acquire(&self.pool).await?, false);
        let known = Arc::clone(&self.keeps_statements);
        let mut borrowed = finish(async move {
            borrowed.reset().await?;
            if known.get().is_none() {
                let keeps_statements = D::keeps_statements(&mut borrowed).await?;
                known.get_or_init(|| keeps_statements);
            }
            borrowed.keeps_statements = known.get() == Some(&true);
            // If the caller has left, the connection goes back to the pool.
            borrowed.is_reusable = true;
            Ok::<_, sqlx::Error>(borrowed)
        })
        .await?;
        borrowed.is_reusable = D::IS_EMBEDDED;
        Ok(borrowed)
    }

    pub(super) async fn writer(&self) -> Result<Borrowed<D>, StoreError> {
        let writer = match &self.writer {
            Some(queue) => Arc::clone(queue).acquire_owned().await.ok(),
            None => None,
        };
        let mut borrowed = self.reader().await?;
        borrowed._writer = writer;
        Ok(borrowed)
    }

    /// Gives a connection back, unless the store needs one again before this task next waits.
    ///
    /// Most handlers begin their transaction straight after the claim. That saves the two round
    /// trips in which the pool tests a connection, and a second wait in the pool's queue.
    pub(super) fn hand_on(self: &Arc<Self>, mut connection: Borrowed<D>) {
        connection.is_reusable = true;
        if !D::IS_EMBEDDED {
            self.handed_on.lock().push(connection);
            let leftover = Leftover(Arc::clone(self));
            tokio::spawn(async move { drop(leftover) });
        }
    }

    /// Counts a transaction on `id` as open, until the result is dropped.
    pub(super) fn open(self: &Arc<Self>, id: RecordId) -> OpenRecord<D> {
        *self.open.lock().entry(id).or_default() += 1;
        OpenRecord { pool: Arc::clone(self), id }
    }

    pub(super) fn is_open(&self, id: RecordId) -> bool {
        self.open.lock().contains_key(&id)
    }
}

fn unreachable<D: Dialect>(error: sqlx::Error) -> StoreError {
    let message = format!("cannot get a connection to {}", D::NAME);
    StoreError::with_source(StoreErrorKind::Refused, message, error)
}

/// Gives back one connection that was handed on, even if its task is never run.
struct Leftover<D: Dialect>(Arc<SharedPool<D>>);

impl<D: Dialect> Drop for Leftover<D> {
    fn drop(&mut self) {
        let connection = self.0.handed_on.lock().pop();
        drop(connection);
    }
}

pub(super) struct OpenRecord<D: Dialect> {
    pool: Arc<SharedPool<D>>,
    id: RecordId,
}

impl<D: Dialect> Drop for OpenRecord<D> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = self.pool.open.lock().entry(self.id) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// A connection that is closed on drop, unless it is given back.
///
/// Left to the pool, one whose statement is still blocked would keep its place there, and one
/// inside a transaction would pass that on to the next borrower.
pub(super) struct Borrowed<D: Dialect> {
    connection: PoolConnection<D>,
    keeps_statements: bool,
    commits: Commits,
    is_reusable: bool,
    _writer: Option<OwnedSemaphorePermit>,
}

impl<D: Dialect> Borrowed<D> {
    fn new(connection: PoolConnection<D>, keeps_statements: bool) -> Self {
        // An embedded database is left in order by a dropped call, and may live in its connection.
        let (commits, is_reusable) = (Commits::Explicitly, D::IS_EMBEDDED);
        Self { connection, keeps_statements, commits, is_reusable, _writer: None }
    }

    /// Makes the connection fit for [`run`](Self::run), whatever state it is in.
    pub(super) async fn reset(&mut self) -> sqlx::Result<()> {
        D::unwind(&mut self.connection).await?;
        self.commits = D::reset(&mut self.connection).await?;
        Ok(())
    }

    /// Runs one statement, and commits it.
    pub(super) async fn run(&mut self, sql: &SqlStr, args: &[Arg<'_>]) -> sqlx::Result<SqlReply> {
        self.run_query(Query { sql, args, is_kept: self.keeps_statements }).await
    }

    /// As [`run`](Self::run), for a statement that is not worth keeping prepared.
    pub(super) async fn run_once(&mut self, sql: &SqlStr) -> sqlx::Result<SqlReply> {
        self.run_query(Query { sql, args: &[], is_kept: false }).await
    }

    async fn run_query(&mut self, query: Query<'_>) -> sqlx::Result<SqlReply> {
        if self.commits == Commits::Automatically && self.keeps_statements {
            D::run(&mut self.connection, query).await
        } else {
            D::run_and_commit(&mut self.connection, query).await
        }
    }

    pub(super) fn keeps_statements(&self) -> bool {
        self.keeps_statements
    }

    pub(super) fn give_back(mut self) {
        self.is_reusable = true;
    }

    /// Gives the connection back if the server has answered, even with an error. One to a server
    /// that takes no writes is closed, so that its successor finds the new primary.
    pub(super) fn give_back_after<T>(self, result: &sqlx::Result<T>) {
        match result {
            Ok(_) => self.give_back(),
            Err(sqlx::Error::Database(error)) if D::fault(&**error) != Fault::ReadOnly => {
                self.give_back();
            }
            Err(_) => {}
        }
    }

    /// Lets the pool have the connection if it is dropped before its next use.
    pub(super) fn untaint(&mut self) {
        self.is_reusable = true;
    }

    /// To be called before the connection's state is changed.
    pub(super) fn taint(&mut self) {
        self.is_reusable = false;
    }
}

impl<D: Dialect> Deref for Borrowed<D> {
    type Target = D::Connection;

    fn deref(&self) -> &Self::Target {
        &self.connection
    }
}

impl<D: Dialect> DerefMut for Borrowed<D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.connection
    }
}

impl<D: Dialect> Drop for Borrowed<D> {
    fn drop(&mut self) {
        if !self.is_reusable {
            self.connection.close_on_drop();
        }
    }
}
