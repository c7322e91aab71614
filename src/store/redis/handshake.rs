//! From an address to a connection whose server can do all that the store needs.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use redis::{Cmd, Value};
use tokio::time::timeout;

use super::checkup::Checkup;
use super::command::{self, PROBE, RedisKey, ScriptNaming};
use super::credentials::RedisCredentials;
use super::endpoint::{Endpoint, SocketDriver};
use super::failure::{self, refused, refused_by, unfit, unfit_by};
use super::info::{Question, ServerInfo};
use super::session::RedisSession;
use super::settings::RedisSettings;
use super::watch::{Occasion, ServerWatch};
use crate::RecordId;
use crate::store::{StoreError, StoreErrorKind, Write};

/// Scripts on older servers cannot count on a key to stay while they run.
const OLDEST_VERSION: u32 = 5;
/// Keys, in as many slots, that show whether a server holds only a part of a cluster.
const SLOT_PROBES: u8 = 64;

/// What a server must be for a connection to it to be of use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerRole {
    /// It takes writes to any key.
    Primary,
    /// A cluster's node, which redirects what is not its own, and all writes if it is a replica.
    /// The checks name this record, which is never written.
    #[cfg_attr(not(feature = "redis-cluster"), allow(dead_code))]
    Member(RecordId),
}

/// What a connection to a server that holds records is for.
#[derive(Clone)]
pub(super) struct LinkNeeds {
    pub(super) role: ServerRole,
    pub(super) waits_for_replicas: bool,
    pub(super) watch: Arc<ServerWatch>,
}

/// Runs the checks by way of `exchange`, which gives one reply for each command.
pub(super) async fn check<F>(
    role: ServerRole,
    waits_for_replicas: bool,
    info: &ServerInfo,
    settings: &RedisSettings,
    exchange: impl Fn(Vec<Cmd>) -> F,
) -> Result<(), StoreError>
where
    F: Future<Output = Result<Vec<Value>, StoreError>>,
{
    if info.is_sentinel {
        return Err(unfit("it is a Sentinel, which holds no records; use connect_sentinel"));
    }
    if role == ServerRole::Primary && info.is_replica == Some(true) {
        return Err(failure::replica());
    }
    let id = match role {
        ServerRole::Primary => PROBE,
        ServerRole::Member(id) => id,
    };
    let key = RedisKey::new(id);
    // No server applies it, for its zero expiry. The error tells whether this user may write.
    let insert = command::set(&key, b"", Duration::ZERO);
    let swap = command::set_if_equal(&key, b"absent", b"", Duration::from_millis(1));
    let first = exchange(vec![insert, command::get(&key), swap]).await?;
    let [set, getex, swap] = <[Value; 3]>::try_from(first).map_err(|_| failure::unreadable())?;
    let has_getex = !failure::is_unknown_command(&getex);
    accept_write(role, "SET", set)?;
    if has_getex {
        accept(role, "GETEX", getex)?;
    } else if let Some(version @ ..OLDEST_VERSION) = info.major_version {
        let fix = format!("upgrade it to {OLDEST_VERSION}.0 or later");
        return Err(unfit(format!("Redis {version} is too old; {fix}")));
    }

    let mut probes = probes(id, has_getex, waits_for_replicas);
    if role == ServerRole::Primary && !info.is_standalone {
        let ids = (1..=SLOT_PROBES).map(|byte| RecordId::from_bytes([byte; 32]));
        probes.extend(ids.map(|id| ("PTTL", plain("PTTL", &RedisKey::new(id)))));
    }
    let (names, commands): (Vec<_>, Vec<_>) = probes.into_iter().unzip();
    for (name, reply) in names.into_iter().zip(exchange(commands).await?) {
        match name {
            // These fail by design, for a missing key and a zero expiry.
            "RENAMENX" | "SET" => accept_write(role, name, reply)?,
            _ => accept(role, name, reply)?,
        }
    }
    settings.has_set_if_equal.fetch_or(swap == Value::Nil, Ordering::Relaxed);
    Ok(())
}

fn plain(name: &str, key: &RedisKey) -> Cmd {
    redis::cmd(name).arg(key.as_bytes()).take()
}

/// Calls that need what the scripts do, whose own commands are checked only once they reach them.
/// They load the scripts as well.
fn probes(id: RecordId, has_getex: bool, waits_for_replicas: bool) -> Vec<(&'static str, Cmd)> {
    let (key, deletion) = (&RedisKey::new(id), Write::new(id, Bytes::new(), Duration::ZERO));
    let mut probes = Vec::from(["GET", "PTTL", "DEL"].map(|name| (name, plain(name, key))));
    if !has_getex {
        probes.push(("RENAMENX", plain("RENAMENX", key).arg(key.as_bytes()).take()));
    }
    let swap = |by| command::swap(by, key, b"", &deletion);
    probes.extend([
        ("EVAL", command::read(ScriptNaming::Source, key)),
        ("EVAL", swap(ScriptNaming::Source)),
        ("EVAL", command::raise_canary(id, 0, u64::MAX)),
        ("EVALSHA", swap(ScriptNaming::Digest)),
        ("SET", command::insert(ScriptNaming::Source, key, &deletion)),
    ]);
    if waits_for_replicas {
        probes.push(("WAIT", redis::cmd("WAIT").arg(0).arg(1).take()));
    }
    probes
}

/// Judges the reply to a write that is built to fail, so that only a known refusal counts.
fn accept_write(role: ServerRole, name: &str, reply: Value) -> Result<(), StoreError> {
    match failure::of_reply(reply.clone()).kind() {
        StoreErrorKind::Refused => accept(role, name, reply),
        _ => Ok(()),
    }
}

/// Judges the reply to a probe. A primary that is full, or short of replicas, is still the primary.
fn accept(role: ServerRole, name: &str, reply: Value) -> Result<(), StoreError> {
    let has = |code| failure::has_code(&reply, code);
    let Value::ServerError(error) = &reply else {
        return Ok(());
    };
    if has("NOREPLICAS") || has("MISCONF") || has("NOSCRIPT") || failure::is_full(&reply) {
        return Ok(());
    }
    if failure::is_redirect(&reply) && role != ServerRole::Primary {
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
        let fix = match name {
            "WAIT" => "replica_acks needs it, so leave replica_acks at 0 or use another server",
            "EVAL" | "EVALSHA" => "the store needs Lua scripts, so turn them on",
            "SET" => "allow it, or use connect_sentinel if this is a Sentinel's port",
            _ => "the store needs it, so allow it",
        };
        format!("the server does not accept {name}; {fix}")
    };
    Err(unfit_by(message, error.clone()))
}

/// `limit` is the time allowed for each step. With no `needs`, the server only has to answer.
pub(super) async fn open(
    endpoint: &Endpoint,
    credentials: Option<&RedisCredentials>,
    needs: Option<&LinkNeeds>,
    occasion: Occasion,
    limit: Duration,
) -> Result<(RedisSession, SocketDriver), StoreError> {
    let unusable =
        |error: StoreError| refused_by(format!("cannot use Redis at {endpoint}: {error}"), error);
    let greet = || async {
        let (connection, mut driver) = endpoint.dial(credentials).await?;
        let session = RedisSession::new(connection);
        let pong = driving(&mut driver, limit, session.send(&redis::cmd("PING"))).await;
        Ok::<_, StoreError>((session, driver, pong.map_err(unusable)?))
    };
    let dial = || async {
        timeout(limit, greet()).await.unwrap_or_else(|_| Err(failure::silent(endpoint)))
    };
    let (mut session, mut driver, pong) = dial().await?;
    let Some(&LinkNeeds { role, waits_for_replicas, ref watch }) = needs else {
        let error = failure::of_reply(pong);
        return match error.kind() {
            StoreErrorKind::Refused => Err(unusable(error)),
            _ => Ok((session, driver)),
        };
    };

    let (mut info, mut questions) = (ServerInfo::default(), Vec::new());
    for question in [Question::Info, Question::Hello] {
        // A connection can break by chance, which must not pass for a server that hides its role.
        for is_last_try in [false, true] {
            let reply = driving(&mut driver, limit, session.send(&question.command())).await;
            match reply {
                Ok(reply) => {
                    info.read(question, &reply);
                    // A refused `INFO` is asked again, since the permission can be granted later.
                    let is_needed = question == Question::Info && watch.settings.checks_eviction;
                    if is_needed || !matches!(reply, Value::ServerError(_)) {
                        questions.push(question);
                    }
                    session.hangs_up = false;
                    break;
                }
                Err(_) => {
                    (session, driver, _) = dial().await?;
                    session.hangs_up = is_last_try;
                }
            }
        }
        if info.is_replica.is_some() || info.is_sentinel {
            break;
        }
    }
    if session.hangs_up && waits_for_replicas {
        let message =
            "the proxy hangs up on WAIT, which replica_acks needs; leave replica_acks at 0";
        return Err(unusable(unfit(message)));
    }
    let checks = check(role, waits_for_replicas, &info, &watch.settings, |it| session.exchange(it));
    driving(&mut driver, limit, checks).await.map_err(unusable)?;
    session.checkup = Some(Checkup::new(Arc::clone(watch), questions, role == ServerRole::Primary));
    driving(&mut driver, limit, session.check_up(occasion)).await.map_err(unusable)?;
    Ok((session, driver))
}

/// After an error, the driver may have ended, and must not be used again.
async fn driving<T>(
    driver: &mut SocketDriver,
    limit: Duration,
    work: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::select! {
        biased;
        done = timeout(limit, work) => {
            done.unwrap_or_else(|_| Err(refused("the server does not answer")))
        }
        () = driver => Err(refused("the server closed the connection")),
    }
}
