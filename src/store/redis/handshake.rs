//! From an address to a connection whose server has passed the checks.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, Value};
use tokio::time::timeout;

use super::credentials::RedisCredentials;
use super::endpoint::{Driver, Endpoint};
use super::failure::{self, refused, refused_by};
use super::identity::{Identity, Question, RoleWatch};
use super::pipeline;
use super::server::{self, Abilities, Needs, Role};
use crate::store::StoreError;

/// A connection, and what is known of the server at its other end.
pub(super) struct Session {
    pub(super) connection: MultiplexedConnection,
    /// Tells this connection from every other.
    pub(super) number: u64,
    pub(super) abilities: Abilities,
    /// Absent where the role does not matter, or the server hides it.
    pub(super) role: Option<RoleWatch>,
    /// It hangs up on a command that has no key, as twemproxy does.
    pub(super) hangs_up: bool,
}

/// `limit` is the time allowed for each step.
pub(super) async fn open(
    endpoint: &Endpoint,
    credentials: Option<&RedisCredentials>,
    needs: Needs,
    limit: Duration,
) -> Result<(Session, Driver), StoreError> {
    let unusable =
        |error: StoreError| refused_by(format!("cannot use Redis at {endpoint}: {error}"), error);
    let greet = || async {
        let (connection, mut driver) = endpoint.dial(credentials).await?;
        let pong = driving(&mut driver, limit, ask(&connection, redis::cmd("PING"))).await;
        Ok::<_, StoreError>((connection, driver, pong.map_err(unusable)?))
    };
    let dial = || async {
        timeout(limit, greet()).await.unwrap_or_else(|_| Err(failure::silent(endpoint)))
    };
    let (mut connection, mut driver, _pong) = dial().await?;
    #[cfg(any(feature = "redis-cluster", feature = "redis-sentinel"))]
    if needs.role == Role::Informant {
        let error = failure::of_reply(_pong);
        return match error.kind() {
            crate::store::StoreErrorKind::Refused => Err(unusable(error)),
            _ => Ok((Session::new(connection, Abilities::default(), None, false), driver)),
        };
    }

    let (mut identity, mut hangs_up) = (None, false);
    for question in Question::IN_ORDER {
        // A connection can break by chance, which must not pass for a server that hides its role.
        for is_last_try in [false, true] {
            match driving(&mut driver, limit, ask(&connection, question.command())).await {
                Ok(reply) => {
                    (identity, hangs_up) = (question.read(&reply), false);
                    break;
                }
                Err(_) => ((connection, driver, _), hangs_up) = (dial().await?, is_last_try),
            }
        }
        if identity.is_some() {
            break;
        }
    }
    if hangs_up && needs.waits_for_replicas {
        let cure = "the proxy hangs up on WAIT; replica_acks needs it, so leave that at 0";
        return Err(unusable(failure::unfit(cure)));
    }
    let exchange = |commands: Vec<Cmd>| {
        let mut connection = connection.clone();
        async move { pipeline::exchange(&mut connection, commands).await }
    };
    let abilities = driving(&mut driver, limit, server::check(needs, identity, exchange)).await;
    let watched = identity.filter(|_| needs.role == Role::Primary);
    Ok((Session::new(connection, abilities.map_err(unusable)?, watched, hangs_up), driver))
}

impl Session {
    fn new(
        connection: MultiplexedConnection,
        abilities: Abilities,
        watched: Option<Identity>,
        hangs_up: bool,
    ) -> Self {
        let role = watched.map(|identity| RoleWatch::new(identity.question));
        Self { connection, number: rand::random(), abilities, role, hangs_up }
    }

    /// Sends a command of the link's own.
    pub(super) async fn ask(&self, command: Cmd) -> Result<Value, StoreError> {
        ask(&self.connection, command).await
    }
}

async fn ask(connection: &MultiplexedConnection, command: Cmd) -> Result<Value, StoreError> {
    connection.clone().send_packed_command(&command).await.map_err(failure::unanswered)
}

/// After an error, the driver may have ended, and must not be used again.
async fn driving<T>(
    driver: &mut Driver,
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
