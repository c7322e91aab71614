//! What a server says that it is, and whether it is still a primary.
//!
//! A replica with `replica-read-only no` takes writes that its primary never sees, so only asking
//! tells the two apart. `HELLO` comes first, since it needs no permission.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use redis::{Cmd, InfoDict, Value};

use super::failure::{refused_by, unfit};
use crate::store::StoreError;

/// How long a server's word that it is a primary is good for.
pub(super) const ROLE_LASTS: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Question {
    Hello,
    Info,
}

impl Question {
    pub(super) const IN_ORDER: [Self; 2] = [Self::Hello, Self::Info];

    pub(super) fn command(self) -> Cmd {
        match self {
            // With no version, it leaves the connection's protocol as it is.
            Self::Hello => redis::cmd("HELLO"),
            Self::Info => redis::cmd("INFO"),
        }
    }

    /// What the reply tells, if it is an answer.
    pub(super) fn read(self, reply: &Value) -> Option<Identity> {
        let text = |value| redis::from_redis_value_ref::<String>(value).ok();
        let (role, mode, version) = match self {
            Self::Hello => {
                let field = |name| {
                    let mut fields = reply.as_map_iter()?;
                    text(fields.find(|(key, _)| text(key).as_deref() == Some(name))?.1)
                };
                (field("role"), field("mode"), field("version"))
            }
            Self::Info => {
                let info: InfoDict = redis::from_redis_value_ref(reply).ok()?;
                let mode = info.get("redis_mode").or_else(|| info.get("server_mode"));
                (info.get("role"), mode, info.get("redis_version"))
            }
        };
        let is_sentinel = mode.as_deref() == Some("sentinel");
        (role.is_some() || is_sentinel).then(|| Identity {
            question: self,
            is_replica: role.is_some_and(|role| role == "slave" || role.contains("replica")),
            is_sentinel,
            is_standalone: mode.as_deref() == Some("standalone"),
            major_version: version.and_then(|version| version.split('.').next()?.parse().ok()),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Identity {
    /// The question that this server answers.
    pub(super) question: Question,
    pub(super) is_replica: bool,
    pub(super) is_sentinel: bool,
    pub(super) is_standalone: bool,
    pub(super) major_version: Option<u32>,
}

pub(super) fn replica() -> StoreError {
    unfit("the Redis server is a replica, not the primary")
}

/// When a server last said that it is a primary.
pub(super) struct RoleWatch {
    question: Question,
    start: Instant,
    /// Milliseconds after `start`.
    confirmed: AtomicU64,
}

impl RoleWatch {
    pub(super) fn new(question: Question) -> Self {
        Self { question, start: Instant::now(), confirmed: AtomicU64::new(0) }
    }

    pub(super) fn is_older_than(&self, age: Duration) -> bool {
        self.start.elapsed() > Duration::from_millis(self.confirmed.load(Ordering::Relaxed)) + age
    }

    /// Asks again before a call, which is refused unless the server may still be the primary.
    pub(super) async fn confirm<F>(&self, send: impl FnOnce(Cmd) -> F) -> Result<(), StoreError>
    where
        F: Future<Output = Result<Value, StoreError>>,
    {
        match self.is_demoted(send).await {
            Ok(false) => Ok(()),
            Ok(true) => Err(replica()),
            Err(error) => Err(refused_by(error.to_string(), error)),
        }
    }

    /// Asks again by way of `send`, and gives whether the server has become a replica. An error
    /// reply confirms nothing, so the next call asks again.
    pub(super) async fn is_demoted<F>(
        &self,
        send: impl FnOnce(Cmd) -> F,
    ) -> Result<bool, StoreError>
    where
        F: Future<Output = Result<Value, StoreError>>,
    {
        let asked = crate::store::millis(self.start.elapsed());
        let identity = self.question.read(&send(self.question.command()).await?);
        if identity.is_some_and(|identity| !identity.is_replica) {
            self.confirmed.fetch_max(asked, Ordering::Relaxed);
        }
        Ok(identity.is_some_and(|identity| identity.is_replica))
    }
}
