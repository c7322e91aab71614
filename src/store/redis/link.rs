//! One connection to one server, watched and replaced by a background task.
//!
//! A link never resends. So a command that finds it down is certain not to have landed, and any
//! other error reply is the server's verdict on the only copy.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use redis::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::checkup::{Checkup, HEARTBEAT};
use super::credentials::RedisCredentials;
use super::endpoint::Endpoint;
use super::failure::{self, refused};
use super::handshake::{self, LinkNeeds};
use super::runtimes::OwnedTask;
use super::session::RedisSession;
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
        if session.checkup.as_ref().is_some_and(Checkup::is_overdue) {
            Box::pin(session.check_up(Occasion::Routine)).await?;
            session.report_loss();
        }
        Ok(session)
    }

    async fn dialed(&self) -> Result<Arc<RedisSession>, StoreError> {
        let mut states = self.shared.state.subscribe();
        let state = states.wait_for(|state| !matches!(state, LinkState::Dialing)).await;
        state.ok().and_then(|state| state.settled()).unwrap_or_else(|| {
            Err(refused(format!("the connection to Redis at {} is closed", self.endpoint())))
        })
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(*self.shared.state.borrow(), LinkState::Down(_))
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
        let usual_limit = self.response_timeout * 3 / 2;
        let mut limit = usual_limit.max(FIRST_DIAL);
        let mut occasion = Occasion::FirstConnection;
        loop {
            let next_attempt = Instant::now() + REDIAL;
            match self.serve(occasion, limit).await {
                Ok(()) => occasion = Occasion::Reconnection,
                Err(error) => drop(self.state.send_replace(LinkState::Down(error))),
            }
            limit = usual_limit;
            sleep_until(next_attempt).await;
        }
    }

    /// Opens a connection, and drives it until it is of no more use.
    async fn serve(&self, occasion: Occasion, limit: Duration) -> Result<(), StoreError> {
        let (endpoint, needs) = (&self.endpoint, self.needs.as_ref());
        let login = endpoint.credentials().await?;
        let (session, mut driver) =
            handshake::open(endpoint, login.as_ref(), needs, occasion, limit).await?;
        let server = endpoint.to_string();
        if occasion == Occasion::Reconnection {
            tracing::info!(server, "connected to Redis again");
        }
        let session = Arc::new(session);
        // In one step, so that neither the restore nor a call comes before the other.
        self.state.send_modify(|state| {
            *state = LinkState::Up(Arc::clone(&session));
            session.report_loss();
        });
        let next = tokio::select! {
            biased;
            () = &mut driver => LinkState::Dialing,
            () = session.demoted.notified() => LinkState::Dialing,
            next = self.watch(&session) => next,
            next = self.stay_logged_in(&session, login) => next,
        };
        self.state.send_replace(next);
        tracing::warn!(server, "lost the connection to Redis");
        Ok(())
    }

    /// Ends when the server falls silent, or has become a replica.
    async fn watch(&self, session: &RedisSession) -> LinkState {
        loop {
            sleep(HEARTBEAT).await;
            let was_heard = session.heard.swap(false, Ordering::Relaxed);
            let is_heard = || session.heard.load(Ordering::Relaxed);
            let heartbeat = async {
                session.check_up(Occasion::Routine).await?;
                if !was_heard && !is_heard() {
                    session.send(&redis::cmd("PING")).await?;
                }
                Ok(())
            };
            let result = timeout(self.response_timeout, heartbeat).await;
            session.report_loss();
            match result {
                Ok(Err(error)) if failure::is_unfit(&error) => return LinkState::Dialing,
                Err(_) if !is_heard() => return LinkState::Down(failure::silent(&self.endpoint)),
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
                || matches!(session.send(&latest.auth()).await, Ok(Value::Okay))
            {
                login = latest;
            } else {
                // The server's own words are left out: they can quote the password.
                tracing::warn!(server = %self.endpoint, "Redis rejected the new credentials");
            }
        }
    }
}
