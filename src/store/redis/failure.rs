//! What an error from Redis says about the write that met it.

use std::borrow::Cow;
use std::error::Error;
use std::{fmt, iter};

use redis::{RedisError, ServerError, Value};

use crate::store::{StoreError, StoreErrorKind};

/// Codes with which a server turns a command down before it changes anything, and what they mean.
const REFUSALS: &[(&str, &str)] = &[
    ("READONLY", "the Redis server is a replica, not the primary"),
    ("MASTERDOWN", "the Redis server is a replica, not the primary"),
    ("LOADING", "Redis is still loading its data"),
    ("BUSY", "Redis is busy with a script"),
    ("MISCONF", "Redis cannot save to disk, and refuses writes"),
    ("NOREPLICAS", "Redis has too few replicas to take writes"),
    ("NOAUTH", "Redis needs a password"),
    ("NOPERM", "the Redis user lacks a permission that the store needs"),
    ("WRONGTYPE", "the record's key holds another program's data"),
    ("CLUSTERDOWN", "the Redis cluster is down"),
    ("TRYAGAIN", "the Redis cluster is moving the record"),
    (
        "MOVED",
        "another node of the Redis cluster has the record; use connect_cluster for a cluster",
    ),
    ("ASK", "another node of the Redis cluster has the record; use connect_cluster for a cluster"),
];

/// Whether the reply is an error with this code.
pub(super) fn has_code(reply: &Value, code: &str) -> bool {
    let Value::ServerError(error) = reply else {
        return false;
    };
    // Before 7.0, Redis wraps an error from inside a script in a generic one.
    let is_code =
        |word: &str| word.strip_prefix('-') == Some(code) || (word == code && code == "WRONGTYPE");
    let wrapped = |text: &str| text.split(' ').any(is_code);
    error.code() == code || (error.code() == "ERR" && error.details().is_some_and(wrapped))
}

/// Whether the reply is how a server answers an option of `SET` that it does not have.
pub(super) fn is_syntax_error(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if error.details() == Some("syntax error"))
}

/// Whether the reply is how a server answers a command that it does not have.
pub(super) fn is_unknown_command(reply: &Value) -> bool {
    says(reply, &["unknown command", "unknown redis command", "unsupported command"])
}

/// Whether the reply says that there is no room, in the words of Redis, Dragonfly or Upstash.
pub(super) fn is_full(reply: &Value) -> bool {
    // A server quotes the arguments of a command that it does not know.
    has_code(reply, "OOM")
        || (says(reply, &["out of memory", "capacity quota exceeded"])
            && !is_unknown_command(reply))
}

/// Whether the reply is a cluster's way to say that this node cannot serve the key now.
pub(super) fn is_redirect(reply: &Value) -> bool {
    ["MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN"].iter().any(|code| has_code(reply, code))
}

/// Whether the reply is an error with one of these phrases, in any letter case.
fn says(reply: &Value, phrases: &[&str]) -> bool {
    let Value::ServerError(error) = reply else {
        return false;
    };
    let text = format!("{} {}", error.code(), error.details().unwrap_or_default()).to_lowercase();
    phrases.iter().any(|phrase| text.contains(phrase))
}

/// The error for a reply that is not the one asked for.
pub(super) fn of_reply(reply: Value) -> StoreError {
    if is_unknown_command(&reply) {
        // The server's own words are left out: they quote the value.
        return refused("Redis lacks a command that the store needs");
    }
    let (kind, message) = if is_full(&reply) {
        (StoreErrorKind::Full, "Redis is out of memory")
    } else if let Some((_, message)) = REFUSALS.iter().find(|(code, _)| has_code(&reply, code)) {
        (StoreErrorKind::Refused, *message)
    } else {
        (StoreErrorKind::Uncertain, "Redis answered with an error")
    };
    match reply {
        Value::ServerError(error) => StoreError::with_source(kind, message, error),
        _ => unreadable(),
    }
}

/// Leaves the reply out, since it can hold a stored response.
pub(super) fn unreadable() -> StoreError {
    StoreError::new(StoreErrorKind::Uncertain, "Redis sent a reply in an unexpected format")
}

/// The error for a command that may have been sent, and got no reply.
pub(super) fn unanswered(error: RedisError) -> StoreError {
    StoreError::with_source(StoreErrorKind::Uncertain, "the connection to Redis failed", error)
}

/// The same error, for a write of which another copy or another part may have landed.
pub(super) fn uncertain(error: StoreError) -> StoreError {
    StoreError::with_source(StoreErrorKind::Uncertain, error.to_string(), error)
}

/// The error for something that never reached a server.
pub(super) fn refused(message: impl Into<Cow<'static, str>>) -> StoreError {
    StoreError::new(StoreErrorKind::Refused, message)
}

/// As [`refused`], with the cause.
pub(super) fn refused_by(
    message: impl Into<Cow<'static, str>>,
    cause: impl Into<crate::BoxError>,
) -> StoreError {
    StoreError::with_source(StoreErrorKind::Refused, message, cause)
}

pub(super) fn silent(server: &impl fmt::Display) -> StoreError {
    refused(format!("Redis at {server} does not answer"))
}

/// Marks a server that answers, but is set up in a way that waiting will not fix.
#[derive(Debug, thiserror::Error)]
#[error("the server's configuration does not suit the store")]
struct Unfit(#[source] Option<ServerError>);

/// The error for a mistake in the configuration.
pub(super) fn unfit(message: impl Into<Cow<'static, str>>) -> StoreError {
    refused_by(message, Unfit(None))
}

/// As [`unfit`], with the server's reply.
pub(super) fn unfit_by(message: String, reply: ServerError) -> StoreError {
    refused_by(message, Unfit(Some(reply)))
}

pub(super) fn replica() -> StoreError {
    unfit("the Redis server is a replica, not the primary")
}

pub(super) fn is_unfit(error: &StoreError) -> bool {
    causes(error).any(|cause| cause.is::<Unfit>())
}

/// Marks a server that must not be given a claim now, but can still be read.
#[derive(Debug, thiserror::Error)]
#[error("the server takes no new submits")]
struct NoClaims(#[source] StoreError);

pub(super) fn no_claims(cause: StoreError) -> StoreError {
    refused_by(cause.to_string(), NoClaims(cause))
}

pub(super) fn is_no_claims(error: &StoreError) -> bool {
    causes(error).any(|cause| cause.is::<NoClaims>())
}

fn causes(error: &StoreError) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(error.source(), |&cause| cause.source())
}
