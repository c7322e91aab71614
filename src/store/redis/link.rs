//! One connection to one server, watched and replaced by a background task.
//!
//! A link never resends. So a command that finds it down is certain not to have landed, and any
//! other error reply is the server's verdict on the only copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Task;
use super::endpoint::{Driver, Endpoint};
use super::failure::{self, refused};
use super::pipeline;
use super::server::Role;
use crate::store::StoreError;

/// How long a connection may be quiet before it is pinged.
const HEARTBEAT: Duration = Duration::from_millis(400);
/// The least time between two attempts to connect.
const REDIAL: Duration = Duration::from_millis(100);
/// The least time allowed for the first attempt, when name caches are cold.
pub(super) const FIRST_DIAL: Duration = Duration::from_secs(5);

pub(super) struct Link {
    shared: Arc<Shared>,
    keeper: Task,
}

struct Shared {
    endpoint: Endpoint,
    role: Role,
    response_timeout: Duration,
    state: watch::Sender<State>,
    /// Set by every reply, so a busy connection needs no ping.
    heard: AtomicBool,
    demoted: Notify,
}

enum State {
    /// An attempt that is likely to succeed is under way, so calls wait for it.
    Dialing,
    /// The number tells this connection from every other.
    Up(MultiplexedConnection, u64),
    Down(StoreError),
}

impl Link {
    /// Starts to connect, and returns at once.
    pub(super) fn open(endpoint: Endpoint, role: Role, response_timeout: Duration) -> Self {
        let shared = Arc::new(Shared {
            endpoint,
            role,
            response_timeout,
            state: watch::Sender::new(State::Dialing),
            heard: AtomicBool::new(false),
            demoted: Notify::new(),
        });
        Self { keeper: Task::spawn(Arc::clone(&shared).keep()), shared }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    /// The current connection. While there is none, the error says why.
    pub(super) async fn connection(&self) -> Result<MultiplexedConnection, StoreError> {
        Ok(self.numbered().await?.0)
    }

    async fn numbered(&self) -> Result<(MultiplexedConnection, u64), StoreError> {
        let settled = self.shared.state.borrow().settled();
        match settled {
            Some(settled) => settled,
            None => Box::pin(self.dialed()).await,
        }
    }

    async fn dialed(&self) -> Result<(MultiplexedConnection, u64), StoreError> {
        let mut states = self.shared.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, State::Dialing)).await;
        state.ok().and_then(|state| state.settled()).unwrap_or_else(|| Err(self.shared.closed()))
    }

    /// Sends one command. The server's errors are replies.
    pub(super) async fn send(&self, command: &Cmd) -> Result<Value, StoreError> {
        let mut connection = self.connection().await?;
        let reply = connection.send_packed_command(command).await.map_err(failure::unanswered)?;
        self.note(&reply);
        Ok(reply)
    }

    /// Sends commands with no other between them. Gives the connection's number, and each reply.
    pub(super) async fn exchange(
        &self,
        commands: Vec<Cmd>,
    ) -> Result<(u64, Vec<Value>), StoreError> {
        let (mut connection, number) = self.numbered().await?;
        let replies = pipeline::exchange(&mut connection, commands).await?;
        replies.iter().for_each(|reply| self.note(reply));
        Ok((number, replies))
    }

    #[cfg(feature = "redis-cluster")]
    pub(super) fn is_down(&self) -> bool {
        matches!(*self.shared.state.borrow(), State::Down(_))
    }

    /// Takes in what a reply says about the connection.
    pub(super) fn note(&self, reply: &Value) {
        if !self.shared.heard.load(Ordering::Relaxed) {
            self.shared.heard.store(true, Ordering::Relaxed);
        }
        if failure::has_code(reply, "READONLY") {
            // The host name may lead to the new primary by now.
            self.shared.demoted.notify_waiters();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.keeper.stop();
    }
}

impl State {
    fn settled(&self) -> Option<Result<(MultiplexedConnection, u64), StoreError>> {
        match self {
            Self::Dialing => None,
            Self::Up(connection, number) => Some(Ok((connection.clone(), *number))),
            Self::Down(error) => Some(Err(error.clone())),
        }
    }
}

impl Shared {
    async fn keep(self: Arc<Self>) {
        let server = self.endpoint.to_string();
        let usual_limit = self.response_timeout * 3 / 2;
        let mut limit = usual_limit.max(FIRST_DIAL);
        let mut was_lost = false;
        loop {
            let next_attempt = Instant::now() + REDIAL;
            match timeout(limit, self.connect()).await.unwrap_or_else(|_| Err(self.silent())) {
                Ok((connection, driver)) => {
                    if was_lost {
                        tracing::info!(server, "connected to Redis again");
                    }
                    self.state.send_replace(State::Up(connection.clone(), rand::random()));
                    self.serve(connection, driver).await;
                    tracing::warn!(server, "lost the connection to Redis");
                    was_lost = true;
                }
                Err(error) => drop(self.state.send_replace(State::Down(error))),
            }
            limit = usual_limit;
            sleep_until(next_attempt).await;
        }
    }

    async fn connect(&self) -> Result<(MultiplexedConnection, Driver), StoreError> {
        let (mut connection, mut driver) = self.endpoint.dial().await?;
        let confirmed = tokio::select! {
            biased;
            confirmed = self.role.confirm(&mut connection) => confirmed,
            () = &mut driver => Err(self.closed()),
        };
        match confirmed {
            Ok(()) => Ok((connection, driver)),
            Err(error) => {
                let message = format!("cannot use Redis at {}: {error}", self.endpoint);
                Err(failure::refused_by(message, error))
            }
        }
    }

    /// Drives the connection until it is of no more use.
    async fn serve(&self, connection: MultiplexedConnection, mut driver: Driver) {
        let next = tokio::select! {
            biased;
            () = &mut driver => State::Dialing,
            () = self.demoted.notified() => State::Dialing,
            () = self.falls_silent(connection) => State::Down(self.silent()),
        };
        self.state.send_replace(next);
    }

    async fn falls_silent(&self, mut connection: MultiplexedConnection) {
        let ping = redis::cmd("PING");
        loop {
            sleep(HEARTBEAT).await;
            if self.heard.swap(false, Ordering::Relaxed) {
                continue;
            }
            let pong = timeout(self.response_timeout, connection.send_packed_command(&ping)).await;
            if pong.is_err() && !self.heard.load(Ordering::Relaxed) {
                return;
            }
        }
    }

    fn silent(&self) -> StoreError {
        refused(format!("Redis at {} does not answer", self.endpoint))
    }

    fn closed(&self) -> StoreError {
        refused(format!("the connection to Redis at {} is closed", self.endpoint))
    }
}
