//! How the user's pool is shared between transactions and short statements.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use sqlx::pool::PoolConnection;
use sqlx::{Pool, SqlStr};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::acquire::{Acquirer, finish};
use super::dialect::Dialect;
use super::driver::{Arg, Query, Reply};
use super::failure::Fault;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind};
use crate::sync::Mutex;

pub(super) struct SharedPool<D: Dialect> {
    pool: Pool<D>,
    acquirer: Acquirer,
    /// Fewer than the pool has connections, so that claims, renewals and locks still get one.
    transactions: Arc<Semaphore>,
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
        let transactions = if D::IS_EMBEDDED { 1 } else { spare as usize };
        Self {
            acquirer: Acquirer::new(pool.options().get_max_connections()),
            pool,
            transactions: Arc::new(Semaphore::new(transactions.min(Semaphore::MAX_PERMITS))),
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

    pub(super) async fn reader(&self) -> Result<Borrowed<D>, StoreError> {
        if let Some(mut borrowed) = self.handed_on.lock().pop() {
            borrowed.taint();
            return Ok(borrowed);
        }
        self.borrow().await.map_err(|error| {
            let message = format!("cannot get a connection to {}", D::NAME);
            StoreError::with_source(StoreErrorKind::Refused, message, error)
        })
    }

    async fn borrow(&self) -> sqlx::Result<Borrowed<D>> {
        let mut connection = self.acquirer.acquire(&self.pool).await?;
        if self.keeps_statements.get().is_none() {
            let answer = Arc::clone(&self.keeps_statements);
            connection = finish(async move {
                let keeps_statements = D::keeps_statements(&mut connection).await?;
                answer.get_or_init(|| keeps_statements);
                Ok::<_, sqlx::Error>(connection)
            })
            .await?;
        }
        let keeps_statements = self.keeps_statements.get() == Some(&true);
        // An embedded database is left in order by a dropped call, and may live in its connection.
        Ok(Borrowed { connection, keeps_statements, is_reusable: D::IS_EMBEDDED, _writer: None })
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

    /// Waits for a turn to run a transaction on `id`, which counts as open from now on.
    pub(super) async fn turn(self: &Arc<Self>, id: RecordId) -> Result<Turn<D>, StoreError> {
        *self.open.lock().entry(id).or_default() += 1;
        let mut turn = Turn { pool: Arc::clone(self), id, _permit: None };
        let permit = Arc::clone(&self.transactions).acquire_owned();
        let permit = timeout(self.pool.options().get_acquire_timeout(), permit).await;
        let permit = permit.map_err(|elapsed| {
            let message = "no turn for a transaction came within the pool's `acquire_timeout`";
            StoreError::with_source(StoreErrorKind::Refused, message, elapsed)
        })?;
        // The semaphore is never closed.
        turn._permit = permit.ok();
        Ok(turn)
    }

    pub(super) fn is_open(&self, id: RecordId) -> bool {
        self.open.lock().contains_key(&id)
    }
}

/// Gives back one connection that was handed on, even if its task is never run.
struct Leftover<D: Dialect>(Arc<SharedPool<D>>);

impl<D: Dialect> Drop for Leftover<D> {
    fn drop(&mut self) {
        let connection = self.0.handed_on.lock().pop();
        drop(connection);
    }
}

pub(super) struct Turn<D: Dialect> {
    pool: Arc<SharedPool<D>>,
    id: RecordId,
    _permit: Option<OwnedSemaphorePermit>,
}

impl<D: Dialect> Drop for Turn<D> {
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
    is_reusable: bool,
    _writer: Option<OwnedSemaphorePermit>,
}

impl<D: Dialect> Borrowed<D> {
    /// Runs one statement, which commits by itself.
    pub(super) async fn run(&mut self, sql: &SqlStr, args: &[Arg<'_>]) -> sqlx::Result<Reply> {
        let query = Query { sql, args, is_kept: self.keeps_statements };
        D::run_alone(&mut self.connection, query).await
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
