//! An application that books into a table with no unique key, where a second run would show.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use sqlx::{AssertSqlSafe, Executor, Pool};
use tokio::sync::Semaphore;
use tower_once::{OnceBuilder, OnceLayer, Scope, Tx};

use super::database::Database;
use super::{Db, SqlStore};

pub type Connection = <Db as sqlx::Database>::Connection;

/// Long enough for a loaded machine.
pub const STORE_TIMEOUT: Duration = Duration::from_secs(20);
/// A transactional run's lease, and a little more.
pub const PAST_THE_LEASE: Duration = Duration::from_millis(2500);

pub struct Ledger {
    pub database: Database,
    pub pool: Pool<Db>,
    pub store: SqlStore,
}

impl Ledger {
    pub async fn new(connections: u32) -> Self {
        Self::within(Database::empty().await, connections).await
    }

    pub async fn within(database: Database, connections: u32) -> Self {
        database.run("CREATE TABLE bookings (request VARCHAR(64))").await;
        let pool = database.pool(connections);
        let store = SqlStore::new(pool.clone());
        store.migrate().await.unwrap();
        Self { database, pool, store }
    }

    pub fn app<F, R>(&self, handler: impl Fn(Run) -> F + Clone + Send + Sync + 'static) -> Router
    where
        F: Future<Output = R> + Send + 'static,
        R: IntoResponse,
    {
        routes(handler).layer(once(&self.store).build().unwrap())
    }

    pub async fn bookings(&self) -> i64 {
        self.database.count("bookings").await
    }

    /// Checks that on each of the pool's connections a write commits by itself.
    pub async fn assert_pool_is_clean(&self) {
        let mut connections = Vec::new();
        for _ in 0..self.pool.options().get_max_connections() {
            connections.push(self.pool.acquire().await.unwrap());
        }
        for connection in &mut connections {
            let before = self.bookings().await;
            book(connection, "by itself").await.unwrap();
            assert_eq!(self.bookings().await, before + 1, "the write was not committed");
        }
    }
}

pub fn once(store: &SqlStore) -> OnceBuilder<SqlStore> {
    let builder = OnceLayer::builder(store.clone(), Scope::header("x-user"));
    builder.transactional().store_timeout(STORE_TIMEOUT)
}

/// One call of the handler.
pub struct Run {
    pub tx: Tx<Db>,
    pub key: String,
    /// How many calls came before it.
    pub number: usize,
}

impl Run {
    /// Books the request, and gives the response that says so.
    pub async fn book(&self) -> Response {
        book(&mut self.tx.lock().await.unwrap(), &self.key).await.unwrap();
        self.booked()
    }

    pub fn booked(&self) -> Response {
        format!("booked {}", self.key).into_response()
    }
}

pub async fn just_book(run: Run) -> Response {
    run.book().await
}

pub async fn book(connection: &mut Connection, key: &str) -> sqlx::Result<()> {
    let insert = AssertSqlSafe(format!("INSERT INTO bookings VALUES ('{key}')"));
    connection.execute(insert).await.map(drop)
}

pub fn routes<F, R>(handler: impl Fn(Run) -> F + Clone + Send + Sync + 'static) -> Router
where
    F: Future<Output = R> + Send + 'static,
    R: IntoResponse,
{
    let runs = Arc::new(AtomicUsize::new(0));
    let handle = move |tx: Tx<Db>, key: String| {
        let response = handler(Run { tx, key, number: runs.fetch_add(1, SeqCst) });
        async { response.await.into_response() }
    };
    Router::new().route("/", post(handle))
}

/// A place where handlers stop until the test lets them on.
#[derive(Clone)]
pub struct Gate {
    arrivals: Arc<Semaphore>,
    barrier: Arc<Semaphore>,
}

impl Gate {
    pub fn new() -> Self {
        Self { arrivals: Arc::new(Semaphore::new(0)), barrier: Arc::new(Semaphore::new(0)) }
    }

    pub async fn pass(&self) {
        self.arrivals.add_permits(1);
        let _ = self.barrier.acquire().await;
    }

    pub async fn wait_for_arrival(&self) {
        self.arrivals.acquire().await.unwrap().forget();
    }

    pub fn open(&self) {
        self.barrier.close();
    }

    /// A handler that books, and then stops here with its transaction open.
    pub fn after_booking(&self) -> Router {
        let gate = self.clone();
        routes(move |run| {
            let gate = gate.clone();
            async move {
                let response = run.book().await;
                gate.pass().await;
                response
            }
        })
    }
}
