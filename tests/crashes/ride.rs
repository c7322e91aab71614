//! A handler as a user writes it: closures that borrow, inside axum, in a spawned task.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use axum::body::Body;
use axum::routing::post;
use axum::{Json, Router, http::Request};
use serde::{Deserialize, Serialize};
use sqlx::{PgPool, Postgres, query_scalar};
use tower::ServiceExt;
use tower_once::store::PostgresStore;
use tower_once::{BoxError, OnceLayer, Scope, StepError, Steps, Tx};

#[derive(Serialize, Deserialize)]
struct Amount {
    cents: i64,
}

/// Counts its calls, and loses the reply of the first.
struct Service(AtomicU32);

static BANK: Service = Service(AtomicU32::new(0));
static MAIL: Service = Service(AtomicU32::new(0));

impl Service {
    async fn charge(&self, _: String, cents: i64) -> std::io::Result<Amount> {
        match self.0.fetch_add(1, SeqCst) {
            0 => Err(std::io::ErrorKind::TimedOut.into()),
            _ => Ok(Amount { cents }),
        }
    }

    async fn find(&self, _: String) -> std::io::Result<Option<Amount>> {
        Ok((self.0.load(SeqCst) > 0).then_some(Amount { cents: 500 }))
    }

    async fn send(&self, id: String, charge: &Amount) -> anyhow::Result<()> {
        Ok(self.charge(id, charge.cents).await.map(drop)?)
    }
}

async fn insert_ride(tx: Tx<Postgres>, ask: &Amount) -> Result<Amount, BoxError> {
    let insert = query_scalar("INSERT INTO rides VALUES ($1) RETURNING cents").bind(ask.cents);
    Ok(Amount { cents: insert.fetch_one(&mut *tx.lock().await?).await? })
}

async fn ride(steps: Steps, Json(ask): Json<Amount>) -> Result<Json<Amount>, StepError> {
    let (bank, mail) = (&BANK, &MAIL);
    let ride = steps.step("reserve").transaction(|tx: Tx<Postgres>| insert_ride(tx, &ask)).await?;
    let charge = steps
        .step("charge")
        .check(|id| bank.find(id))
        .run(|id| bank.charge(id, ride.cents))
        .await?;
    steps.step("receipt").repeatable().run(|id| mail.send(id, &charge)).await?;
    Ok(Json(charge))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgres"]
async fn it_finishes_through_two_lost_replies() {
    let server = testbed::Postgres::start().await;
    let pool = PgPool::connect(&server.url()).await.unwrap();
    sqlx::query("CREATE TABLE rides (cents BIGINT)").execute(&pool).await.unwrap();
    let store = PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let once = OnceLayer::builder(store, Scope::shared()).store_timeout(crate::submit::PATIENCE);
    let app = Router::new().route("/", post(ride)).layer(once.resumable().build().unwrap());

    for expected in [(500, true), (500, true), (200, false), (200, false)] {
        let request = Request::post("/").header("idempotency-key", "a");
        let request = request.header("content-type", "application/json");
        let request = request.body(Body::from(r#"{"cents": 500}"#)).unwrap();
        let response = tokio::spawn(app.clone().oneshot(request)).await.unwrap().unwrap();
        let may_retry = response.headers().contains_key("retry-after");
        assert_eq!((response.status().as_u16(), may_retry), expected);
    }
    let rides: i64 = query_scalar("SELECT COUNT(*) FROM rides").fetch_one(&pool).await.unwrap();
    assert_eq!((rides, BANK.0.load(SeqCst), MAIL.0.load(SeqCst)), (1, 1, 2));
}
