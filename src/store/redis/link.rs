//! One connection to one server, watched and replaced by a background task.
//!
//! A link never resends. So a command that finds it down is certain not to have landed, and any
//! other error reply is the server's verdict on the only copy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::{Cmd, Value};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::checkup::{CheckupResult, HEARTBEAT};
use super::command;
use super::credentials::RedisCredentials;
use super::endpoint::{Endpoint, SocketDriver};
use super::failure::{self, refused};
use super::handshake::{self, LinkNeeds, RedisSession};
use super::runtimes::OwnedTask;
use super::watch::Occasion;
use crate::store::StoreError;

/// The least time between two attempts to connect.
const REDIAL: Duration = Duration::from_millis(100);
/// The least time allowed for the first attempt, when name caches are cold.
pub(super) const FIRST_DIAL: Duration = Duration::from_secs(5);

pub(super) struct Link {
    shared: Arc<LinkKeeper>,
    _keeper: OwnedTask,
}

struct LinkKeeper {
    endpoint: Endpoint,
    needs: Option<LinkNeeds>,
    response_timeout: Duration,
    state: watch::Sender<LinkState>,
    /// Set by every reply, so a busy connection needs no ping.
    heard: AtomicBool,
    demoted: Notify,
}

enum LinkState {
    /// An attempt that is likely to succeed is under way, so calls wait for it.
    Dialing,
    Up(Arc<RedisSession>),
    Down(StoreError),
}

impl Link {
    /// Starts to connect, and returns at once. With no `needs`, the server only has to answer.
    pub(super) fn open(
        endpoint: Endpoint,
        needs: Option<LinkNeeds>,
        response_timeout: Duration,
    ) -> Self {
        let shared = Arc::new(LinkKeeper {
            endpoint,
            needs,
            response_timeout,
            state: watch::Sender::new(LinkState::Dialing),
            heard: AtomicBool::new(false),
            demoted: Notify::new(),
        });
        Self { _keeper: OwnedTask::spawn(Arc::clone(&shared).keep()), shared }
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.shared.endpoint
    }

    /// The current session. While there is none, the error says why.
    pub(super) async fn session(&self) -> Result<Arc<RedisSession>, StoreError> {
        let settled = self.shared.state.borrow().settled();
        let session = match settled {
            Some(settled) => settled?,
            None => Box::pin(self.dialed()).await?,
        };
        if let Some(checkup) = session.checkup.as_ref().filter(|checkup| checkup.is_overdue()) {
            Box::pin(checkup.confirm(Occasion::Routine, |command| session.ask(command))).await?;
            session.report_loss();
        }
        Ok(session)
    }

    async fn dialed(&self) -> Result<Arc<RedisSession>, StoreError> {
        let mut states = self.shared.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, LinkState::Dialing)).await;
        state.ok().and_then(|state| state.settled()).unwrap_or_else(|| Err(self.shared.closed()))
    }

    /// Sends one command. The server's errors are replies.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    pub(super) async fn ask(&self, command: &Cmd) -> Result<Value, StoreError> {
        self.send(&*self.session().await?, command).await
    }

    /// Sends one command on `session`. The server's errors are replies.
    pub(super) async fn send(
        &self,
        session: &RedisSession,
        command: &Cmd,
    ) -> Result<Value, StoreError> {
        let mut connection = session.connection.clone();
        let reply = connection.send_packed_command(command).await.map_err(failure::unanswered)?;
        self.note(&reply);
        Ok(reply)
    }

    /// Sends commands of `session` with no other between them, and gives each reply.
    pub(super) async fn exchange(
        &self,
        session: &RedisSession,
        commands: Vec<Cmd>,
    ) -> Result<Vec<Value>, StoreError> {
        let replies = command::exchange(&mut session.connection.clone(), commands).await?;
        replies.iter().for_each(|reply| self.note(reply));
        Ok(replies)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.shared.state.borrow(), LinkState::Down(_))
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

impl LinkState {
    fn settled(&self) -> Option<Result<Arc<RedisSession>, StoreError>> {
        match self {
            Self::Dialing => None,
            Self::Up(session) => Some(Ok(Arc::clone(session))),
            Self::Down(error) => Some(Err(error.clone())),
        }
    }
}

impl LinkKeeper {
    async fn keep(self: Arc<Self>) {
        let server = self.endpoint.to_string();
        let usual_limit = self.response_timeout * 3 / 2;
        let mut limit = usual_limit.max(FIRST_DIAL);
        let mut occasion = Occasion::FirstConnection;
        loop {
            let next_attempt = Instant::now() + REDIAL;
            match self.connect(occasion, limit).await {
                Ok((session, driver, credentials)) => {
                    if occasion == Occasion::Reconnection {
                        tracing::info!(server, "connected to Redis again");
                    }
                    let session = Arc::new(session);
                    // In one step, so that neither the restore nor a call comes before the other.
                    self.state.send_modify(|state| {
                        *state = LinkState::Up(Arc::clone(&session));
                        session.report_loss();
                    });
                    self.serve(&session, driver, credentials).await;
                    tracing::warn!(server, "lost the connection to Redis");
                    occasion = Occasion::Reconnection;
                }
                Err(error) => drop(self.state.send_replace(LinkState::Down(error))),
            }
            limit = usual_limit;
            sleep_until(next_attempt).await;
        }
    }

    async fn connect(
        &self,
        occasion: Occasion,
        limit: Duration,
    ) -> Result<(RedisSession, SocketDriver, Option<RedisCredentials>), StoreError> {
        let credentials = self.endpoint.credentials().await?;
        let needs = self.needs.as_ref();
        let opening = handshake::open(&self.endpoint, credentials.as_ref(), needs, occasion, limit);
        let (session, driver) = opening.await?;
        Ok((session, driver, credentials))
    }

    /// Drives the connection until it is of no more use.
    async fn serve(
        &self,
        session: &RedisSession,
        mut driver: SocketDriver,
        login: Option<RedisCredentials>,
    ) {
        let next = tokio::select! {
            biased;
            () = &mut driver => LinkState::Dialing,
            () = self.demoted.notified() => LinkState::Dialing,
            next = self.watch(session) => next,
            next = self.stay_logged_in(session, login) => next,
        };
        self.state.send_replace(next);
    }

    /// Ends when the server falls silent, or has become a replica.
    async fn watch(&self, session: &RedisSession) -> LinkState {
        loop {
            sleep(HEARTBEAT).await;
            let was_heard = self.heard.swap(false, Ordering::Relaxed);
            let ask = |command| session.ask(command);
            let heartbeat = async {
                let result = match &session.checkup {
                    Some(checkup) => checkup.run(Occasion::Routine, ask).await?,
                    None => CheckupResult::Skipped,
                };
                if result == CheckupResult::Skipped && !was_heard {
                    session.ask(redis::cmd("PING")).await?;
                }
                Ok::<_, StoreError>(result)
            };
            let result = timeout(self.response_timeout, heartbeat).await;
            session.report_loss();
            match result {
                Ok(Ok(CheckupResult::Demoted)) => return LinkState::Dialing,
                Err(_) if !self.heard.load(Ordering::Relaxed) => {
                    return LinkState::Down(failure::silent(&self.endpoint));
                }
                _ => {}
            }
        }
    }

    /// Logs in again whenever the credentials change, since hosts end a session whose token expires.
    async fn stay_logged_in(
        &self,
        session: &RedisSession,
        login: Option<RedisCredentials>,
    ) -> LinkState {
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
                tracing::warn!(server = %self.endpoint, "Redis rejected the new credentials");
            }
        }
    }

    fn closed(&self) -> StoreError {
        refused(format!("the connection to Redis at {} is closed", self.endpoint))
    }
}
