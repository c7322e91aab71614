//! One open connection, and what its replies have shown of the server at its other end.

use std::sync::atomic::{AtomicBool, Ordering};

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Pipeline, Value};
use tokio::sync::Notify;

use super::checkup::Checkup;
use super::failure;
use super::watch::Occasion;
use crate::store::StoreError;

pub(super) struct RedisSession {
    connection: MultiplexedConnection,
    /// Tells this connection from every other.
    pub(super) number: u64,
    /// Absent for a server that is only asked where the records are.
    pub(super) checkup: Option<Checkup>,
    /// It hangs up on a command that has no key, as twemproxy does.
    pub(super) hangs_up: bool,
    /// Set by every reply, so a busy connection needs no ping.
    pub(super) heard: AtomicBool,
    /// Told when the server answers as a replica. Its host name may lead to the new primary by now.
    pub(super) demoted: Notify,
}

impl RedisSession {
    pub(super) fn new(connection: MultiplexedConnection) -> Self {
        let (number, heard, demoted) = (rand::random(), false.into(), Notify::new());
        Self { connection, number, checkup: None, hangs_up: false, heard, demoted }
    }

    /// Sends one command. The server's errors are replies.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, StoreError> {
        let reply = self.connection.clone().send_packed_command(command).await;
        reply.inspect(|reply| self.note(reply)).map_err(failure::unanswered)
    }

    /// Sends the commands with no other between them, and gives one reply for each.
    pub(super) async fn exchange(&self, commands: Vec<Cmd>) -> Result<Vec<Value>, StoreError> {
        let (count, mut pipeline) = (commands.len(), Pipeline::with_capacity(commands.len()));
        for command in commands {
            pipeline.add_command(command);
        }
        let replies = self.connection.clone().send_packed_commands(&pipeline, 0, count).await;
        let replies = replies.map_err(failure::unanswered)?;
        replies.iter().for_each(|reply| self.note(reply));
        if replies.len() == count { Ok(replies) } else { Err(failure::unreadable()) }
    }

    fn note(&self, reply: &Value) {
        if !self.heard.load(Ordering::Relaxed) {
            self.heard.store(true, Ordering::Relaxed);
        }
        if failure::has_code(reply, "READONLY") {
            self.demoted.notify_waiters();
        }
    }

    pub(super) async fn check_up(&self, occasion: Occasion) -> Result<(), StoreError> {
        let Some(checkup) = &self.checkup else { return Ok(()) };
        checkup.run(occasion, |command| async move { self.send(&command).await }).await
    }

    pub(super) fn report_loss(&self) {
        if let Some(checkup) = &self.checkup {
            checkup.watch.report_loss();
        }
    }
}
