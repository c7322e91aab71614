//! Getting a connection from the pool, in a way that survives the caller's deadline.
//!
//! sqlx abandons a half-made connection when `acquire` is dropped. If connecting takes longer than
//! `store_timeout`, as on a busy server that has just restarted, the pool would never fill, and the
//! abandoned attempts would keep the server busy.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// How long an attempt goes on without its caller.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Acquirer {
    /// For half the pool, so that attempts stuck on dead connections leave room for fresh ones.
    orphans: Arc<Semaphore>,
}

impl Acquirer {
    pub(super) fn new(max_connections: u32) -> Self {
        let orphans = (max_connections.div_ceil(2) as usize).min(Semaphore::MAX_PERMITS);
        Self { orphans: Arc::new(Semaphore::new(orphans)) }
    }

    pub(super) async fn acquire<D: Database>(
        &self,
        pool: &Pool<D>,
    ) -> sqlx::Result<PoolConnection<D>> {
        let mut attempt = Attempt { acquirer: self, unfinished: None };
        let result = attempt.unfinished.insert(Box::pin(pool.acquire())).await;
        attempt.unfinished = None;
        result
    }
}

struct Attempt<'a, D: Database> {
    acquirer: &'a Acquirer,
    unfinished: Option<BoxFuture<'static, sqlx::Result<PoolConnection<D>>>>,
}

impl<D: Database> Drop for Attempt<'_, D> {
    fn drop(&mut self) {
        if let Some(unfinished) = self.unfinished.take()
            && let Ok(permit) = Arc::clone(&self.acquirer.orphans).try_acquire_owned()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                // Dropping the connection puts it in the pool.
                drop(timeout(GRACE, unfinished).await);
                drop(permit);
            });
        }
    }
}

#[cfg(all(test, feature = "sqlite"))]
mod tests {
    use sqlx::sqlite::SqlitePoolOptions;

    use super::*;

    #[tokio::test]
    async fn the_pool_fills_although_connecting_outlasts_every_deadline() {
        let deadline = Duration::from_millis(50);
        let options = SqlitePoolOptions::new().after_connect(move |_, _| {
            Box::pin(async move {
                tokio::time::sleep(deadline * 4).await;
                Ok(())
            })
        });
        let (pool, acquirer) =
            (options.connect_lazy("sqlite::memory:").unwrap(), Acquirer::new(10));
        for _ in 0..200 {
            if let Ok(connection) = timeout(deadline, acquirer.acquire(&pool)).await {
                return drop(connection.unwrap());
            }
        }
        panic!("no attempt got a connection");
    }
}
