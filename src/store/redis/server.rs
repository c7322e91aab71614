//! What a server must be able to do, checked on each new connection without writing anything.

use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, Value};

use super::command::{self, Key, PROBE};
use super::failure::{self, unfit, unfit_by};
use super::identity::{self, Identity};
use super::script::Naming;
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind, Write};

/// Scripts on older servers cannot count on a key to stay while they run.
const OLDEST_VERSION: u32 = 5;
/// Keys, in as many slots, that show whether a server holds only a part of a cluster.
const SLOT_PROBES: u8 = 64;

/// What a server must be for a connection to it to be of use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// It takes writes to any key.
    Primary,
    /// A cluster's node, which redirects what is not its own, and all writes if it is a replica.
    /// The checks name this record, which is never written.
    #[cfg(feature = "redis-cluster")]
    Member(RecordId),
    /// It answers: a Sentinel, or a node that is asked for its cluster's map.
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    Informant,
}

#[derive(Clone, Copy)]
pub(super) struct Needs {
    pub(super) role: Role,
    pub(super) waits_for_replicas: bool,
}

impl From<Role> for Needs {
    fn from(role: Role) -> Self {
        Self { role, waits_for_replicas: false }
    }
}

/// What differs between servers that can all be used.
#[derive(Clone, Copy, Default)]
pub(super) struct Abilities {
    /// It has no `SET NX GET`, as before Redis 7.0.
    pub(super) inserts_by_script: bool,
    /// One script can take keys of different slots.
    pub(super) swaps_together: bool,
}

/// Runs the checks by way of `exchange`, which gives one reply for each command.
pub(super) async fn check<F>(
    needs: Needs,
    identity: Option<Identity>,
    exchange: impl Fn(Vec<Cmd>) -> F,
) -> Result<Abilities, StoreError>
where
    F: Future<Output = Result<Vec<Value>, StoreError>>,
{
    match identity {
        Some(Identity { is_sentinel: true, .. }) => return Err(sentinel()),
        Some(Identity { is_replica: true, .. }) if needs.role == Role::Primary => {
            return Err(identity::replica());
        }
        _ => {}
    }
    let id = match needs.role {
        #[cfg(feature = "redis-cluster")]
        Role::Member(id) => id,
        _ => PROBE,
    };
    let key = Key::new(id);
    let first = exchange(vec![command::probe(&key), command::get(&key)]).await?;
    let [set, getex] = <[Value; 2]>::try_from(first).map_err(|_| failure::unreadable())?;
    let inserts_by_script = failure::is_syntax_error(&set);
    let has_getex = !failure::is_unknown_command(&getex);
    accept_write(needs.role, "SET", set)?;
    if has_getex {
        accept(needs.role, "GETEX", getex)?;
    } else if let Some(version @ ..OLDEST_VERSION) = identity.and_then(|it| it.major_version) {
        let cure = format!("upgrade it to {OLDEST_VERSION}.0 or later");
        return Err(unfit(format!("Redis {version} is too old; {cure}")));
    }

    let is_standalone = identity.is_some_and(|identity| identity.is_standalone);
    let mut probes = probes(id, has_getex, needs.waits_for_replicas);
    if needs.role == Role::Primary && !is_standalone {
        let ids = (1..=SLOT_PROBES).map(|byte| RecordId::from_bytes([byte; 32]));
        probes.extend(ids.map(|id| ("PTTL", plain("PTTL", &Key::new(id)))));
    }
    let (names, commands): (Vec<_>, Vec<_>) = probes.into_iter().unzip();
    for (name, reply) in names.into_iter().zip(exchange(commands).await?) {
        match name {
            // These fail by design, for a missing key and a zero expiry.
            "RENAMENX" | "SET" => accept_write(needs.role, name, reply)?,
            _ => accept(needs.role, name, reply)?,
        }
    }

    let can_try = needs.role == Role::Primary && is_standalone && has_getex;
    let swaps_together = can_try && takes_swaps_together(&exchange).await?;
    Ok(Abilities { inserts_by_script, swaps_together })
}

fn plain(name: &str, key: &Key) -> Cmd {
    redis::cmd(name).arg(key.as_bytes()).take()
}

fn deletion(id: RecordId) -> Write {
    Write::new(id, Bytes::new(), Duration::ZERO)
}

/// Calls that need what the scripts do, whose own commands are checked only once they reach them.
/// They load the scripts as well.
fn probes(id: RecordId, has_getex: bool, waits_for_replicas: bool) -> Vec<(&'static str, Cmd)> {
    let key = &Key::new(id);
    let mut probes = Vec::from(["GET", "PTTL", "DEL"].map(|name| (name, plain(name, key))));
    if !has_getex {
        probes.push(("RENAMENX", plain("RENAMENX", key).arg(key.as_bytes()).take()));
    }
    let swap = |by| command::swap(by, key, b"", &deletion(id));
    probes.extend([
        ("EVAL", command::read(Naming::Source, key)),
        ("EVAL", swap(Naming::Source)),
        ("EVALSHA", swap(Naming::Digest)),
        ("SET", command::insert(Naming::Source, key, &deletion(id))),
    ]);
    if waits_for_replicas {
        probes.push(("WAIT", redis::cmd("WAIT").arg(0).arg(1).take()));
    }
    probes
}

/// A proxy in front of shards turns this down.
async fn takes_swaps_together<F>(exchange: impl Fn(Vec<Cmd>) -> F) -> Result<bool, StoreError>
where
    F: Future<Output = Result<Vec<Value>, StoreError>>,
{
    let writes = [0, 1, 2, 3].map(|byte| deletion(RecordId::from_bytes([byte; 32])));
    let swaps = writes.iter().map(|write| (&b"probe"[..], write));
    let reply = exchange(vec![command::swaps(Naming::Source, swaps)]).await?.pop();
    Ok(matches!(reply, Some(Value::BulkString(_))))
}

/// Judges the reply to a write that is built to fail, so that only a known refusal counts.
fn accept_write(role: Role, name: &str, reply: Value) -> Result<(), StoreError> {
    match failure::of_reply(reply.clone()).kind() {
        StoreErrorKind::Refused => accept(role, name, reply),
        _ => Ok(()),
    }
}

/// Judges the reply to a probe. A primary that is full, or short of replicas, is still the primary.
fn accept(role: Role, name: &str, reply: Value) -> Result<(), StoreError> {
    let has = |code| failure::has_code(&reply, code);
    let Value::ServerError(error) = &reply else {
        return Ok(());
    };
    if has("NOREPLICAS") || has("MISCONF") || has("NOSCRIPT") || failure::is_full(&reply) {
        return Ok(());
    }
    if failure::is_redirect(&reply) && role != Role::Primary {
        return Ok(());
    }
    let message = if has("MOVED") || has("ASK") {
        "it is one node of a Redis Cluster; use connect_cluster".to_owned()
    } else if has("NOPERM") {
        let rule = name.to_lowercase();
        format!("the Redis user lacks a permission for {name}; allow +{rule} on ~once:*")
    } else if !failure::is_unknown_command(&reply)
        && failure::of_reply(reply.clone()).kind() == StoreErrorKind::Refused
    {
        return Err(failure::of_reply(reply));
    } else {
        let cure = match name {
            "WAIT" => "replica_acks needs it, so leave that at 0 or use another server",
            "EVAL" | "EVALSHA" => "the store needs Lua scripts, so turn them on",
            "SET" => "allow it, or use connect_sentinel if this is a Sentinel's port",
            _ => "the store needs it, so allow it",
        };
        format!("the server does not take {name}; {cure}")
    };
    Err(unfit_by(message, error.clone()))
}

fn sentinel() -> StoreError {
    unfit("it is a Sentinel, which holds no records; use connect_sentinel")
}

pub(super) fn warn_of_hidden_role(server: &str) {
    tracing::warn!(
        server,
        "Redis answers neither HELLO nor INFO, so a replica that takes writes would pass for the \
         primary; keep replica-read-only at yes"
    );
}
