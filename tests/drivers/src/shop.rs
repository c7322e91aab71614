//! An application around each recipe, and a database with no unique key, where a second run shows.

use std::time::Duration;

use axum::{Router, routing::post};
use diesel::r2d2::ConnectionManager;
use sqlx::{Executor, PgPool};
use testbed::Postgres;
use tokio::sync::OnceCell;
use tokio_postgres::NoTls;
use tower_once::{OnceLayer, Scope, store::PostgresStore};

use crate::recipes;

#[derive(Clone, Copy)]
pub enum Driver {
    TokioPostgres,
    Diesel,
    SeaOrm,
}

impl Driver {
    /// The store connects to `store_url`, and the handler to `driver_url`.
    pub async fn app(self, store_url: &str, driver_url: &str) -> Router {
        let url = format!("{driver_url}?sslmode=disable");
        let route = match self {
            Self::TokioPostgres => {
                let manager = deadpool_postgres::Manager::new(url.parse().unwrap(), NoTls);
                let pool = deadpool_postgres::Pool::builder(manager).build().unwrap();
                post(recipes::tokio_postgres::order).with_state(pool)
            }
            Self::Diesel => {
                let pool = diesel::r2d2::Pool::builder().min_idle(Some(0));
                let pool = pool.build_unchecked(ConnectionManager::new(url));
                post(recipes::diesel::order).with_state(pool)
            }
            Self::SeaOrm => {
                let db = sea_orm::Database::connect(url).await.unwrap();
                post(recipes::sea_orm::order).with_state(db)
            }
        };
        let store = PostgresStore::new(PgPool::connect_lazy(store_url).unwrap());
        let once = OnceLayer::builder(store, Scope::header("x-user")).transactional();
        // Long enough for a loaded machine.
        let once = once.store_timeout(Duration::from_secs(20));
        Router::new().route("/", route).layer(once.build().unwrap())
    }
}

pub struct Shop {
    pub url: String,
    pub observer: PgPool,
}

impl Shop {
    pub async fn new() -> Self {
        static SERVER: OnceCell<Postgres> = OnceCell::const_new();
        let url = SERVER.get_or_init(Postgres::start).await.fresh_database().await;
        let observer = PgPool::connect_lazy(&url).unwrap();
        PostgresStore::new(observer.clone()).migrate().await.unwrap();
        observer.execute("CREATE TABLE orders (item TEXT NOT NULL)").await.unwrap();
        Self { url, observer }
    }

    pub async fn app(&self, driver: Driver) -> Router {
        driver.app(&self.url, &self.url).await
    }

    pub async fn orders(&self) -> i64 {
        sqlx::query_scalar("SELECT count(*) FROM orders").fetch_one(&self.observer).await.unwrap()
    }
}
