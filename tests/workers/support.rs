//! Stores, counters and requests for the tests.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use futures_util::TryStreamExt;
use http::Request;
use tokio::sync::OnceCell;
use tower::ServiceExt;
use tower_once::store::{MySqlStore, PostgresStore, RedisStore, Store};
use tower_once::{Doubt, Jobs, JobsBuilder};

pub type AnyStore = Arc<dyn Store>;

pub const SECOND: Duration = Duration::from_secs(1);
/// Longer than a loaded machine takes for anything here.
pub const AMPLE: Duration = Duration::from_secs(60);

/// Makes a test on each real server of every named function, which takes an [`AnyStore`].
macro_rules! on_servers {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use crate::support;

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs redis-server"]
            async fn redis() {
                let server = testbed::Redis::start().await;
                super::$name(support::redis(&server).await).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs postgres"]
            async fn postgres() {
                super::$name(support::postgres(&support::postgres_url().await).await).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs mariadbd"]
            async fn mariadb() {
                super::$name(support::mariadb(&support::mariadb_url().await).await).await;
            }
        }
    )+};
}

pub(crate) use on_servers;

pub async fn postgres_url() -> String {
    static SERVER: OnceCell<testbed::Postgres> = OnceCell::const_new();
    SERVER.get_or_init(testbed::Postgres::start).await.fresh_database().await
}

pub async fn mariadb_url() -> String {
    static SERVER: OnceCell<testbed::MariaDb> = OnceCell::const_new();
    SERVER.get_or_init(testbed::MariaDb::start).await.fresh_database().await
}

pub async fn redis(server: &testbed::Redis) -> AnyStore {
    Arc::new(RedisStore::builder().response_timeout(AMPLE).connect(server.url()).await.unwrap())
}

pub async fn postgres(url: &str) -> AnyStore {
    let store = PostgresStore::new(sqlx::Pool::connect(url).await.unwrap());
    store.migrate().await.unwrap();
    Arc::new(store)
}

pub async fn mariadb(url: &str) -> AnyStore {
    let store = MySqlStore::new(sqlx::Pool::connect(url).await.unwrap());
    store.migrate().await.unwrap();
    Arc::new(store)
}

pub fn builder(store: impl Store) -> JobsBuilder {
    Jobs::builder(store).store_timeout(AMPLE)
}

pub async fn doubts(jobs: &Jobs) -> Vec<Doubt> {
    jobs.doubts().try_collect().await.unwrap()
}

#[derive(Clone, Default)]
pub struct Runs(Arc<AtomicUsize>);

impl Runs {
    /// Gives the number of this run, from 1.
    pub fn add(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Posts to `/`, and gives the refusal's code, or else the status.
pub async fn post(app: &Router, headers: &[(&str, &str)]) -> String {
    let request = headers
        .iter()
        .fold(Request::post("/"), |request, (name, value)| request.header(*name, *value));
    let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
    let code = response.headers().get("once-code").map(|code| code.to_str().unwrap().to_owned());
    code.unwrap_or_else(|| response.status().as_str().to_owned())
}
