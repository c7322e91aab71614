//! From URLs to a store. Nothing here creates a table or a file.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use sqlx::pool::PoolOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection, Database, MySqlPool, PgPool, Pool};
use tokio::time::timeout;
use tower_once::store::{
    MySqlStore, PostgresStore, RedisQuorum, RedisStore, RedisStoreBuilder, SqliteStore, Store,
    TableNameError,
};

use crate::arguments::Place;
use crate::failure::Failure;

/// The time that one call may take. An operator can be much further from the store than a service.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub enum Backend {
    Redis(RedisStore),
    Quorum(RedisQuorum),
    Postgres(PostgresStore, PgPool),
    MySql(MySqlStore, MySqlPool),
    Sqlite(SqliteStore),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Eviction {
    /// The records that are still there can be read and settled all the same.
    Tolerated,
    Refused,
}

impl Backend {
    pub async fn connect(place: &Place, eviction: Eviction) -> Result<Self, Failure> {
        let urls = urls(place)?;
        let scheme = urls[0].split_once(':').unwrap_or_default().0.to_ascii_lowercase();
        let table = place.table.as_deref().unwrap_or("tower_once");
        let bad_table = |error: TableNameError| Failure::usage(error.to_string());
        Ok(match &*scheme {
            "redis" | "rediss" | "valkey" | "valkeys" | "unix" | "redis+unix" | "valkey+unix" => {
                redis(place, &urls, eviction).await?
            }
            "postgres" | "postgresql" => {
                let pool: PgPool = pool(sql_options(place, &urls)?).await?;
                let store = PostgresStore::new(pool.clone()).with_table(table);
                Self::Postgres(store.map_err(bad_table)?, pool)
            }
            "mysql" | "mariadb" => {
                let pool: MySqlPool = pool(sql_options(place, &urls)?).await?;
                let store = MySqlStore::new(pool.clone()).with_table(table);
                Self::MySql(store.map_err(bad_table)?, pool)
            }
            "sqlite" => {
                // A service's URL usually has `mode=rwc`, which would create the file.
                let options: SqliteConnectOptions = sql_options(place, &urls)?;
                let pool = pool(options.create_if_missing(false)).await?;
                Self::Sqlite(SqliteStore::new(pool).with_table(table).map_err(bad_table)?)
            }
            _ => {
                return Err(Failure::usage(
                    "the store's URL must start with redis://, rediss://, unix://, postgres://, \
                     mysql:// or sqlite:",
                ));
            }
        })
    }

    /// A quorum has no store, since it holds only locks.
    pub fn store(&self) -> Option<Arc<dyn Store>> {
        Some(match self {
            Self::Redis(store) => Arc::new(store.clone()),
            Self::Postgres(store, _) => Arc::new(store.clone()),
            Self::MySql(store, _) => Arc::new(store.clone()),
            Self::Sqlite(store) => Arc::new(store.clone()),
            Self::Quorum(_) => return None,
        })
    }
}

/// At least one URL.
fn urls(place: &Place) -> Result<Vec<String>, Failure> {
    let mut urls = Vec::from_iter(place.store.iter().map(|url| url.trim().to_owned()));
    if urls.is_empty() {
        let variable = env::var("TOWER_ONCE_STORE").unwrap_or_default();
        urls.extend(variable.split_whitespace().map(str::to_owned));
    }
    if urls.is_empty() {
        return Err(Failure::usage("give the store's URL with --store, or in TOWER_ONCE_STORE"));
    }
    Ok(urls)
}

async fn redis(place: &Place, urls: &[String], eviction: Eviction) -> Result<Backend, Failure> {
    if place.table.is_some() {
        return Err(Failure::usage("--table applies only to a SQL store"));
    }
    // With no journal, the store writes no key of its own.
    let mut builder = RedisStore::builder().journal_bytes(0).response_timeout(PATIENCE / 2);
    if eviction == Eviction::Tolerated {
        builder = builder.skip_eviction_check();
    }
    let builder = with_tls(builder, place)?;
    Ok(match (place.cluster, &place.sentinel, place.quorum, urls) {
        (false, None, false, [url]) => Backend::Redis(builder.connect(url).await?),
        (true, None, false, _) => Backend::Redis(builder.connect_cluster(urls).await?),
        (false, Some(name), false, _) => {
            Backend::Redis(builder.connect_sentinel(urls, name).await?)
        }
        (false, None, true, _) => Backend::Quorum(builder.connect_quorum(urls).await?),
        _ => {
            return Err(Failure::usage(
                "say what the URLs are with exactly one of --cluster, --sentinel and --quorum",
            ));
        }
    })
}

fn with_tls(mut builder: RedisStoreBuilder, place: &Place) -> Result<RedisStoreBuilder, Failure> {
    let read = |path: &Path| {
        fs::read(path)
            .map_err(|error| Failure::usage(format!("cannot read {}: {error}", path.display())))
    };
    if let Some(authorities) = &place.tls_ca {
        builder = builder.tls_ca(read(authorities)?);
    }
    match (&place.tls_cert, &place.tls_key) {
        (Some(chain), Some(key)) => Ok(builder.tls_identity(read(chain)?, read(key)?)),
        (None, None) => Ok(builder),
        _ => Err(Failure::usage("give both --tls-cert and --tls-key")),
    }
}

fn sql_options<O: ConnectOptions>(place: &Place, urls: &[String]) -> Result<O, Failure> {
    if urls.len() > 1 || place.cluster || place.sentinel.is_some() || place.quorum {
        return Err(Failure::usage(
            "a SQL store takes one URL, and none of --cluster, --sentinel and --quorum",
        ));
    }
    if place.tls_ca.is_some() || place.tls_cert.is_some() || place.tls_key.is_some() {
        return Err(Failure::usage("a SQL store takes its TLS settings from its URL"));
    }
    // The parser's own error can quote a part of the URL.
    urls[0].parse().map_err(|_| {
        Failure::usage(
            "the database URL is not valid: check its parameters, and percent-encode the password",
        )
    })
}

async fn pool<D: Database>(
    options: <D::Connection as Connection>::Options,
) -> Result<Pool<D>, Failure> {
    const WHAT: &str = "cannot connect to the database";
    // A pool would keep trying, and then report only that its time was up.
    let connected = timeout(PATIENCE, options.connect()).await;
    let connected = connected.map_err(|elapsed| Failure::failed(WHAT, &elapsed))?;
    let connection = connected.map_err(|error| Failure::failed(WHAT, &error))?;
    connection.close().await.map_err(|error| Failure::failed(WHAT, &error))?;
    Ok(PoolOptions::new().max_connections(4).acquire_timeout(PATIENCE).connect_lazy_with(options))
}
