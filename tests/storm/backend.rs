//! The store's servers, what is done to them, and the ledger of effects.

use std::path::Path;
use std::time::Duration;

use sqlx::{Connection, MySqlConnection, PgConnection};
use testbed::{MariaDb, Postgres, Proxy, Sentinel};
use tokio::time::sleep;

use crate::forgetting::{Forgetful, Topology};
use crate::ledger::{Effect, Ledger};

/// With no unique key, so that a second run shows as a second row.
const CREATE_LEDGER: &str =
    "CREATE TABLE ledger (submit BIGINT NOT NULL, kind BIGINT NOT NULL, receipt BIGINT NOT NULL)";
const READ_LEDGER: &str = "SELECT submit, kind, receipt FROM ledger";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Store {
    /// Sentinel with `replica_acks(1)`.
    Redis,
    /// Redis with the store's default settings.
    Forgetful(Topology),
    MariaDb,
    Postgres,
}

impl Store {
    pub fn is_sql(self) -> bool {
        matches!(self, Self::MariaDb | Self::Postgres)
    }

    pub fn is_forgetful(self) -> bool {
        matches!(self, Self::Forgetful(_))
    }
}

pub enum Backend {
    Redis(Sentinel),
    Forgetful(Forgetful),
    MariaDb(MariaDb, Proxy),
    Postgres(Postgres, Proxy),
}

impl Backend {
    pub async fn start(store: Store) -> Self {
        match store {
            Store::Redis => Self::Redis(Sentinel::start().await),
            Store::Forgetful(topology) => Self::Forgetful(Forgetful::start(topology).await),
            Store::MariaDb => {
                let server = MariaDb::start().await;
                let mut connection = MySqlConnection::connect(&server.url()).await.unwrap();
                sqlx::query(CREATE_LEDGER).execute(&mut connection).await.unwrap();
                let proxy = Proxy::start(server.port()).await;
                Self::MariaDb(server, proxy)
            }
            Store::Postgres => {
                let server = Postgres::start().await;
                let mut connection = PgConnection::connect(&server.url()).await.unwrap();
                sqlx::query(CREATE_LEDGER).execute(&mut connection).await.unwrap();
                let proxy = Proxy::start(server.port()).await;
                Self::Postgres(server, proxy)
            }
        }
    }

    pub fn urls(&self) -> Vec<String> {
        let (url, port, proxy) = match self {
            Self::Redis(group) => return group.urls(),
            Self::Forgetful(redis) => return redis.urls(),
            Self::MariaDb(server, proxy) => (server.url(), server.port(), proxy),
            Self::Postgres(server, proxy) => (server.url(), server.port(), proxy),
        };
        vec![url.replace(&format!(":{port}/"), &format!(":{}/", proxy.port()))]
    }

    /// Cuts the servers off from the store, with calls under way.
    pub async fn cut_connections(&self, round: u64) {
        let cut = ["CLIENT", "KILL", "TYPE", "normal"];
        match self {
            Self::Redis(group) => _ = group.primary().run(&cut).await,
            Self::Forgetful(redis) => _ = redis.primary(round).run(&cut).await,
            Self::MariaDb(_, proxy) | Self::Postgres(_, proxy) => {
                proxy.drop_replies();
                sleep(Duration::from_millis(50)).await;
                proxy.cut();
            }
        }
    }

    /// Holds writes back for `time`, and then lets them land.
    pub async fn stall(&self, round: u64, time: Duration) {
        match self {
            Self::Forgetful(redis) => {
                redis.primary(round).run(&["CLIENT", "PAUSE", &time.as_millis().to_string()]).await;
                sleep(time).await;
            }
            Self::Redis(group) => {
                group.primary().freeze();
                sleep(time).await;
                group.primary().thaw();
            }
            Self::MariaDb(_, proxy) | Self::Postgres(_, proxy) => {
                proxy.hold();
                sleep(time).await;
                proxy.release();
            }
        }
    }

    /// Kills the store's server. Redis has a planned failover in every second `round` instead.
    pub async fn fail(&mut self, round: u64) {
        match self {
            Self::Redis(group) if round.is_multiple_of(2) => group.kill_primary().await,
            Self::Redis(group) => group.fail_over().await,
            Self::Forgetful(redis) => redis.fail_over_with_lag(round).await,
            Self::MariaDb(server, _) => server.restart().await,
            Self::Postgres(server, _) => server.restart().await,
        }
    }

    /// Those in the ledger's table, and in its file in `directory`.
    pub async fn effects(&self, directory: &Path) -> Vec<Effect> {
        let rows: Vec<(i64, i64, i64)> = match self {
            Self::Redis(_) | Self::Forgetful(_) => Vec::new(),
            Self::MariaDb(server, _) => {
                let mut connection = MySqlConnection::connect(&server.url()).await.unwrap();
                sqlx::query_as(READ_LEDGER).fetch_all(&mut connection).await.unwrap()
            }
            Self::Postgres(server, _) => {
                let mut connection = PgConnection::connect(&server.url()).await.unwrap();
                sqlx::query_as(READ_LEDGER).fetch_all(&mut connection).await.unwrap()
            }
        };
        rows.into_iter().map(Effect::from_row).chain(Ledger::read(directory)).collect()
    }
}
