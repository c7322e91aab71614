//! A connection that may be inside a transaction. It returns to the pool clean, or not at all.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::acquire::finish;
use super::pool::{Borrowed, Turn};
use super::transacting::Transacting;

/// Longer than SQLite's default wait for its write lock.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Session<D: Transacting>(Option<(Borrowed<D>, Turn<D>)>);

impl<D: Transacting> Session<D> {
    pub(super) fn new(mut connection: Borrowed<D>, turn: Turn<D>) -> Self {
        connection.taint();
        Self(Some((connection, turn)))
    }

    /// Fails once the session is over.
    pub(super) fn connection(&mut self) -> sqlx::Result<&mut Borrowed<D>> {
        self.0.as_mut().map(|(connection, _)| connection).ok_or(sqlx::Error::PoolClosed)
    }

    /// For a connection whose transaction has ended.
    pub(super) fn give_back(&mut self) {
        let Some((mut connection, _turn)) = self.0.take() else { return };
        // What does not end at once goes on in a task.
        finish(async move {
            if D::tidy(&mut connection).await.is_ok() {
                connection.give_back();
            }
        })
        .now_or_never();
    }

    /// Ends whatever is open. If the statement fails, closing the connection has the same effect.
    pub(super) async fn clear(&mut self) {
        let Ok(connection) = self.connection() else { return };
        match D::clear(connection).await {
            Ok(()) => self.give_back(),
            Err(error) => {
                tracing::debug!(%error, "cannot roll back; closing the connection");
                self.0 = None;
            }
        }
    }

    /// A server's connection is closed. An embedded database may live in its connection, and the
    /// next writer must not start before this one has let go.
    pub(super) fn abandon(&mut self) {
        if let Some((mut connection, turn)) = self.0.take()
            && D::IS_EMBEDDED
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move {
                if let Ok(Ok(())) = timeout(CLEANUP_TIMEOUT, D::clear(&mut connection)).await {
                    connection.give_back();
                }
                drop(turn);
            });
        }
    }
}

impl<D: Transacting> Drop for Session<D> {
    fn drop(&mut self) {
        self.abandon();
    }
}
