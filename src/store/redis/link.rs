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

use super::credentials::RedisCredentials;
use super::endpoint::{Driver, Endpoint};
use super::failure::{self, refused};
use super::handshake::{self, Session};
use super::identity::ROLE_LASTS;
use super::server::Needs;
use super::{Task, pipeline};
use crate::store::StoreError;

/// How long a connection may be quiet before it is pinged.
const HEARTBEAT: Duration = Duration::from_millis(400);
/// The time after which a primary is asked again whether it is one.
const ROLE_CHECK: Duration = Duration::from_secs(1);
/// The least time between two attempts to connect.
const REDIAL: Duration = Duration::from_millis(100);
/// The least time allowed for the first attempt, when name caches are cold.
pub(super) const FIRST_DIAL: Duration = Duration::from_secs(5);

pub(super) struct Link {
    shared: Arc<Shared>,
    _keeper: Task,
}

struct Shared {
    endpoint: Endpoint,
    needs: Needs,
    response_timeout: Duration,
    state: watch::Sender<State>,
    /// Set by every reply, so a busy connection needs no ping.
    heard: AtomicBool,
    demoted: Notify,
}

enum State {
    /// An attempt that is likely to succeed is under way, so calls wait for it.
    Dialing,
    Up(Arc<Session>),
    Down(StoreError),
}

impl Link {
    /// Starts to connect, and returns at once.
    pub(super) fn open(
        endpoint: Endpoint,
        needs: impl Into<Needs>,
        response_timeout: Duration,
    ) -> Self {
        let shared = Arc::new(Shared {
            endpoint,
            needs: needs.into(),
            response_timeout,
            state: watch::Sender::new(State::Dialing),
            heard: AtomicBool::new(false),
            demoted: Notify::new(),
        });
        Self { _keeper: Task::spawn(Arc::clone(&shared).keep()), shared }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    /// The current session. While there is none, the error says why.
    pub(super) async fn session(&self) -> Result<Arc<Session>, StoreError> {
        let settled = self.shared.state.borrow().settled();
        let session = match settled {
            Some(settled) => settled?,
            None => Box::pin(self.dialed()).await?,
        };
        // The heartbeat keeps this fresh, unless the runtime has been idle.
        if let Some(role) = session.role.as_ref().filter(|role| role.is_older_than(ROLE_LASTS)) {
            Box::pin(role.confirm(|question| session.ask(question))).await?;
        }
        Ok(session)
    }

    pub(super) async fn connection(&self) -> Result<MultiplexedConnection, StoreError> {
        Ok(self.session().await?.connection.clone())
    }

    async fn dialed(&self) -> Result<Arc<Session>, StoreError> {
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

    /// Sends commands of `session` with no other between them, and gives each reply.
    pub(super) async fn exchange(
        &self,
        session: &Session,
        commands: Vec<Cmd>,
    ) -> Result<Vec<Value>, StoreError> {
        let replies = pipeline::exchange(&mut session.connection.clone(), commands).await?;
        replies.iter().for_each(|reply| self.note(reply));
        Ok(replies)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.shared.state.borrow(), State::Down(_))
    }

    pub(super) fn swaps_together(&self) -> bool {
        matches!(&*self.shared.state.borrow(), State::Up(up) if up.abilities.swaps_together)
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

impl State {
    fn settled(&self) -> Option<Result<Arc<Session>, StoreError>> {
        match self {
            Self::Dialing => None,
            Self::Up(session) => Some(Ok(Arc::clone(session))),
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
            match self.connect(limit).await {
                Ok((session, driver, credentials)) => {
                    if was_lost {
                        tracing::info!(server, "connected to Redis again");
                    }
                    let session = Arc::new(session);
                    self.state.send_replace(State::Up(Arc::clone(&session)));
                    self.serve(&session, driver, credentials).await;
                    tracing::warn!(server, "lost the connection to Redis");
                    was_lost = true;
                }
                Err(error) => drop(self.state.send_replace(State::Down(error))),
            }
            limit = usual_limit;
            sleep_until(next_attempt).await;
        }
    }

    async fn connect(
        &self,
        limit: Duration,
    ) -> Result<(Session, Driver, Option<RedisCredentials>), StoreError> {
        let credentials = self.endpoint.credentials().await?;
        let opening = handshake::open(&self.endpoint, credentials.as_ref(), self.needs, limit);
        let (session, driver) = opening.await?;
        Ok((session, driver, credentials))
    }

    /// Drives the connection until it is of no more use.
    async fn serve(&self, session: &Session, mut driver: Driver, login: Option<RedisCredentials>) {
        let next = tokio::select! {
            biased;
            () = &mut driver => State::Dialing,
            () = self.demoted.notified() => State::Dialing,
            next = self.watch(session) => next,
            next = self.stay_logged_in(session, login) => next,
        };
        self.state.send_replace(next);
    }

    /// Ends when the server falls silent, or has become a replica.
    async fn watch(&self, session: &Session) -> State {
        loop {
            sleep(HEARTBEAT).await;
            let role = session.role.as_ref().filter(|role| role.is_older_than(ROLE_CHECK));
            if self.heard.swap(false, Ordering::Relaxed) && role.is_none() {
                continue;
            }
            let is_demoted = async {
                match role {
                    Some(role) => role.is_demoted(|question| session.ask(question)).await,
                    None => session.ask(redis::cmd("PING")).await.map(|_| false),
                }
            };
            match timeout(self.response_timeout, is_demoted).await {
                Ok(Ok(true)) => return State::Dialing,
                Err(_) if !self.heard.load(Ordering::Relaxed) => {
                    return State::Down(failure::silent(&self.endpoint));
                }
                _ => {}
            }
        }
    }

    /// Logs in again whenever the credentials change, since hosts end a session whose token expires.
    async fn stay_logged_in(&self, session: &Session, login: Option<RedisCredentials>) -> State {
        let Some(mut login) = login else {
            return std::future::pending().await;
        };
        loop {
            sleep(login.refresh_after).await;
            let Ok(Some(latest)) = self.endpoint.credentials().await else { continue };
            if latest.is_same_login(&login)
                || matches!(session.ask(latest.auth()).await, Ok(Value::Okay))
            {
                login = latest;
            } else {
                // The server's own words are left out: they can quote the password.
                tracing::warn!(server = %self.endpoint, "Redis did not take the new credentials");
            }
        }
    }

    fn closed(&self) -> StoreError {
        refused(format!("the connection to Redis at {} is closed", self.endpoint))
    }
}
