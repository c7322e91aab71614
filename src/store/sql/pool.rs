//! How the user's pool is shared between transactions and short statements.
//!
//! A connection from the pool costs three round trips: the pool tests it twice, and the store resets
//! it. So one that has run a short statement goes straight to the store's next call, if there is one.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use sqlx::pool::PoolConnection;
use sqlx::{Pool, SqlStr};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::acquire::Acquirer;
use super::dialect::{Commits, Dialect};
use super::driver::{Arg, Query, SqlReply};
use super::failure::Fault;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind};
use crate::sync::Mutex;

/// After this many statements a connection goes back to the pool, where others may be waiting.
const MOST_IN_A_ROW: usize = 32;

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
    relay: Mutex<Relay<D>>,
    /// What the first connection answered to [`Dialect::keeps_statements`].
    keeps_statements: OnceLock<bool>,
}

/// Where connections pass from one call to the next.
struct Relay<D: Dialect> {
    /// Each stays for a moment, since a handler often makes its next call at once.
    spare: Vec<Borrowed<D>>,
    waiting: VecDeque<oneshot::Sender<Borrowed<D>>>,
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
            relay: Mutex::new(Relay { spare: Vec::new(), waiting: VecDeque::new() }),
            keeps_statements: OnceLock::new(),
        }
    }

    pub(super) fn pool(&self) -> &Pool<D> {
        &self.pool
    }

    /// A connection for short statements, with no transaction open.
    pub(super) async fn reader(self: &Arc<Self>) -> Result<Borrowed<D>, StoreError> {
        let mut passed = {
            let mut relay = self.relay.lock();
            if let Some(connection) = relay.spare.pop() {
                return Ok(connection.in_use());
            }
            while relay.waiting.pop_front_if(|call| call.is_closed()).is_some() {}
            let (sender, passed) = oneshot::channel();
            relay.waiting.push_back(sender);
            passed
        };
        loop {
            tokio::select! {
                biased;
                passed = &mut passed => {
                    let passed = passed.map_err(|_| sqlx::Error::PoolClosed);
                    return passed.map(Borrowed::in_use).map_err(unreachable::<D>);
                }
                borrowed = self.acquirer.run(Arc::clone(self).borrow()) => {
                    borrowed.map_err(unreachable::<D>)?;
                }
            }
        }
    }

    pub(super) async fn writer(self: &Arc<Self>) -> Result<Borrowed<D>, StoreError> {
        let writer = match &self.writer {
            Some(queue) => Arc::clone(queue).acquire_owned().await.ok(),
            None => None,
        };
        let mut borrowed = self.reader().await?;
        borrowed.writer = writer;
        Ok(borrowed)
    }

    /// A connection on which to begin a transaction. To save a round trip it may not have been
    /// reset, since the statement that begins the transaction does that.
    pub(super) async fn for_transaction(self: &Arc<Self>) -> Result<Borrowed<D>, StoreError> {
        let (false, Some(&keeps_statements)) = (D::IS_EMBEDDED, self.keeps_statements.get()) else {
            return self.writer().await;
        };
        if let Some(connection) = self.relay.lock().spare.pop() {
            return Ok(connection.in_use());
        }
        let connection = self.acquirer.run(self.pool.acquire()).await.map_err(unreachable::<D>)?;
        Ok(Borrowed::new(connection, keeps_statements))
    }

    /// Takes a connection from the pool for whichever call has waited longest.
    async fn borrow(self: Arc<Self>) -> sqlx::Result<()> {
        let mut borrowed = Borrowed::new(self.pool.acquire().await?, false);
        borrowed.reset().await?;
        borrowed.keeps_statements = match self.keeps_statements.get() {
            Some(known) => *known,
            None => {
                let found = D::keeps_statements(&mut borrowed).await?;
                *self.keeps_statements.get_or_init(|| found)
            }
        };
        self.pass_on(borrowed);
        Ok(())
    }

    /// Takes a connection back after short statements. It is closed unless the server has answered.
    /// One to a server that takes no writes is closed too, so that its successor finds the new primary.
    pub(super) fn give_back<T>(
        self: &Arc<Self>,
        connection: Borrowed<D>,
        result: &sqlx::Result<T>,
    ) {
        match result {
            Ok(_) if !connection.is_due_back() => self.pass_on(connection),
            Err(sqlx::Error::Database(error)) if D::fault(&**error) == Fault::ReadOnly => {}
            Ok(_) | Err(sqlx::Error::Database(_)) => connection.give_back(),
            Err(_) => {}
        }
    }

    fn pass_on(self: &Arc<Self>, mut connection: Borrowed<D>) {
        (connection.is_reusable, connection.writer) = (true, None);
        let mut relay = self.relay.lock();
        while let Some(call) = relay.waiting.pop_front() {
            match call.send(connection) {
                Ok(()) => return,
                Err(unsent) => connection = unsent,
            }
        }
        relay.spare.push(connection);
        drop(relay);
        let leftover = Leftover(Arc::clone(self));
        tokio::spawn(async move {
            tokio::task::yield_now().await;
            drop(leftover);
        });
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

/// Gives back one spare connection, even if its task is never run.
struct Leftover<D: Dialect>(Arc<SharedPool<D>>);

impl<D: Dialect> Drop for Leftover<D> {
    fn drop(&mut self) {
        let connection = self.0.relay.lock().spare.pop();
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
    statements: usize,
    writer: Option<OwnedSemaphorePermit>,
}

impl<D: Dialect> Borrowed<D> {
    fn new(connection: PoolConnection<D>, keeps_statements: bool) -> Self {
        let (commits, writer) = (Commits::Explicitly, None);
        Self { connection, keeps_statements, commits, is_reusable: false, statements: 0, writer }
            .in_use()
    }

    fn in_use(mut self) -> Self {
        // An embedded database is left in order by a dropped call, and may live in its connection.
        self.is_reusable = D::IS_EMBEDDED;
        self
    }

    /// Makes the connection fit for [`run`](Self::run), whatever state it is in.
    pub(super) async fn reset(&mut self) -> sqlx::Result<()> {
        D::unwind(&mut self.connection).await?;
        self.commits = D::reset(&mut self.connection).await?;
        Ok(())
    }

    /// Runs one statement, and commits it.
    pub(super) async fn run(&mut self, sql: &SqlStr, args: &[Arg<'_>]) -> sqlx::Result<SqlReply> {
        self.run_query(D::bind(sql, args)).await
    }

    pub(super) async fn run_query(&mut self, query: Query<D>) -> sqlx::Result<SqlReply> {
        self.commit(query, self.keeps_statements).await
    }

    /// As [`run`](Self::run), for a statement that is not worth keeping prepared.
    pub(super) async fn run_once(&mut self, sql: &SqlStr) -> sqlx::Result<SqlReply> {
        self.commit(D::bind(sql, &[]), false).await
    }

    async fn commit(&mut self, query: Query<D>, is_kept: bool) -> sqlx::Result<SqlReply> {
        self.statements += 1;
        if self.commits == Commits::Automatically && self.keeps_statements {
            D::run(&mut self.connection, query, is_kept).await
        } else {
            D::run_and_commit(&mut self.connection, query, is_kept).await
        }
    }

    pub(super) fn is_due_back(&self) -> bool {
        self.statements >= MOST_IN_A_ROW
    }

    pub(super) fn keeps_statements(&self) -> bool {
        self.keeps_statements
    }

    pub(super) fn give_back(mut self) {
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
