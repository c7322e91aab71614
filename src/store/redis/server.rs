//! What a server is asked when a connection to it opens.

use redis::Value;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, InfoDict};

use super::{command, failure};
use crate::store::{StoreError, StoreErrorKind};

/// What a server must be for a connection to it to be of use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It takes writes to any key.
    Primary,
    /// It answers: a Sentinel, or a cluster's node, which redirects what is not its own.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    Any,
}

impl Role {
    pub(super) async fn confirm(
        self,
        connection: &mut MultiplexedConnection,
    ) -> Result<(), StoreError> {
        let question = if self == Self::Primary { command::probe() } else { redis::cmd("PING") };
        accept(connection.send_packed_command(&question).await.map_err(failure::unanswered)?)
    }
}

/// Judges the reply to a probe. A primary that is full, or short of replicas, is still the primary.
pub(super) fn accept(reply: Value) -> Result<(), StoreError> {
    if failure::has_code(&reply, "NOREPLICAS") || failure::has_code(&reply, "MISCONF") {
        return Ok(());
    }
    let error = failure::of_reply(reply);
    if error.kind() == StoreErrorKind::Refused { Err(error) } else { Ok(()) }
}

/// Asks for the memory settings. More hosts allow `INFO` than `CONFIG`.
pub(super) fn memory_settings() -> Cmd {
    redis::cmd("INFO").arg("memory").take()
}

/// Warns if the reply to [`memory_settings`] shows that records can be evicted.
pub(super) fn warn_of_eviction(server: &str, reply: Value) {
    let info: Option<InfoDict> = redis::from_redis_value(reply).ok();
    let setting = |name| info.as_ref().and_then(|info| info.get::<String>(name));
    match setting("maxmemory_policy") {
        None => tracing::debug!(server, "Redis hides its eviction policy"),
        Some(policy) if policy == "noeviction" || setting("maxmemory").as_deref() == Some("0") => {}
        Some(policy) => tracing::warn!(
            server,
            policy,
            "Redis can evict records, and a submit whose record is evicted can run twice; \
             set maxmemory-policy to noeviction"
        ),
    }
}
