//! Keeping a server that can evict records from filling up.
//!
//! A submit whose record is evicted can run twice. So such a server counts as full a little before
//! it would begin to evict: claims are refused, and everything else goes on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use redis::{Cmd, InfoDict, Value};
use tokio::time::sleep;

use super::link::Link;

/// How often a server that can evict is asked how full it is.
const LEVEL_CHECK: Duration = Duration::from_secs(1);
/// How often any other is asked whether its policy has changed.
const POLICY_CHECK: Duration = Duration::from_secs(5);
/// How often one that declines to say is asked again, since its rights can change.
const HIDDEN_CHECK: Duration = Duration::from_secs(60);

const FULL: &[u8] = b"-OOM Redis is close to maxmemory, where it would evict records; \
                      set maxmemory-policy to noeviction\r\n";

/// What a server last said of its memory.
#[derive(Default)]
pub(super) struct Eviction {
    is_hidden: AtomicBool,
    is_possible: AtomicBool,
    is_near: AtomicBool,
}

impl Eviction {
    /// More hosts allow `INFO` than `CONFIG`.
    pub(super) fn question() -> Cmd {
        redis::cmd("INFO").arg("memory").take()
    }

    /// Takes in the reply to [`question`](Self::question), and logs what has become worse.
    pub(super) fn note(&self, server: &str, reply: Value) {
        if ["LOADING", "BUSY"].iter().any(|code| super::failure::has_code(&reply, code)) {
            return;
        }
        let info: Option<InfoDict> = redis::from_redis_value(reply).ok();
        let bytes = |name| info.as_ref().and_then(|info| info.get::<u64>(name));
        let Some(policy) = info.as_ref().and_then(|info| info.get::<String>("maxmemory_policy"))
        else {
            return self.note_hidden(server);
        };
        self.is_hidden.store(false, Ordering::Relaxed);
        let is_possible = policy != "noeviction" && bytes("maxmemory") != Some(0);
        if !self.is_possible.swap(is_possible, Ordering::Relaxed) && is_possible {
            tracing::warn!(
                server,
                policy,
                "Redis can evict records, and a submit whose record is evicted can run twice; \
                 set maxmemory-policy to noeviction"
            );
        }
        let exempt = bytes("mem_not_counted_for_evict").unwrap_or(0);
        let level = bytes("used_memory").zip(bytes("maxmemory"));
        let is_near = is_possible
            && level.is_some_and(|(used, most)| used.saturating_sub(exempt) >= most / 8 * 7);
        if !self.is_near.swap(is_near, Ordering::Relaxed) && is_near {
            tracing::error!(
                server,
                policy,
                "Redis is close to maxmemory, where it would evict records; \
                 set maxmemory-policy to noeviction"
            );
        }
    }

    fn note_hidden(&self, server: &str) {
        self.is_near.store(false, Ordering::Relaxed);
        let is_news = !self.is_hidden.swap(true, Ordering::Relaxed);
        if is_news && self.is_possible.load(Ordering::Relaxed) {
            tracing::warn!(server, "Redis can evict records, and no longer says how full it is");
        } else if is_news {
            tracing::debug!(server, "Redis hides its eviction policy");
        }
    }

    /// What a full server would answer to a claim, if this one must count as full.
    pub(super) fn refusal(&self) -> Option<Value> {
        self.is_near.load(Ordering::Relaxed).then(|| redis::parse_redis_value(FULL).ok())?
    }

    pub(super) async fn watch(self: Arc<Self>, link: Arc<Link>) {
        let server = link.endpoint().to_string();
        loop {
            let is_possible = self.is_possible.load(Ordering::Relaxed);
            let pause = match (is_possible, self.is_hidden.load(Ordering::Relaxed)) {
                (true, _) => LEVEL_CHECK,
                (false, false) => POLICY_CHECK,
                (false, true) => HIDDEN_CHECK,
            };
            sleep(pause).await;
            if let Ok(session) = link.session().await
                && !session.hangs_up
                && let Ok(reply) = session.ask(Self::question()).await
            {
                self.note(&server, reply);
            }
        }
    }
}
