//! What a server says about itself: its role, its process, and whether it can evict records.

use std::time::Duration;

use redis::{Cmd, InfoDict, Value};

use super::failure::unfit;
use crate::store::StoreError;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Question {
    /// More hosts allow `INFO` than `CONFIG`.
    Info,
    /// It gives only the role, and needs no permission. Dragonfly takes it as a request for RESP2,
    /// so it is never sent on the application's own connection.
    Hello,
}

impl Question {
    pub(super) fn command(self) -> Cmd {
        redis::cmd(match self {
            Self::Info => "INFO",
            Self::Hello => "HELLO",
        })
    }
}

/// Any part can be missing, since hosts and proxies hide what they like.
#[derive(Debug, Default)]
pub(super) struct ServerInfo {
    /// A replica with `replica-read-only no` takes writes that its primary never sees, so only
    /// asking tells the two apart.
    pub(super) is_replica: Option<bool>,
    pub(super) is_sentinel: bool,
    pub(super) is_standalone: bool,
    pub(super) major_version: Option<u32>,
    /// Changes with every restart.
    pub(super) run_id: Option<String>,
    /// Changes when the server takes another server's data, and when it gets its first replica.
    pub(super) replication_id: Option<String>,
    pub(super) uptime: Option<Duration>,
    pub(super) answers_info: bool,
    eviction_policy: Option<String>,
    max_memory: Option<u64>,
}

impl ServerInfo {
    /// Adds what the reply tells. An error tells nothing.
    pub(super) fn read(&mut self, question: Question, reply: &Value) {
        let text = |value| redis::from_redis_value_ref::<String>(value).ok();
        let (role, mode, version) = match question {
            Question::Hello => {
                let field = |name| {
                    let mut fields = reply.as_map_iter()?;
                    text(fields.find(|(key, _)| text(key).as_deref() == Some(name))?.1)
                };
                (field("role"), field("mode"), field("version"))
            }
            Question::Info => {
                let Ok(info) = redis::from_redis_value_ref::<InfoDict>(reply) else { return };
                self.answers_info = true;
                self.run_id = info.get("run_id");
                self.replication_id = info.get("master_replid");
                self.uptime = info.get("uptime_in_seconds").map(Duration::from_secs);
                self.eviction_policy = info.get("maxmemory_policy");
                self.max_memory = info.get("maxmemory");
                let mode = info.get("redis_mode").or_else(|| info.get("server_mode"));
                (info.get("role"), mode, info.get("redis_version"))
            }
        };
        self.is_replica = role.map(|role| role == "slave" || role.contains("replica"));
        self.is_sentinel |= mode.as_deref() == Some("sentinel");
        self.is_standalone |= mode.as_deref() == Some("standalone");
        let major_version = version.and_then(|version| version.split('.').next()?.parse().ok());
        self.major_version = major_version.or(self.major_version);
    }

    /// Fails unless the server has said that it never evicts a key.
    pub(super) fn rule_out_eviction(&self, server: &str) -> Result<(), StoreError> {
        let problem = match self.eviction_policy.as_deref() {
            Some("noeviction") => return Ok(()),
            Some(_) if self.max_memory == Some(0) => return Ok(()),
            Some(policy) => format!(
                "can evict records, because its maxmemory-policy is {policy}, and an evicted \
                 submit can run twice; set maxmemory-policy to noeviction"
            ),
            None if self.answers_info => {
                "does not say whether it can evict records, because its INFO has no \
                 maxmemory_policy; set the policy to noeviction at your host, and then call \
                 skip_eviction_check() on the store's builder"
                    .to_owned()
            }
            None => "does not say whether it can evict records, because it refuses INFO; allow \
                     +info, or set maxmemory-policy to noeviction and call skip_eviction_check() \
                     on the store's builder"
                .to_owned(),
        };
        Err(unfit(format!("Redis at {server} {problem}")))
    }
}
