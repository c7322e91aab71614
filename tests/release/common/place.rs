//! A real store that is empty, and what is in it when read past the crate.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use futures_util::TryFutureExt;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, Connection, MySqlConnection, PgConnection, SqliteConnection};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Redis,
    MariaDb,
    Postgres,
    Sqlite,
}

/// The server stops when the last clone is dropped.
#[derive(Clone)]
pub struct Place {
    pub kind: Kind,
    pub url: String,
    _server: Arc<dyn Any + Send + Sync>,
}

/// By the Redis key's name, or by the row's id in hexadecimal.
pub type Records = BTreeMap<String, Record>;

#[derive(Serialize, Deserialize)]
pub struct Record {
    /// In hexadecimal.
    value: String,
    millis_left: i64,
}

macro_rules! on_database {
    ($place:expr, |$connection:ident| $work:expr) => {
        match $place.kind {
            Kind::Redis => panic!("Redis has no tables"),
            Kind::MariaDb => on_database!(@ $place, MySqlConnection, $connection, $work),
            Kind::Postgres => on_database!(@ $place, PgConnection, $connection, $work),
            Kind::Sqlite => on_database!(@ $place, SqliteConnection, $connection, $work),
        }
    };
    (@ $place:expr, $type:ty, $connection:ident, $work:expr) => {{
        let $connection = &mut <$type>::connect(&$place.url).await.unwrap();
        $work.await.unwrap()
    }};
}

/// The servers are on this machine, so this is their clock too.
fn now_millis() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis().try_into().unwrap()
}

impl Place {
    /// A database starts with the application's own table, which has no unique key.
    pub async fn start(kind: Kind) -> Self {
        let (url, server): (_, Arc<dyn Any + Send + Sync>) = match kind {
            Kind::Redis => {
                let server = testbed::Redis::start().await;
                (server.url(), Arc::new(server))
            }
            Kind::MariaDb => {
                let server = testbed::MariaDb::start().await;
                (server.url(), Arc::new(server))
            }
            Kind::Postgres => {
                let server = testbed::Postgres::start().await;
                (server.url(), Arc::new(server))
            }
            Kind::Sqlite => {
                let directory = tempfile::tempdir().unwrap();
                let file = directory.path().join("test.db");
                (format!("sqlite://{}?mode=rwc", file.display()), Arc::new(directory))
            }
        };
        let place = Self { kind, url, _server: server };
        if kind == Kind::Sqlite {
            place.run("PRAGMA journal_mode = WAL").await;
        }
        if kind != Kind::Redis {
            place.run("CREATE TABLE bookings (customer VARCHAR(64))").await;
        }
        place
    }

    pub async fn run(&self, sql: &str) {
        on_database!(self, |database| sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(database)
            .map_ok(drop));
    }

    /// The user of each row that the transactional route has committed.
    pub async fn bookings(&self) -> Vec<String> {
        if self.kind == Kind::Redis {
            return Vec::new();
        }
        let select = "SELECT customer FROM bookings ORDER BY customer";
        on_database!(self, |database| sqlx::query_scalar(select).fetch_all(database))
    }

    pub async fn records(&self) -> Records {
        let record =
            |value: Vec<u8>, millis_left| Record { value: hex::encode(value), millis_left };
        if self.kind == Kind::Redis {
            let (mut redis, mut records) = (self.redis().await, Records::new());
            for key in redis.keys::<_, Vec<String>>("*").await.unwrap() {
                let found = record(redis.get(&key).await.unwrap(), redis.pttl(&key).await.unwrap());
                records.insert(key, found);
            }
            return records;
        }
        let select = "SELECT id, value, expires_at FROM tower_once";
        let rows: Vec<(Vec<u8>, Vec<u8>, i64)> =
            on_database!(self, |database| sqlx::query_as(select).fetch_all(database));
        let now = now_millis();
        rows.into_iter()
            .map(|(id, value, end)| (hex::encode(id), record(value, end - now)))
            .collect()
    }

    pub async fn insert(&self, name: &str, record: &Record) {
        let value = hex::decode(&record.value).unwrap();
        if self.kind == Kind::Redis {
            let millis = record.millis_left.try_into().unwrap();
            return self.redis().await.pset_ex(name, value, millis).await.unwrap();
        }
        let literal = |digits: &str| match self.kind {
            Kind::Postgres => format!("'\\x{digits}'"),
            _ => format!("X'{digits}'"),
        };
        let (id, value) = (literal(name), literal(&record.value));
        let end = now_millis() + record.millis_left;
        self.run(&format!(
            "INSERT INTO tower_once (id, value, expires_at) VALUES ({id}, {value}, {end})"
        ))
        .await;
    }

    async fn redis(&self) -> MultiplexedConnection {
        let client = redis::Client::open(self.url.as_str()).unwrap();
        let patient = redis::AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&patient).await.unwrap()
    }
}
