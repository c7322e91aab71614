//! Keeping the pool's connections alive through their callers' deadlines.
//!
//! A connection is lost if its caller leaves while it connects, pings or runs a statement. On a busy
//! server, callers reach the front of the pool's queue just as their time runs out. Each would then
//! cost a connection, and opening new ones would keep the server busy for as long as traffic lasts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// How long a connection gets to answer once its caller has gone.
pub(super) const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Acquirer {
    /// Callers queue here, where leaving is free. Those let through always finish their attempt.
    gate: Arc<Semaphore>,
}

impl Acquirer {
    pub(super) fn new(max_connections: u32) -> Self {
        let attempts = (max_connections as usize).clamp(1, Semaphore::MAX_PERMITS);
        Self { gate: Arc::new(Semaphore::new(attempts)) }
    }

    /// Runs `attempt`, which takes a connection from the pool.
    pub(super) async fn run<T: 'static>(
        &self,
        attempt: impl Future<Output = T> + Send + 'static,
    ) -> T {
        // The semaphore is never closed.
        let permit = Arc::clone(&self.gate).acquire_owned().await;
        // If nobody takes the connection, dropping it puts it in the pool.
        finish(async move {
            let _permit = permit;
            attempt.await
        })
        .await
    }
}

/// Runs `work`, which holds a place in the pool, and lets it end in a task if its caller leaves.
pub(super) async fn finish<T: 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let mut unfinished = Unfinished(None);
    let output = unfinished.0.insert(Box::pin(work)).await;
    unfinished.0 = None;
    output
}

struct Unfinished<T: 'static>(Option<BoxFuture<'static, T>>);

impl<T> Drop for Unfinished<T> {
    fn drop(&mut self) {
        if let Some(work) = self.0.take()
            && !std::thread::panicking()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move { drop(timeout(GRACE, work).await) });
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
            if let Ok(connection) = timeout(deadline, acquirer.run(pool.acquire())).await {
                return drop(connection.unwrap());
            }
        }
        panic!("no attempt got a connection");
    }
}
