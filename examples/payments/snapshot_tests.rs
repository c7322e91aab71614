//! The Redis handler and the reconciler, after Redis has forgotten a payment's later steps.
//!
//! Attempts and doubts with one key have the same step ids, so each stands for the same payment.

use std::time::Duration;

use axum::extract::State;
use axum::{Extension, Json};
use tempfile::TempDir;
use tower_once::testing::{TestAttempt, TestDoubt};
use tower_once::{Resolution, StepError};

use crate::api::{Ask, Payment};
use crate::auth::User;
use crate::drill::Drill;
use crate::settings::Stores;
use crate::sqlite::shop::{on_redis, reconciler::Reconciler, rows::Rows};

const KEY: &str = "first";
const CUSTOMER: i64 = 1;
const ASK: &str = r#"{"cents": 500}"#;

struct Shop {
    drill: Drill,
    rows: Rows,
    _directory: TempDir,
}

impl Shop {
    async fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let url = format!("sqlite:{}/payments.db?mode=rwc", directory.path().display());
        let drill = Drill::new(Stores { database_url: url.clone(), redis_url: None }).await;
        let rows = Rows::connect(&url).await.unwrap();
        Self { drill: drill.unwrap(), rows, _directory: directory }
    }

    async fn pay(&self, attempt: TestAttempt) -> Result<Payment, StepError> {
        let steps = attempt.key(KEY).build().await.unwrap().steps();
        let state = State((self.rows.clone(), self.drill.provider.clone()));
        let ask = Json(serde_json::from_str(ASK).unwrap());
        on_redis::pay(steps, state, Extension(User(CUSTOMER)), ask).await
    }

    /// Reconciles a doubt with no recorded step, and gives the status that its client gets.
    async fn reconcile(&self, finish_within: Duration) -> Option<u16> {
        let (rows, provider) = (self.rows.clone(), self.drill.provider.clone());
        let reconciler = Reconciler { rows, provider, is_on_redis: true, finish_within };
        let doubt = TestDoubt::request("POST", "/payments").key(KEY).resumable();
        match reconciler.reconcile(doubt.build().await.unwrap()).await.unwrap() {
            Resolution::Done(response) => Some(response.status().as_u16()),
            _ => None,
        }
    }
}

#[tokio::test]
async fn a_paid_order_stays_paid() {
    let shop = Shop::new().await;
    assert_eq!(shop.reconcile(Duration::ZERO).await, None);
    shop.pay(TestAttempt::new()).await.unwrap();
    for finish_within in [Duration::MAX, Duration::ZERO] {
        assert_eq!(shop.reconcile(finish_within).await, Some(201));
    }
    let retry = shop.pay(TestAttempt::new().earlier_run_in_doubt()).await;
    assert!(matches!(retry, Ok(Payment::Paid(_))));
    assert_eq!(shop.drill.counts(CUSTOMER).await.unwrap(), [1, 0, 1, 0, 1, 1]);
}

#[tokio::test]
async fn a_cancelled_order_stays_cancelled_and_is_refunded_once() {
    for charges in [0, 1] {
        let shop = Shop::new().await;
        let steps = TestAttempt::new().key(KEY).build().await.unwrap().steps();
        let ask: Ask = serde_json::from_str(ASK).unwrap();
        let order = shop.rows.reserve(steps.downstream_id("reserve"), User(CUSTOMER), &ask).await;
        if charges == 1 {
            let id = steps.downstream_id("charge");
            shop.drill.provider.charge(id, &order.unwrap()).await.unwrap();
        }
        assert_eq!(shop.reconcile(Duration::ZERO).await, Some(410));
        assert!(shop.pay(TestAttempt::new().earlier_run_in_doubt()).await.is_err());
        assert_eq!(shop.reconcile(Duration::MAX).await, Some(410));
        assert_eq!(shop.drill.counts(CUSTOMER).await.unwrap(), [charges, charges, 1, 1, 0, 0]);
    }
}
