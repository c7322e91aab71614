//! Three steps that each commit a row to PostgreSQL, with 32 submits at a time and no HTTP.
//!
//! Every commit is synced to disk. Each rival has a pool of 10 for its rows and one for its
//! records, but for the transaction steps, which use one for both.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::routing::post;
use dbos::{Config, DBOS, RunOptions};
use sqlx::{PgExecutor, PgPool, Postgres};
use tokio::task::JoinSet;
use tower::ServiceExt;
use tower_once::store::{PostgresStore, RedisStore, Store};
use tower_once::{OnceLayer, Scope, StepError, Steps, Tx, TxError};

use crate::samples::{Table, rotated};
use crate::workload::{fresh, key};

const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(700);
const CLIENTS: usize = 32;
const NAMES: [&str; 3] = ["reserve", "charge", "ship"];

const PLAIN: &str = "plain commits";
const WORKFLOW: &str = "dbos 0.5.0";
const IN_TRANSACTIONS: &str = "tower-once, Tx";
const AS_CALLS: &str = "tower-once, run";
const ON_REDIS: &str = "tower-once, Redis";

async fn write(database: impl PgExecutor<'_>, id: &str, name: &str) -> u64 {
    let insert = sqlx::query("INSERT INTO effects VALUES ($1, $2)").bind(id).bind(name);
    insert.execute(database).await.unwrap().rows_affected()
}

fn key_of(headers: &HeaderMap) -> &str {
    headers["idempotency-key"].to_str().unwrap()
}

async fn plain(State(pool): State<PgPool>, headers: HeaderMap) {
    for name in NAMES {
        write(&pool, key_of(&headers), name).await;
    }
}

async fn in_transactions(steps: Steps, headers: HeaderMap) -> Result<(), StepError> {
    let key = key_of(&headers);
    for name in NAMES {
        let effect = |tx: Tx<Postgres>| async move {
            Ok::<_, TxError>(write(&mut *tx.lock().await?, key, name).await)
        };
        steps.step(name).transaction(effect).await?;
    }
    Ok(())
}

async fn as_calls(pool: State<PgPool>, steps: Steps, headers: HeaderMap) -> Result<(), StepError> {
    for name in NAMES {
        let effect = async { Ok::<_, Infallible>(write(&*pool, key_of(&headers), name).await) };
        steps.step(name).run(|_| effect).await?;
    }
    Ok(())
}

async fn workflow(pool: PgPool, key: String) -> dbos::Result<()> {
    for name in NAMES {
        dbos::step(name, || async { dbos::Result::Ok(write(&pool, &key, name).await) }).await?;
    }
    Ok(())
}

fn resumable(store: impl Store) -> OnceLayer {
    // A stall of the disk should slow a round down, not end the run.
    let once = OnceLayer::builder(store, Scope::shared()).store_timeout(Duration::from_secs(30));
    once.resumable().build().unwrap()
}

#[tokio::main]
pub async fn run() -> Table {
    let (server, redis) = tokio::join!(testbed::Postgres::start(), testbed::Redis::start());
    let connect = || PgPool::connect_lazy(&server.url()).unwrap();
    let (rows, store) = (connect(), PostgresStore::new(connect()));
    store.migrate().await.unwrap();
    let table = "CREATE TABLE effects (id TEXT, step TEXT, PRIMARY KEY (id, step))";
    sqlx::query(table).execute(&rows).await.unwrap();

    let app_version = Some("1".to_owned());
    let dbos = DBOS::new(Config { app_version, ..Config::new("compare", server.url()) });
    let pool = rows.clone();
    let three = dbos.register_workflow("three", move |key| workflow(pool.clone(), key)).unwrap();
    dbos.launch().await.unwrap();
    let as_workflow = move |headers: HeaderMap| async move {
        let key = key_of(&headers);
        let options = RunOptions { workflow_id: Some(key), ..RunOptions::default() };
        three.run_with(key.to_owned(), options).await.unwrap();
    };

    let on_redis = resumable(RedisStore::connect(redis.url()).await.unwrap());
    let mut apps = [
        (PLAIN, post(plain)),
        (WORKFLOW, post(as_workflow)),
        (IN_TRANSACTIONS, post(in_transactions).layer(resumable(store.clone()))),
        (AS_CALLS, post(as_calls).layer(resumable(store))),
        (ON_REDIS, post(as_calls).layer(on_redis)),
    ]
    .map(|(name, route)| (name, Router::new().route("/", route).with_state(rows.clone())));

    let (mut rates, mut submits) =
        (Table::new("PostgreSQL: submits of three steps a second", 0), 0);
    for round in 0..ROUNDS {
        for (name, app) in rotated(&mut apps, round) {
            let start = Instant::now();
            let clients = (0..CLIENTS).map(|_| submit_until(app.clone(), start + ROUND));
            let count: i64 = JoinSet::from_iter(clients).join_all().await.iter().sum();
            rates.add(name, count as f64 / start.elapsed().as_secs_f64());
            submits += count;
        }
    }
    let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM effects").fetch_one(&rows);
    assert_eq!(count.await.unwrap(), 3 * submits);
    dbos.shutdown().await;

    rates.print();
    for ours in [IN_TRANSACTIONS, AS_CALLS, ON_REDIS] {
        let (workflow, plain) = (rates.ratio(ours, WORKFLOW), rates.ratio(ours, PLAIN));
        println!("  {ours}: {workflow:.2} of the workflow's, {plain:.2} of plain commits'");
    }
    rates
}

async fn submit_until(app: Router, end: Instant) -> i64 {
    let mut count = 0;
    while Instant::now() < end {
        let request = Request::post("/").header("idempotency-key", key(fresh()));
        let response = app.clone().oneshot(request.body(Body::empty()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        count += 1;
    }
    count
}
