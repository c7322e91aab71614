//! Throwaway servers on loopback, for tests and benchmarks.

mod mariadb;
mod pgbouncer;
mod postgres;
mod process;
mod redis;
mod sql_server;

pub use mariadb::MariaDb;
pub use pgbouncer::PgBouncer;
pub use postgres::Postgres;
pub use process::{Process, eventually, free_port};
pub use redis::{Authority, Cluster, Migration, Monitor, Proxy, Redis, Sentinel, TlsRedis};
