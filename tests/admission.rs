//! A backlog cannot feed itself: transactional requests wait before they claim, and the responses
//! that wait for a store are bounded.
#![cfg(all(feature = "axum", feature = "postgres"))]

#[path = "doubles/faulty.rs"]
mod faulty;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::post;
use http::Request;
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, PgPool, Postgres};
use testbed::eventually;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_once::store::{MemoryStore, PostgresStore};
use tower_once::{OnceBuilder, OnceLayer, Scope, Tx, TxError};

use crate::faulty::{Fault, Faulty};

const CONNECTIONS: u32 = 3;
/// Two transactions, and twice as many runs that wait for one.
const ADMITTED: usize = 6;
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Handlers {
    runs: AtomicUsize,
    released: watch::Sender<bool>,
}

/// Until the release, `/inside` waits in its transaction and `/before` ahead of it.
async fn book(
    State(handlers): State<Arc<Handlers>>,
    Path(waits): Path<String>,
    tx: Tx<Postgres>,
) -> Result<(), TxError> {
    handlers.runs.fetch_add(1, SeqCst);
    if waits == "inside" {
        drop(tx.lock().await?);
    }
    if waits != "never" {
        handlers.released.subscribe().wait_for(|released| *released).await.unwrap();
    }
    sqlx::query("INSERT INTO bookings VALUES (1)").execute(&mut *tx.lock().await?).await.unwrap();
    Ok(())
}

struct Instance {
    pool: PgPool,
    layer: OnceLayer,
    handlers: Arc<Handlers>,
}

type Builder = OnceBuilder<PostgresStore>;

impl Instance {
    async fn new(server: &testbed::Postgres) -> Self {
        Self::with(server, PATIENCE, |builder| builder).await
    }

    async fn with(
        server: &testbed::Postgres,
        acquire_timeout: Duration,
        set: impl FnOnce(Builder) -> Builder,
    ) -> Self {
        let options = PgPoolOptions::new().max_connections(CONNECTIONS);
        let pool = options.acquire_timeout(acquire_timeout).connect_lazy(&server.url()).unwrap();
        let store = PostgresStore::new(pool.clone());
        store.migrate().await.unwrap();
        sqlx::query("CREATE TABLE IF NOT EXISTS bookings (n INT)").execute(&pool).await.unwrap();
        let builder = OnceLayer::builder(store, Scope::shared()).transactional();
        let layer = set(builder.store_timeout(PATIENCE)).build().unwrap();
        Self { pool, layer, handlers: Arc::default() }
    }

    /// Gives the refusal's code, or else `ran` or `replayed`.
    fn submit(&self, waits: &str, key: usize) -> impl Future<Output = String> + use<> {
        let app = Router::new().route("/{waits}", post(book)).layer(self.layer.clone());
        let request = Request::post(format!("/{waits}")).header("idempotency-key", key);
        let response =
            app.with_state(self.handlers.clone()).oneshot(request.body(Body::empty()).unwrap());
        async {
            let response = timeout(PATIENCE, response).await.expect("an answer comes").unwrap();
            if let Some(code) = response.headers().get("once-code") {
                return code.to_str().unwrap().to_owned();
            }
            assert_eq!(response.status(), 200);
            let is_replay = response.headers().contains_key("idempotent-replayed");
            if is_replay { "replayed" } else { "ran" }.to_owned()
        }
    }

    /// Sends `clients` requests, and waits until `runs` of them have reached the handler.
    async fn crowd(&self, waits: &str, clients: usize, runs: usize) -> JoinSet<String> {
        let expected = self.runs() + runs;
        let clients = (0..clients).map(|key| self.submit(waits, key)).collect();
        eventually("the runs begin", || async { (self.runs() >= expected).then_some(()) }).await;
        clients
    }

    fn runs(&self) -> usize {
        self.handlers.runs.load(SeqCst)
    }

    async fn release(&self, clients: JoinSet<String>) -> Vec<String> {
        self.handlers.released.send_replace(true);
        let answers = clients.join_all().await;
        self.layer.drain().await;
        answers
    }

    async fn rows(&self, table: &str) -> usize {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("SELECT count(*) FROM {table}")));
        let count: i64 = count.fetch_one(&self.pool).await.unwrap();
        count.try_into().unwrap()
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn clients_that_leave_a_backlog_leave_no_run_and_no_record() {
    let server = testbed::Postgres::start().await;
    let instance = Instance::new(&server).await;
    let mut clients = instance.crowd("inside", 200, ADMITTED).await;
    clients.shutdown().await;
    instance.release(clients).await;

    // One more can slip in between a claim and its handler's call for the transaction.
    assert!(instance.runs() <= ADMITTED + 1, "{} ran", instance.runs());
    assert_eq!(instance.rows("bookings").await, instance.runs());
    assert_eq!(instance.rows("tower_once").await, instance.runs());
    assert_eq!(instance.submit("never", 0).await, "ran");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL"]
async fn a_burst_of_patient_clients_all_succeed() {
    let server = testbed::Postgres::start().await;
    let instance = Instance::new(&server).await;
    let clients = instance.crowd("inside", 500, ADMITTED).await;
    assert_eq!(instance.release(clients).await, ["ran"; 500]);
    assert_eq!((instance.runs(), instance.rows("bookings").await), (500, 500));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn busy_handlers_and_waiting_duplicates_keep_nobody_out() {
    let server = testbed::Postgres::start().await;
    let instance = Instance::with(&server, PATIENCE, |builder| builder.wait(PATIENCE)).await;
    let clients = instance.crowd("before", 30, 30).await;
    let duplicates = instance.crowd("before", 30, 0).await;
    tokio::task::yield_now().await;
    assert_eq!(instance.submit("never", 0).await, "ran");

    assert_eq!(instance.release(clients).await, ["ran"; 30]);
    assert_eq!(duplicates.join_all().await, ["replayed"; 30]);
    assert_eq!(instance.runs(), 31);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn duplicates_are_answered_past_a_full_gate_and_queued_runs_keep_their_leases() {
    let server = testbed::Postgres::start().await;
    let (instance, other) = (Instance::new(&server).await, Instance::new(&server).await);
    assert_eq!(instance.submit("never", 0).await, "ran");
    let clients = instance.crowd("inside", ADMITTED, ADMITTED).await;
    assert_eq!(instance.submit("never", 0).await, "replayed");

    // Past the lease of two seconds.
    sleep(Duration::from_secs(3)).await;
    other.handlers.released.send_replace(true);
    for key in 0..ADMITTED {
        assert_eq!(instance.submit("inside", key).await, "in-flight");
        assert_eq!(other.submit("inside", key).await, "in-flight");
    }
    assert_eq!(instance.release(clients).await, ["ran"; ADMITTED]);
    assert_eq!((instance.runs(), other.runs()), (1 + ADMITTED, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn the_wait_ends_with_the_pools_and_leaves_no_record() {
    let server = testbed::Postgres::start().await;
    let instance = Instance::with(&server, Duration::from_secs(4), |builder| builder).await;
    let mut clients = instance.crowd("inside", 40, 2).await;
    for _ in 2..40 {
        assert_eq!(clients.join_next().await.unwrap().unwrap(), "store-unavailable");
    }
    assert_eq!(instance.release(clients).await, ["ran"; 2]);
    assert!(instance.runs() < 20, "{} ran", instance.runs());
    assert_eq!(instance.rows("tower_once").await, instance.runs());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_claim_that_was_never_sent_is_not_withdrawn() {
    let server = testbed::Postgres::start().await;
    let impatient = |builder: Builder| builder.store_timeout(Duration::from_millis(50));
    let instance = Instance::with(&server, PATIENCE, impatient).await;
    let mut taken = Vec::new();
    for _ in 0..CONNECTIONS {
        taken.push(instance.pool.acquire().await.unwrap());
    }
    let clients = instance.crowd("never", 10, 0).await;
    assert_eq!(clients.join_all().await, ["store-unavailable"; 10]);

    drop(taken);
    instance.layer.drain().await;
    assert_eq!((instance.runs(), instance.rows("tower_once").await), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn past_256_mib_a_response_that_waits_for_the_store_leaves_its_status() {
    let store = Faulty::over(Arc::new(MemoryStore::with_max_bytes(1 << 30)));
    store.set(Fault::SwapsFrozen);
    let layer = OnceLayer::builder(store.clone(), Scope::shared()).max_response_body(100 << 20);
    let layer = layer.build().unwrap();
    let respond = async |Path(length): Path<usize>| vec![0_u8; length];
    let app: Router = Router::new().route("/{length}", post(respond)).layer(layer.clone());
    let statuses = async || {
        let mut statuses = Vec::new();
        for (key, length) in [100 << 20, 100 << 20, 100 << 20, 100].into_iter().enumerate() {
            let request = Request::post(format!("/{length}")).header("idempotency-key", key);
            let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await;
            statuses.push(response.unwrap().status());
        }
        statuses
    };
    assert_eq!(statuses().await, [200; 4]);
    store.set(Fault::None);
    layer.drain().await;
    assert_eq!(statuses().await, [200, 200, 409, 200]);
}
